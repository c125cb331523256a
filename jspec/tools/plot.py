"""The picture of a benchmark's report."""

from pathlib import Path
from typing import Any

from jspec.errors import JspecError, needs_extra

FORMATS = (".png", ".svg", ".pdf")
BLUE = "#0072b2"
ORANGE = "#d55e00"


def new_figure(path: Path) -> Any:
    """Call this first, so that a plot that cannot be saved costs no benchmark."""
    if path.suffix.lower() not in FORMATS:
        raise JspecError(f"The plot's name must end in {', '.join(FORMATS)}, not {path.name!r}.")
    if not path.parent.is_dir() or path.is_dir():
        raise JspecError(f"The plot {path} must be a file in a folder that exists.")
    with needs_extra("plot", "A plot"):
        from matplotlib.figure import Figure
    return Figure(figsize=(9, 3.4), dpi=120, layout="constrained")


def save(figure: Any, path: Path) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    try:
        figure.savefig(path)
    except OSError as error:
        raise JspecError(f"Could not write {path}: {error.strerror}.") from error


def draw_report(figure: Any, report: dict[str, Any]) -> None:
    left, right = figure.subplots(1, 2)
    shares = report["acceptance_by_position"]
    positions = range(1, len(shares) + 1)
    left.bar_label(left.bar(positions, shares, color=BLUE), fmt="%.2f", fontsize=8)
    left.set(title="Acceptance by position", xlabel="Position in the draft", xticks=positions)
    left.set(ylabel="Share of drafting rounds", ylim=(0, 1.05))
    speeds = {int(k): x for k, x in report["tokens_per_second_by_draft_length"].items()}
    right.plot(list(speeds), list(speeds.values()), "o-", color=BLUE, label="Fixed chain")
    right.axhline(report["tokens_per_second"], color=ORANGE, ls="--", label="These settings")
    right.set(title="Speed by draft length", xlabel="Draft tokens (0 is plain decoding)")
    right.set(ylabel="Tokens/s", xticks=list(speeds), ylim=(0, 1.1 * right.get_ylim()[1]))
    right.legend(frameon=False, loc="lower right")

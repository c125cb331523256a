"""Check and time jspec on this machine's accelerator, with no install and no network.

Each part keeps to a time limit, and rewrites its JSON file in the output folder after every
result. Run the command again to finish what is missing. See docs/chip-report.md.
"""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from report import summary
from report.parts import parts
from report.runner import FAILED, run_part

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))  # The steps' processes inherit it.


def main(
    out: Annotated[Path, typer.Option(file_okay=False, help="The folder for the results.")],
    part: Annotated[
        list[str] | None,
        typer.Option(help=f"May be repeated; all by default: {', '.join(parts(False))}."),
    ] = None,
    minutes: Annotated[float, typer.Option(min=0.5, help="The limit for each part.")] = 7.5,
    xla: Annotated[
        bool, typer.Option("--xla", help="Run the rounds without Pallas kernels.")
    ] = False,
    tiny: Annotated[bool, typer.Option("--tiny", help="Rehearse at sizes for a CPU.")] = False,
) -> None:
    known = parts(tiny, "xla" if xla else "auto")
    if unknown := set(part or ()) - known.keys():
        raise typer.BadParameter(f"unknown part {min(unknown)!r}; choose from {', '.join(known)}")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise typer.BadParameter(f"cannot make {out}: {error.strerror}") from None
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["TQDM_DISABLE"] = "1"
    if tiny:  # Tiny models take far longer to compile than to run.
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    statuses = []
    for name in part or known:
        statuses += run_part(out / f"{name}.json", known[name], 60 * minutes, tiny)
        summary.write(out)
    print(", ".join(f"{statuses.count(x)} {x}" for x in dict.fromkeys(statuses)) + f": see {out}")
    # A rehearsal proves nothing about a step that it did not finish.
    raise typer.Exit(FAILED in statuses or (tiny and set(statuses) != {"ok"}))


if __name__ == "__main__":
    typer.run(main)

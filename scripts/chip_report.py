"""Check and time jspec on this machine's accelerator, with no install.

With --model, it takes under five minutes, and prints a text for a bug report. The other parts need
no network. Each part keeps to a time limit, and rewrites its JSON file in the output folder after
every result. Run the command again to finish what is missing. See docs/development.md.
"""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from report import bug_report, summary
from report.parts import OWN_MODEL, parts
from report.private import in_full
from report.runner import FAILED, Json, run_part

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))  # The steps' processes inherit it.

MINUTES = 7.5
AS_IN_JSPEC = "As for `jspec generate`, with --model."
OWN_MODEL_MINUTES = 4.5


def main(
    out: Annotated[Path, typer.Option(file_okay=False, help="The folder for the results.")],
    model: Annotated[
        str | None, typer.Option(help="Hub id or folder of your model, for the first part.")
    ] = None,
    drafter: Annotated[str | None, typer.Option(help=AS_IN_JSPEC)] = None,
    dtype: Annotated[str | None, typer.Option(help=AS_IN_JSPEC)] = None,
    quantization: Annotated[str | None, typer.Option(help=AS_IN_JSPEC)] = None,
    tensor_parallel_size: Annotated[int | None, typer.Option(help=AS_IN_JSPEC)] = None,
    part: Annotated[
        list[str] | None,
        typer.Option(
            help=f"May be repeated: {', '.join(parts(False))}. By default the first with --model, "
            "and else all the others."
        ),
    ] = None,
    minutes: Annotated[
        float | None,
        typer.Option(
            min=0.5,
            help=f"The limit for each part; by default {OWN_MODEL_MINUTES} for the first, and "
            f"{MINUTES} for the others.",
        ),
    ] = None,
    xla: Annotated[
        bool, typer.Option("--xla", help="Run the rounds without Pallas kernels.")
    ] = False,
    tiny: Annotated[bool, typer.Option("--tiny", help="Rehearse at sizes for a CPU.")] = False,
) -> None:
    given = {
        "drafter": drafter,
        "dtype": dtype,
        "quantization": quantization,
        "tensor_parallel_size": tensor_parallel_size,
    }
    options: Json = {name: value for name, value in given.items() if value is not None}
    if options and not model:
        raise typer.BadParameter(f"--{min(options).replace('_', '-')} needs --model")
    model = model and in_full(model)
    if drafter:
        options["drafter"] = None if drafter.lower() == "none" else in_full(drafter)
    known = parts(tiny, "xla" if xla else "auto", model, options)
    chosen = _chosen(part or [], list(known), bool(model), tiny)
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise typer.BadParameter(f"cannot make {out}: {error.strerror}") from None
    os.environ["TQDM_DISABLE"] = "1"
    if not model:
        os.environ["HF_HUB_OFFLINE"] = "1"
    if tiny:  # Tiny models take far longer to compile than to run.
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    statuses = []
    for name in chosen:
        path = out / f"{name}.json"
        if name == OWN_MODEL:
            path.unlink(missing_ok=True)  # It may be of another model.
            statuses += run_part(path, known[name], 60 * (minutes or OWN_MODEL_MINUTES), tiny)
            text = bug_report.write(path, {"model": model, "drafter": options.get("drafter")})
            print(f"\nFor a bug report, paste this:\n\n{text}")
        else:
            statuses += run_part(path, known[name], 60 * (minutes or MINUTES), tiny)
            summary.write(out)
    print(", ".join(f"{statuses.count(x)} {x}" for x in dict.fromkeys(statuses)) + f": see {out}")
    # A rehearsal proves nothing about a step that it did not finish.
    raise typer.Exit(FAILED in statuses or (tiny and set(statuses) != {"ok"}))


def _chosen(asked: list[str], known: list[str], has_model: bool, tiny: bool) -> list[str]:
    """Return the parts to run. A rehearsal brings a model of its own."""
    if unknown := set(asked) - set(known):
        raise typer.BadParameter(f"unknown part {min(unknown)!r}; choose from {', '.join(known)}")
    if has_model and tiny:
        raise typer.BadParameter("give --model or --tiny, not both")
    if asked and not tiny and has_model != (OWN_MODEL in asked):
        raise typer.BadParameter(f"--model and --part {OWN_MODEL} need each other")
    return asked or [name for name in known if tiny or has_model == (name == OWN_MODEL)]


if __name__ == "__main__":
    typer.run(main)

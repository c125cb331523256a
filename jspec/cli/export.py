"""`jspec export`."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from jspec import JspecError
from jspec.checkpoints.hub import locate
from jspec.cli import options
from jspec.cli.terminal import printable
from jspec.drafters.formats.checkpoint import DrafterCheckpoint
from jspec.drafters.formats.export import export_head
from jspec.families.checkpoint import Checkpoint
from jspec.loading.drafter_choice import bundled_head_for, check_drafter_name


@options.with_shared(only=("model", "drafter_overrides", "revision", "drafter_revision"))
def export(
    context: Context,
    out: Annotated[Path, Option(help="The folder to write.")],
    drafter: Annotated[str, Option(help="bundled, or the hub id or folder of a head.")] = "bundled",
) -> None:
    """Write a head with its embedding and lm_head, as speculators and vLLM need it."""
    given = context.params
    name = options.drafter_name(drafter)
    if name is None or name == "ngram":
        raise JspecError(f"--drafter {drafter} has no weights to export; give a head.")
    if name == "mtp":
        raise JspecError("An MTP head is part of its model's files, where other engines read it.")
    check_drafter_name(name, given["drafter_revision"])
    checkpoint = Checkpoint.open(given["model"], revision=given["revision"])
    folder = bundled_head_for(checkpoint.config) if name in ("auto", "bundled") else name
    source = locate(folder, "drafter", given["drafter_revision"])
    overrides = options.overrides(given["drafter_overrides"])
    head = DrafterCheckpoint(source, checkpoint.config, overrides=overrides)
    added = " and ".join(export_head(checkpoint, head, out)) or "nothing"
    print(printable(f"Saved the head in {out}, with {added} added from the model."))

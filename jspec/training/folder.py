"""The output folder of a training run. Every file in it is written atomically."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from jspec.checkpoints.hub import read_json
from jspec.checkpoints.writing import refuse_to_overwrite, write_json, writing_to
from jspec.errors import JspecError

FORMAT_VERSION = 1
TEXT_VERSION = 3  # the version of how a prompts file is turned into token ids
WORK = "training"
RECORD = "run.json"
STATE = "state.safetensors"
PROMPTS = "prompts_digest"


@contextmanager
def claim(
    out: Path, identity: Mapping[str, Any], same_prompts: Callable[[Path], bool]
) -> Iterator[Path]:
    """Lock `out` for the run that `identity` describes, and yield its working folder.

    A run of an earlier `text_version` may have tokenized the same prompts differently. If its
    prompts digest differs, `same_prompts(working folder)` decides whether it can be resumed.
    """
    work = out / WORK
    record = work / RECORD
    if not record.exists():
        refuse_to_overwrite(out)
    with writing_to(out):
        work.mkdir(parents=True, exist_ok=True)
        with _locked(out):
            if record.exists():
                saved = read_json(record)
                retokenized = (
                    saved.get(PROMPTS) != identity[PROMPTS]
                    and saved.get("text_version") != TEXT_VERSION
                )
                if retokenized and same_prompts(work):
                    saved[PROMPTS] = identity[PROMPTS]
                _check_same_run(out, saved, identity)
            else:
                write_json(
                    record,
                    {"format_version": FORMAT_VERSION, "text_version": TEXT_VERSION, **identity},
                )
            yield work


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    try:
        with FileLock(out / WORK / "lock", timeout=0):
            yield
    except Timeout:
        raise JspecError(f"Another run is training in {out}; stop it first.") from None


def _check_same_run(out: Path, saved: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
    if saved.get("format_version") != FORMAT_VERSION:
        raise JspecError(f"{out} was written by a later jspec; upgrade jspec.")
    for key, value in identity.items():
        if saved.get(key) != value:
            raise JspecError(
                f"{out} holds a run whose {key.replace('_', ' ')} was {saved.get(key)}, not "
                f"{value}; repeat the first command, or choose another --out."
            )

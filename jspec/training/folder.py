"""The output folder of a run. Every file in it is either whole or absent."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from jspec.checkpoints.hub import read_json
from jspec.errors import JspecError, first_line

FORMAT_VERSION = 1
WORK = "training"


def write_whole(path: Path, data: bytes) -> None:
    """Replace `path` in one step, so that a kill leaves the old file or the new."""
    unfinished = path.with_name(f".{path.name}.partial")
    with unfinished.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_whole(path, (json.dumps(content, indent=2) + "\n").encode())


def write_tensors(path: Path, tensors: Mapping[str, Any]) -> None:
    arrays = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    write_whole(path, save(arrays, metadata={"format": "pt"}))


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except SafetensorError as error:
        raise JspecError(f"{path} is damaged ({first_line(error)}); delete it to go on.") from error


@contextmanager
def claim(out: Path, identity: Mapping[str, Any]) -> Iterator[Path]:
    """Lock `out` for the run that `identity` describes, and yield the folder for its work."""
    work = out / WORK
    record = work / "run.json"
    if not record.exists() and any(
        (out / n).exists() for n in ("config.json", "model.safetensors")
    ):
        raise JspecError(f"{out} already holds a model; choose another --out.")
    try:
        work.mkdir(parents=True, exist_ok=True)
        with FileLock(work / "lock", timeout=0):
            if record.exists():
                _check_same_run(out, read_json(record), identity)
            else:
                write_json(record, {"format_version": FORMAT_VERSION, **identity})
            yield work
    except Timeout:
        raise JspecError(f"Another run is training in {out}; stop it first.") from None
    except OSError as error:
        raise JspecError(f"Could not write to {out}: {error.strerror or error}.") from error


def _check_same_run(out: Path, saved: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
    if saved.get("format_version") != FORMAT_VERSION:
        raise JspecError(f"{out} was written by a later jspec; upgrade jspec.")
    for key, value in identity.items():
        if saved.get(key) != value:
            raise JspecError(
                f"{out} holds a run whose {key.replace('_', ' ')} was {saved.get(key)}, not "
                f"{value}; repeat the first command, or choose another --out."
            )

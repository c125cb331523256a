"""Writing files atomically."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from jspec.checkpoints.weight_files import WEIGHTS_FILE
from jspec.errors import JspecError


def write_whole(path: Path, data: bytes) -> None:
    """Replace `path` atomically, so that a killed process leaves the old file or the new one."""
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
def writing_to(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JspecError(f"Could not write to {out}: {error.strerror or error}.") from error


def refuse_to_overwrite(out: Path) -> None:
    if any(os.path.exists(out / name) for name in ("config.json", WEIGHTS_FILE)):
        raise JspecError(f"{out} already holds a model; choose another --out.")

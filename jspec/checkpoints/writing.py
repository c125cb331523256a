"""Writing files atomically, and opening the tensors that were written so."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from jspec.checkpoints.hub import SMALL_FILES
from jspec.checkpoints.weight_files import WEIGHTS_FILE
from jspec.errors import JspecError, first_line

SHARD_BYTES = 2**31
MODEL_FILES = [
    *(name.partition("/")[0] for name in SMALL_FILES if name != "*.index.json"),
    *("model.safetensors*", "model-*-of-*.safetensors", "pytorch_model*.bin*", "quant_model_*"),
    "adapter_model.*",
]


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
def open_tensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except SafetensorError as error:
        raise JspecError(f"{path} is damaged ({first_line(error)}); delete it to go on.") from error


def write_shards(folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """Write a model's weights in transformers' layout, with one shard in memory at a time."""
    shards: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    total = 0

    def write() -> None:
        write_tensors(folder / str(len(shards)), pending)
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and sum(x.nbytes for x in (*pending.values(), tensor)) > SHARD_BYTES:
            write()
        pending[name] = tensor
        total += tensor.nbytes
    write()
    if len(shards) == 1:
        (folder / "0").rename(folder / WEIGHTS_FILE)
        return
    places: dict[str, str] = {}
    for index, names in enumerate(shards):
        file = f"model-{index + 1:05d}-of-{len(shards):05d}.safetensors"
        (folder / str(index)).rename(folder / file)
        places |= dict.fromkeys(names, file)
    index_file = folder / f"{WEIGHTS_FILE}.index.json"
    write_json(index_file, {"metadata": {"total_size": total}, "weight_map": places})


@contextmanager
def replacing_model(out: Path, overwrite: bool) -> Iterator[Path]:
    """Yield an empty folder, whose files then take the place of any model's in `out`.

    `config.json` leaves first and arrives last, so `out` never passes for a mix of two models.
    """

    def model_files() -> list[Path]:
        found = sorted({x for pattern in MODEL_FILES for x in out.glob(pattern)})
        if found and not overwrite:
            raise JspecError(
                f"{out} already holds a model's {found[0].name}; choose another folder, or pass "
                "overwrite=True."
            )
        return found

    def is_config(path: Path) -> bool:
        return path.name == "config.json"

    with writing_to(out):
        model_files()
        out.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".saving-", dir=out) as work, ExitStack() as undo:
            (new := Path(work, "new")).mkdir()
            yield new
            moves = [(x, Path(work, x.name)) for x in sorted(model_files(), key=is_config)[::-1]]
            moves += [(x, out / x.name) for x in sorted(new.iterdir(), key=is_config)]
            for source, target in moves:
                source.rename(target)
                undo.callback(target.rename, source)
            undo.pop_all()


@contextmanager
def writing_to(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JspecError(f"Could not write to {out}: {error.strerror or error}.") from error


def refuse_to_overwrite(out: Path) -> None:
    if any(os.path.exists(out / name) for name in ("config.json", WEIGHTS_FILE)):
        raise JspecError(f"{out} already holds a model; choose another --out.")

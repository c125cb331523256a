"""Finding a checkpoint's weight files, whole or sharded, and listing their tensors."""

import json
from collections.abc import Callable
from pathlib import Path

from safetensors import safe_open

from jspec.checkpoints import torch_file
from jspec.checkpoints.hub import Source, read_json
from jspec.checkpoints.stored import Stored
from jspec.errors import JspecError, first_line

WEIGHTS_FILE = "model.safetensors"
SAFETENSORS_TYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "U8": "uint8",
    "BOOL": "bool",
}


def _safetensors_index(path: Path) -> dict[str, Stored]:
    # The library checks the header against the file, but cannot hand float8 to NumPy.
    with safe_open(path, framework="numpy"), path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    return {
        name: Stored(
            path,
            8 + size + entry["data_offsets"][0],
            SAFETENSORS_TYPES.get(entry["dtype"], entry["dtype"]),
            tuple(entry["shape"]),
        )
        for name, entry in header.items()
    }


FORMATS: dict[str, Callable[[Path], dict[str, Stored]]] = {
    WEIGHTS_FILE: _safetensors_index,
    "pytorch_model.bin": torch_file.index,
}
MODELSLIM_FILES = [
    f"quant_model_weight{end}.safetensors" for end in ("s", "_w8a8", "_w8a8_dynamic")
]


def list_file(path: Path) -> dict[str, Stored]:
    return _merge([path], _safetensors_index)


def list_tensors(source: Source) -> tuple[dict[str, Stored], Path]:
    """Return every tensor's place, and the file that holds or lists them all."""
    formats = FORMATS
    if any(source.folder.glob("quant_model_*")):
        formats = dict.fromkeys(MODELSLIM_FILES, _safetensors_index) | FORMATS
    if (named := read_json(source.config_file).get("transformers_weights")) is not None:
        if not _is_file_name(named):
            raise JspecError(f"transformers_weights in {source.config_file} must name a file.")
        formats = {named.removesuffix(".index.json"): _safetensors_index}
    # Try formats that are already on disk first, so that a cached checkpoint needs no hub request.
    for whole in sorted(formats, key=lambda name: not any(source.folder.glob(f"{name}*"))):
        single, listing = source.folder / whole, source.folder / f"{whole}.index.json"
        shards = _shards(listing) if listing.exists() and not single.exists() else []
        if shards and source.has(shards):
            return _merge([source.folder / name for name in shards], formats[whole]), listing
        if source.has([whole]):  # Quantizers may leave a stale shard index beside a single file.
            return _merge([single], formats[whole]), single
        if lost := [name for name in shards if not (source.folder / name).exists()]:
            raise JspecError(f"{source.folder} has no {lost[0]}, which {listing.name} lists.")
    raise JspecError(f"{source.folder} has no {named or ' or '.join(FORMATS)}, whole or sharded.")


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name


def _shards(listing: Path) -> list[str]:
    shards = read_json(listing).get("weight_map")
    names = list(shards.values()) if isinstance(shards, dict) else []
    if not names or not all(map(_is_file_name, names)):
        raise JspecError(f"weight_map in {listing} must map tensors to files in its own folder.")
    return sorted(set(names))


def _merge(paths: list[Path], index: Callable[[Path], dict[str, Stored]]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for path in paths:
        try:
            found = index(path)
        except Exception as error:  # A damaged pickle can raise anything.
            raise JspecError(f"Could not read {path}: {_cause(path, error)}.") from error
        if twice := sorted(found.keys() & tensors.keys()):
            raise JspecError(f"{twice[0]} is in both {tensors[twice[0]].path} and {path.name}.")
        tensors |= found
    return tensors


def _cause(path: Path, error: Exception) -> str:
    if isinstance(error, OSError):
        return first_line(error)
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            return "it is a Git LFS pointer, not the weights; run `git lfs pull`"
    if path.suffix == ".safetensors":
        return f"it is cut short or damaged ({first_line(error)})"
    return first_line(error)

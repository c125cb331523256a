"""Finding a checkpoint's weight files, whole or sharded, and listing their tensors."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path

from safetensors import safe_open

from jspec.checkpoints import torch_file
from jspec.checkpoints.hub import NO_GGUF, Source, read_json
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


Index = Callable[[Path], dict[str, Stored]]
FORMATS: dict[str, Index] = {
    WEIGHTS_FILE: _safetensors_index,
    "pytorch_model.bin": torch_file.index,
}
ADAPTER_FORMATS: dict[str, Index] = {
    "adapter_model.safetensors": _safetensors_index,
    "adapter_model.bin": torch_file.index,
}
MODELSLIM_FILES = [
    f"quant_model_weight{end}.safetensors" for end in ("s", "_w8a8", "_w8a8_dynamic")
]


def list_file(path: Path) -> dict[str, Stored]:
    return _merge([path], _safetensors_index, {})


def list_tensors(source: Source) -> tuple[dict[str, Stored], Path]:
    """Return every tensor's place, and the file that holds or lists them all."""
    return _list(source, _formats(source))


def list_adapter(source: Source) -> tuple[dict[str, Stored], Path]:
    return _list(source, ADAPTER_FORMATS)


def has_weights(source: Source) -> bool:
    names = _formats(source)
    found = any(any(source.folder.glob(f"{name}*")) for name in names)
    return found or any(source.has([name]) for name in names)


def _formats(source: Source) -> dict[str, Index]:
    if (named := read_json(source.config_file).get("transformers_weights")) is not None:
        if not _is_file_name(named):
            raise JspecError(f"transformers_weights in {source.config_file} must name a file.")
        return {named.removesuffix(".index.json"): _safetensors_index}
    if any(source.folder.glob("quant_model_*")):
        return dict.fromkeys(MODELSLIM_FILES, _safetensors_index) | FORMATS
    return FORMATS


def _list(source: Source, formats: Mapping[str, Index]) -> tuple[dict[str, Stored], Path]:
    # Try formats that are already on disk first, so that a cached checkpoint needs no hub request.
    for whole in sorted(formats, key=lambda name: not any(source.folder.glob(f"{name}*"))):
        single = source.folder / whole
        listing = source.folder / f"{whole}.index.json"
        places = {}
        with suppress(JspecError) if single.exists() else nullcontext():
            places = _weight_map(listing) if listing.exists() else {}
        shards = sorted(set(places.values()))
        # Quantizers may leave a stale index beside a single file. One that lists the file is not.
        listed = whole in shards
        if shards and (listed or not single.exists()) and source.has(shards):
            return _merge([source.folder / x for x in shards], formats[whole], places), listing
        if not listed and source.has([whole]):
            return _merge([single], formats[whole], {}), single
        if lost := [name for name in shards if not (source.folder / name).exists()]:
            raise JspecError(f"{source.folder} has no {lost[0]}, which {listing.name} lists.")
    advice = f" {NO_GGUF}" if any(source.folder.glob("*.gguf")) else ""
    raise JspecError(f"{source.folder} has no {' or '.join(formats)}, whole or sharded.{advice}")


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name


def _weight_map(listing: Path) -> dict[str, str]:
    places = read_json(listing).get("weight_map")
    if not (isinstance(places, dict) and places and all(map(_is_file_name, places.values()))):
        raise JspecError(f"weight_map in {listing} must map tensors to files in its own folder.")
    return places


def _merge(paths: list[Path], index: Index, places: Mapping[str, str]) -> dict[str, Stored]:
    """`places` names the file of each tensor, which decides between two that hold it."""
    copies = defaultdict[str, list[Stored]](list)
    for path in paths:
        try:
            found = index(path)
        except Exception as error:  # A damaged pickle can raise anything.
            raise JspecError(f"Could not read {path}: {_cause(path, error)}.") from error
        if places and not any(places.get(name) == path.name for name in found):
            raise JspecError(f"{path} holds none of the tensors that the index lists for it.")
        for name, stored in found.items():
            copies[name].append(stored)
    tensors = {}
    for name, each in copies.items():
        first, *others = [x for x in each if x.path.name == places.get(name)] or each
        if others:
            raise JspecError(f"{name} is in both {first.path} and {others[0].path.name}.")
        tensors[name] = first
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

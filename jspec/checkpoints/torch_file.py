"""The tensors of a `pytorch_model.bin`, found without torch and without running its code.

The file is a zip archive: a pickle that describes the tensors, and one entry for each storage. A
pickle can only call what `find_class` returns, and here that is always a stand-in, never the
function or class that the pickle names.
"""

import pickle
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp

from jspec.checkpoints.stored import Stored

STORAGE_TYPES = {
    "BFloat16Storage": "bfloat16",
    "HalfStorage": "float16",
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "BoolStorage": "bool",
    "ByteStorage": "uint8",
    "CharStorage": "int8",
    "ShortStorage": "int16",
    "IntStorage": "int32",
    "LongStorage": "int64",
}
FLOAT8_TYPES = ("float8_e4m3fn", "float8_e5m2")  # saved as untyped storage, with a dtype


class _Storage(NamedTuple):
    start: int
    end: int
    dtype: str


class _StateDict(dict[str, Any]):
    """Unlike a plain dict, it can take the `_metadata` attribute that torch saves."""


class _Reader(pickle.Unpickler):
    def __init__(self, path: Path, archive: zipfile.ZipFile, description: str):
        super().__init__(archive.open(description))
        self._path = path
        self._archive = archive
        self._storages = description.removesuffix(".pkl")

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in (*STORAGE_TYPES, *FLOAT8_TYPES):
            return STORAGE_TYPES.get(name, name)
        # New functions each time, because a pickle can set attributes on what it is given.
        tensor = self._tensor
        stand_ins: dict[str, Callable[..., Any] | str] = {
            "collections.OrderedDict": lambda *items: _StateDict(*items),
            "torch.storage.UntypedStorage": "uint8",
            "torch._utils._rebuild_parameter": lambda data, *_: data,
            "torch._utils._rebuild_tensor_v2": lambda *x: tensor(x[0].dtype, *x[:4]),
            "torch._utils._rebuild_tensor_v3": lambda *x: tensor(x[6], *x[:4]),
        }
        if f"{module}.{name}" not in stand_ins:
            raise ValueError(f"it asks to run {module}.{name}, and only plain tensors are read")
        return stand_ins[f"{module}.{name}"]

    def persistent_load(self, reference: Any) -> _Storage:
        _, dtype, key, *_ = reference
        entry = self._archive.getinfo(f"{self._storages}/{key}")
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError("its entries are compressed, which torch.save never does")
        # The zip entry's local header ends with the lengths of its name and its extra field.
        with self._path.open("rb") as file:
            file.seek(entry.header_offset + 26)
            start = sum(struct.unpack("<HH", file.read(4))) + file.tell()
        return _Storage(start, start + entry.file_size, dtype)

    def _tensor(self, dtype: str, storage: _Storage, first: int, shape: Any, steps: Any) -> Stored:
        if not all(isinstance(number, int) and number >= 0 for number in (first, *shape, *steps)):
            raise ValueError("a tensor has an impossible shape")
        width = jnp.dtype(dtype).itemsize
        tensor = Stored(self._path, storage.start + first * width, dtype, (*shape,), (*steps,))
        if tensor.offset + tensor.span * width > storage.end:
            raise ValueError("a tensor runs past the end of its storage")
        return tensor


def index(path: Path) -> dict[str, Stored]:
    if not zipfile.is_zipfile(path):
        raise ValueError("it is cut short, or is not the zip archive that torch 1.6 and later save")
    with zipfile.ZipFile(path) as archive:
        names = {name.partition("/")[2]: name for name in archive.namelist()}
        if "data.pkl" not in names:
            raise ValueError("it is a zip archive, but torch.save did not write it")
        if "byteorder" in names and archive.read(names["byteorder"]) != b"little":
            raise ValueError("its numbers are big-endian")
        content = _Reader(path, archive, names["data.pkl"]).load()
    if not isinstance(content, dict):
        raise ValueError("it does not hold a state dict")
    for name, value in content.items():
        if not isinstance(name, str) or not isinstance(value, Stored):
            raise ValueError(f"its entry {name!r} is not a tensor; save a flat state dict")
    return dict(content)

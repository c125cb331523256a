"""Strict reading of a checkpoint's named tensors."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from jspec.checkpoints.hub import Source
from jspec.checkpoints.stored import Stored
from jspec.checkpoints.weight_files import list_tensors
from jspec.errors import JspecError

FLOAT_TYPES = ("bfloat16", "float16", "float32", "float64")
# On a terminal or in a notebook, once a load has taken a second.
BAR: dict[str, Any] = {
    "disable": None,
    "delay": 1.0,
    "leave": False,
    "bar_format": "{l_bar}{bar}| {elapsed}<{remaining}",
}


class Given(NamedTuple):
    """An array that the caller holds, in the place of one in a file."""

    array: Any
    path: str = "the given arrays"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    @property
    def dtype(self) -> str:
        return str(self.array.dtype)

    def read(self) -> np.ndarray:
        return np.array(self.array)  # A copy, since a CPU device may go on using this memory.


class Tensors:
    """Each is read once, when asked for. A missing, misshapen or unused one is an error."""

    def __init__(self, stored: Mapping[str, Stored | Given], where: str):
        self.where = where
        self._unread = dict(stored)
        self._names_in_file = {name: name for name in stored}
        self._advance: Callable[[int], object] = lambda _: None

    @classmethod
    def of(cls, source: Source) -> "Tensors":
        stored, listing = list_tensors(source)
        return cls(stored, str(listing))

    def __contains__(self, name: object) -> bool:
        return name in self._unread

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._unread))

    def _stored(self, name: str) -> Stored | Given:
        if name not in self._unread:
            raise JspecError(f"{self.where} lacks the tensor {name}.")
        return self._unread[name]

    def shape(self, name: str) -> tuple[int, ...]:
        return self._stored(name).shape

    def dtype(self, name: str) -> str:
        return self._stored(name).dtype

    def name_in_file(self, name: str) -> str:
        return self._names_in_file.get(name, name)

    def describe(self, name: str) -> str:
        """Name an unread tensor and its file, for an error."""
        return f"{self.name_in_file(name)} in {self._stored(name).path}"

    def rename(self, new_name: Callable[[str], str]) -> None:
        for name in self:
            if (new := new_name(name)) not in self._unread:
                self._unread[new] = self._unread.pop(name)
                self._names_in_file[new] = self._names_in_file[name]

    def read(self, name: str, *shape: int, types: Collection[str] = FLOAT_TYPES) -> np.ndarray:
        if (found := self.shape(name)) != shape:
            raise JspecError(
                f"{self.describe(name)} has shape {found}, but the config needs {shape}."
            )
        if (dtype := self.dtype(name)) not in types:
            raise JspecError(f"{self.describe(name)} is {dtype}, not {' or '.join(types)}.")
        self._advance(math.prod(shape))
        return self._unread.pop(name).read()

    def discard(self, *names: str) -> None:
        for name in names:
            self._unread.pop(name, None)

    @contextmanager
    def reading(self, label: str) -> Iterator[None]:
        """Show progress, and raise at the end if a tensor was never read."""
        self.discard(*(name for name in self if name.endswith("rotary_emb.inv_freq")))
        total = sum(math.prod(tensor.shape) for tensor in self._unread.values())
        with tqdm(desc=label, total=total, **BAR) as bar:
            self._advance = bar.update
            yield
        if self._unread:
            raise JspecError(
                f"The config does not explain {len(self._unread)} tensor(s), such as "
                f"{self.describe(min(self._unread))}."
            )

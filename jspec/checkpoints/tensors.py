"""Strict reading of a checkpoint's named tensors."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple, Protocol

import numpy as np
from tqdm.auto import tqdm

from jspec.checkpoints.hub import Source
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


class Tensor(Protocol):
    """A tensor that has not been read yet."""

    @property
    def path(self) -> object: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    def part(self, index: int, rows: range) -> "Tensor": ...
    def read(self) -> np.ndarray: ...


class Given(NamedTuple):
    """An array that the caller holds, in the place of one in a file."""

    array: Any
    path: str = "the given arrays"
    selection: tuple[int | slice, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return np.broadcast_to(0, self.array.shape)[self.selection].shape

    @property
    def dtype(self) -> str:
        return str(self.array.dtype)

    def transposed(self) -> "Given":
        return self._replace(array=self.array.swapaxes(1, 2))

    def part(self, index: int, rows: range) -> "Given":
        return self._replace(selection=(index, slice(rows.start, rows.stop)))

    def view(self) -> Any:
        return self.array[self.selection] if self.selection else self.array

    def read(self) -> np.ndarray:
        return np.array(self.view())  # A copy, since a CPU device may go on using this memory.


class Tensors:
    """Each is read once, when asked for. A missing, misshapen or unused one is an error."""

    def __init__(self, stored: Mapping[str, Tensor], where: str):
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

    def peek(self, name: str) -> Tensor:
        if name not in self._unread:
            raise JspecError(f"{self.where} lacks the tensor {name}.")
        return self._unread[name]

    def shape(self, name: str) -> tuple[int, ...]:
        return self.peek(name).shape

    def dtype(self, name: str) -> str:
        return self.peek(name).dtype

    def name_in_file(self, name: str) -> str:
        return self._names_in_file.get(name, name)

    def describe(self, name: str) -> str:
        """Name an unread tensor and its file, for an error."""
        return f"{self.name_in_file(name)} in {self.peek(name).path}"

    def put(self, name: str, tensor: Tensor) -> None:
        self._unread[name] = tensor
        self._names_in_file.setdefault(name, name)

    def rename(self, new_name: Callable[[str], str]) -> None:
        for name in self:
            if (new := new_name(name)) not in self._unread:
                self._unread[new] = self._unread.pop(name)
                self._names_in_file[new] = self._names_in_file[name]

    def unstack(self, name: str, new_names: Sequence[str], transposed: bool = False) -> None:
        """Replace a stack of matrices by its parts, without reading it.

        The rows of matrix `i` are divided evenly among `new_names`, in which `{}` stands for `i`.
        """
        whole: Any = self.peek(name)
        whole = whole.transposed() if transposed and len(whole.shape) == 3 else whole
        if len(whole.shape) < 3 or whole.shape[1] % len(new_names):
            raise JspecError(
                f"{self.describe(name)} has shape {whole.shape}, which does not divide into "
                f"{len(new_names)} matrix(es) for each expert."
            )
        size = whole.shape[1] // len(new_names)
        for index, (place, pattern) in product(range(whole.shape[0]), enumerate(new_names)):
            new = pattern.replace("{}", str(index))
            self._unread[new] = whole.part(index, range(place * size, (place + 1) * size))
            self._names_in_file[new] = self._names_in_file[name]
        del self._unread[name]

    def main_float_type(self) -> str | None:
        """Return the type of the largest tensor that is not quantized."""
        floats = [x for x in self._unread.values() if x.dtype in FLOAT_TYPES]
        return max(floats, key=lambda x: math.prod(x.shape)).dtype if floats else None

    def read(self, name: str, *shape: int, types: Collection[str] = FLOAT_TYPES) -> np.ndarray:
        return self.take(name, *shape, types=types).read()

    def take(self, name: str, *shape: int, types: Collection[str] = FLOAT_TYPES) -> Tensor:
        """Check a tensor, and count it as read."""
        if (found := self.shape(name)) != shape:
            raise JspecError(
                f"{self.describe(name)} has shape {found}, but the config needs {shape}."
            )
        if (dtype := self.dtype(name)) not in types:
            raise JspecError(f"{self.describe(name)} is {dtype}, not {' or '.join(types)}.")
        self._advance(math.prod(shape))
        return self._unread.pop(name)

    def discard(self, *names: str) -> None:
        for name in names:
            self._unread.pop(name, None)

    def discard_under(self, *prefixes: str) -> None:
        self.discard(*(name for name in self if name.startswith(prefixes)))

    def discard_derived(self) -> None:
        """Pass over the buffers that follow from the config."""
        self.discard(*(name for name in self if name.endswith("rotary_emb.inv_freq")))

    @contextmanager
    def reading(self, label: str) -> Iterator[None]:
        """Show progress, and raise at the end if a tensor was never read."""
        self.discard_derived()
        total = sum(math.prod(tensor.shape) for tensor in self._unread.values())
        with tqdm(desc=label, total=total, **BAR) as bar:
            self._advance = bar.update
            yield
        if self._unread:
            raise JspecError(
                f"The config does not explain {len(self._unread)} tensor(s), such as "
                f"{self.describe(min(self._unread))}."
            )

"""Where a tensor lies in a file, so that it can be read alone."""

import math
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jspec.errors import JspecError


class Stored(NamedTuple):
    path: Path
    offset: int
    dtype: str  # NumPy's name, where it has the type
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # in elements; row-major by default

    @property
    def span(self) -> int:
        """The number of elements from the tensor's first to its last, including gaps of strides."""
        if self.strides is None or 0 in self.shape:
            return math.prod(self.shape)
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def _steps(self) -> tuple[int, ...]:
        return self.strides or tuple(math.prod(self.shape[i + 1 :]) for i in range(len(self.shape)))

    def transposed(self) -> "Stored":
        """Return a stack with each of its matrices transposed, still unread."""
        shape, strides = ((x[0], x[2], x[1]) for x in (self.shape, self._steps))
        return self._replace(shape=shape, strides=strides)

    def part(self, index: int, rows: range) -> "Stored":
        """Return `tensor[index, rows]`, still unread."""
        steps = self._steps
        skipped = (index * steps[0] + rows.start * steps[1]) * jnp.dtype(self.dtype).itemsize
        shape = (len(rows), *self.shape[2:])
        return Stored(self.path, self.offset + skipped, self.dtype, shape, steps[1:])

    def read(self) -> np.ndarray:
        # Avoid mmap, because mapped pages would count towards the process's memory use.
        dtype = jnp.dtype(self.dtype)
        data = np.empty(self.span * dtype.itemsize, np.uint8)
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                if file.readinto(data.data) < len(data):
                    raise JspecError(f"{self.path} is cut short; download or copy it again.")
        except OSError as error:
            raise JspecError(f"Could not read {self.path}: {error.strerror}.") from error
        strides = self.strides and [step * dtype.itemsize for step in self.strides]
        return np.ndarray(self.shape, dtype, data, strides=strides)

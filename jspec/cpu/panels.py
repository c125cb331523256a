"""The order in which the kernels read a matrix. `src/tiles.h` says why.

`[O, C]` becomes `[O / 16, steps, 16, C / steps]`, with its last three axes merged, so that an
array keeps its rank and its sharding. Rows and steps are first padded with zeros.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int, Shaped

PANEL = 16
TILE_COLUMNS = 32
ALIGNMENT = 64  # bytes. JAX then uses an array where it lies, and the kernels read whole lines.


def packed(matrix: Shaped[Any, "*E O C"], step: int) -> Shaped[Any, "*E P W"]:
    """Interleave the rows of each panel, `step` elements at a time, with NumPy or with JAX."""
    *stack, rows, columns = matrix.shape
    if any(padding := (-rows % TILE_COLUMNS, -columns % step)):
        pad: Any = np.pad if isinstance(matrix, np.ndarray) else jnp.pad
        matrix = pad(matrix, [(0, x) for x in (*[0] * len(stack), *padding)])
    panels = matrix.reshape(*stack, -1, PANEL, matrix.shape[-1])
    return _transposed(panels, step).reshape(*panels.shape[:-2], -1)


def unpacked(
    panels: Shaped[Any, "*E P W"], step: int, rows: int, columns: int
) -> Shaped[Any, "*E O C"]:
    matrix = _transposed(panels.reshape(*panels.shape[:-1], -1, PANEL * step), step)
    return matrix.reshape(*panels.shape[:-2], -1, matrix.shape[-1])[..., :rows, :columns]


def _transposed(array: Shaped[Any, "*batch A B*S"], step: int) -> Shaped[Any, "*batch B A*S"]:
    """Transpose the last two axes, moving runs of `step` elements whole."""
    if isinstance(array, np.ndarray):
        words = np.ascontiguousarray(array).view(f"u{step * array.itemsize}")
        return _aligned(words.swapaxes(-1, -2)).view(array.dtype)
    runs = array.reshape(*array.shape[:-1], -1, step).swapaxes(-2, -3)
    return runs.reshape(*runs.shape[:-2], -1)


def rows(
    panels: Shaped[Array, "P W"], ids: Int[Array, " N"], step: int, columns: int
) -> Shaped[Array, "N C"]:
    """Read some rows of a packed matrix."""
    of_first_row = np.arange(columns) // step * step * PANEL + np.arange(columns) % step
    places = (ids % PANEL * step)[:, None] + of_first_row.astype(np.int32)
    return panels.at[(ids // PANEL)[:, None], places].get(mode="promise_in_bounds")


def _aligned(array: np.ndarray) -> np.ndarray:
    memory = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy

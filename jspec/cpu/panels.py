"""The order in which the kernels read a matrix. `src/tiles.h` says why.

`[O, C]` becomes `[O / 16, steps, 16, C / steps]`, with its last three axes merged, so that an
array keeps its rank and its sharding. Rows and steps are first padded with zeros.
"""

import numpy as np
from jax import Array
from jaxtyping import Int, Shaped

PANEL = 16
TILE_COLUMNS = 32
ALIGNMENT = 64  # bytes. JAX then uses an array where it lies, and the kernels read whole lines.


def packed(matrix: Shaped[np.ndarray, "*E O C"], step: int) -> Shaped[np.ndarray, "*E P W"]:
    """Interleave the rows of each panel, `step` elements at a time."""
    *stack, rows, columns = matrix.shape
    if any(padding := (-rows % TILE_COLUMNS, -columns % step)):
        matrix = np.pad(matrix, [(0, x) for x in (*[0] * len(stack), *padding)])
    words = np.ascontiguousarray(matrix).view(f"u{step * matrix.itemsize}")
    panels = words.reshape(*stack, -1, PANEL, words.shape[-1]).swapaxes(-1, -2)
    return _aligned(panels).reshape(*panels.shape[:-2], -1).view(matrix.dtype)


def unpacked(
    panels: Shaped[np.ndarray, "*E P W"], step: int, rows: int, columns: int
) -> Shaped[np.ndarray, "*E O C"]:
    words = panels.view(f"u{step * panels.itemsize}").reshape(*panels.shape[:-1], -1, PANEL)
    matrix = _aligned(words.swapaxes(-1, -2)).reshape(*panels.shape[:-2], -1, words.shape[-2])
    return matrix.view(panels.dtype)[..., :rows, :columns]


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

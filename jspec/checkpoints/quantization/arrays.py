"""Reading codes, scales and zero points, which the formats lay out in similar ways."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, UInt8

from jspec.checkpoints.tensors import FLOAT_TYPES, Tensors
from jspec.errors import JspecError, check_int
from jspec.ops.matrices import Quantized

FLOAT8_TYPES = ("float8_e4m3fn", "float8_e5m2")
SCALE_TYPES = (*FLOAT_TYPES, "float8_e8m0fnu")


def check_bits(name: str, bits: Any, widths: tuple[int, ...]) -> int:
    if bits not in widths:
        raise JspecError(f"{name} must be {' or '.join(map(str, widths))}, not {bits!r}.")
    return int(bits)


def check_block(name: str, block: object) -> tuple[int, int]:
    if not isinstance(block, list) or len(block) != 2:
        raise JspecError(f"{name} must be two sizes, such as [128, 128], not {block!r}.")
    return check_int(name, block[0], 1), check_int(name, block[1], 1)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def read_scales(
    tensors: Tensors, name: str, outputs: int, inputs: int, block: tuple[int, int]
) -> Float[np.ndarray, "O G"]:
    return read_grid(tensors, name, outputs, inputs, block, SCALE_TYPES).astype(np.float32)


def read_grid(
    tensors: Tensors,
    name: str,
    outputs: int,
    inputs: int,
    block: tuple[int, int],
    types: tuple[str, ...],
) -> np.ndarray:
    """Read a value for each block of a matrix, and return them as `[outputs, groups]`."""
    grid = (ceil_div(outputs, block[0]), ceil_div(inputs, block[1]))
    shape = tensors.shape(name)
    flat = grid[1] == 1 and len(shape) < 2 and math.prod(shape) == grid[0]
    values = tensors.read(name, *(shape if flat else grid), types=types).reshape(grid)
    return np.repeat(values, block[0], axis=0)[:outputs]


def read_packed(
    tensors: Tensors, name: str, shape: Sequence[int], bits: int, axis: int
) -> UInt8[np.ndarray, "R C"]:
    """Read unsigned codes that are packed into int32 words along `axis`, lowest bits first."""
    stored = [ceil_div(size, 32 // bits) if i == axis else size for i, size in enumerate(shape)]
    words = tensors.read(name, *stored, types=["int32"])
    codes = np.ascontiguousarray(words.swapaxes(axis, 1)).view(np.uint8)
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), -1)
    return codes[:, : shape[axis]].swapaxes(axis, 1)


def read_order(
    tensors: Tensors, name: str, inputs: int, group_size: int
) -> Int[np.ndarray, " I"] | None:
    """Read `g_idx`, and return the permutation that makes groups contiguous, if one is needed."""
    described = tensors.describe(name)
    groups = tensors.read(name, inputs, types=["int32", "int64"])
    plain = np.arange(inputs) // group_size
    if (groups == -1).any() or np.array_equal(groups, plain):
        return None
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if not np.array_equal(groups[order], plain):
        raise JspecError(f"{described} does not put {group_size} inputs in each group.")
    return order


def from_unsigned(
    codes: UInt8[np.ndarray, "O I"],
    scales: Float[np.ndarray, "O G"],
    zeros: UInt8[np.ndarray, "O G"],
    order: Int[np.ndarray, " I"] | None,
    bits: int,
    group_size: int,
    dtype: jnp.dtype,
) -> Quantized:
    inputs = codes.shape[1]
    codes = codes if order is None else codes[:, order]
    if bits == 4:
        codes = np.pad(codes, ((0, 0), (0, 1))) if inputs % 2 else codes
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
        offsets = zeros.astype(np.int8)
    else:  # Flipping the top bit subtracts 128.
        codes = (codes ^ 128).view(np.int8)
        offsets = (zeros ^ 128).view(np.int8)
    return quantized(codes, scales, offsets, order, inputs, group_size, dtype)


def quantized(
    codes: np.ndarray,
    scales: Float[np.ndarray, "O G"],
    zeros: np.ndarray | None,
    order: Int[np.ndarray, " I"] | None,
    inputs: int,
    group_size: int,
    dtype: jnp.dtype,
) -> Quantized:
    """Return a matrix whose arrays are still on the host."""
    zeros = zeros if zeros is not None and zeros.any() else None
    arrays: list[Any] = [
        x if x is None else np.ascontiguousarray(x) for x in (codes, scales, zeros)
    ]
    arrays += [order, inputs, min(group_size, inputs), dtype]
    return Quantized(*arrays)

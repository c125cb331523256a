"""Grouped products for TPU: megablox's `gmm` for plain experts, and a kernel for quantized ones.

`gmm` takes only bfloat16 and float32. A program of the other kernel multiplies one tile of rows by
some outputs of that tile's expert. It converts the codes in VMEM, and scales each group's sums.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm

from pallas_kernels.products.operands import FP8, Rows, Weights, evens_first
from pallas_kernels.products.tiles import Tiles, over_tiles, tile_height

LANES = 128
SUBLANES = 32  # of a register of 8-bit values
WEIGHT_BYTES = 2**21  # in one block, which the pipeline holds twice
VMEM_MARGIN = 2**23  # for converted codes and sums


def refusal(rows: Rows, weights: Weights) -> str | None:
    """Return why the kernels do not take these operands, if they do not."""
    dtype = rows.values.dtype
    inputs = rows.values.shape[1]
    if weights.outputs % LANES or inputs % LANES:
        sizes = f"{weights.outputs} x {inputs}"
        return f"the kernel takes multiples of {LANES} x {LANES} weights, not {sizes}"
    if weights.group_size % LANES:
        return f"the kernel does not take groups of {weights.group_size}"
    if dtype not in (jnp.bfloat16, jnp.float32, jnp.int8, FP8):
        return f"the kernel takes bfloat16 or float32, not {dtype}"
    codes = (dtype,) if weights.scales is None else (FP8, jnp.int8, jnp.uint8)
    if weights.codes.dtype not in codes:
        return f"the kernel does not multiply {dtype} by {weights.codes.dtype}"
    return None


def multiply(rows: Rows, weights: Weights, sizes: Array | None, *, interpret: bool) -> Array:
    """See `products.grouped_product`. Without `sizes`, the stack's only matrix takes every row."""
    height = tile_height(len(rows.values), len(weights.codes), least=SUBLANES)
    with jax.default_matmul_precision("highest" if rows.values.dtype == jnp.float32 else "default"):
        if weights.scales is None:
            assert sizes is not None
            return _plain(rows.values, weights.codes, sizes, height, interpret)
        if weights.packed:
            rows = Rows(evens_first(rows.values, LANES))
        return over_tiles(partial(_quantized, weights, height, interpret), rows, sizes, height)


def _part(size: int, most: int) -> int:
    """Return the largest multiple of 128 that divides `size`, up to `most` if that is possible."""
    return max(n for n in range(LANES, max(most, LANES) + 1, LANES) if size % n == 0)


def _plain(x: Array, stack: Array, sizes: Array, height: int, interpret: bool) -> Array:
    depth = _part(x.shape[1], 2048)
    tiling = (height, depth, _part(stack.shape[1], WEIGHT_BYTES // (depth * stack.itemsize)))
    padded = jnp.pad(x, ((0, -len(x) % height), (0, 0)))
    out = gmm(padded, stack, sizes, tiling=tiling, transpose_rhs=True, interpret=interpret)
    # `gmm` leaves the rows after the last expert's unwritten.
    return jnp.where(jnp.arange(len(x))[:, None] < sizes.sum(), out[: len(x)], 0)


def _step(x: Array, codes_ref: Any, step: int) -> Array:
    """Multiply 128 columns of the rows by their codes."""
    if codes_ref.dtype == jnp.uint8:
        # Loads start at a multiple of 128 bytes, which hold the codes of two steps.
        start = step // 2 * LANES
        offset = step % 2 * LANES // 2
        pair = codes_ref[:, start : min(start + LANES, codes_ref.shape[1])].astype(jnp.int32)
        codes = pair[:, offset : offset + LANES // 2]
        codes = jnp.concatenate([codes & 15, codes >> 4], axis=1)
    else:
        codes = codes_ref[:, step * LANES : (step + 1) * LANES]
    if codes.dtype != x.dtype:
        codes = codes.astype(jnp.float32).astype(x.dtype)
    dtype = jnp.int32 if x.dtype == jnp.int8 else jnp.float32
    return lax.dot_general(x, codes, (((1,), (1,)), ((), ())), preferred_element_type=dtype)


def _kernel(_: Any, rows: Rows, weights: Weights, out_ref: Any) -> None:
    assert weights.scales is not None
    steps = rows.values.shape[1] // LANES
    each = weights.group_size // LANES
    zeros = None if weights.zeros is None else weights.zeros[...].astype(jnp.float32)
    total = jnp.zeros(out_ref.shape, jnp.float32)
    for step in range(steps):
        x = rows.values[:, step * LANES : (step + 1) * LANES]
        group = step // each
        sums = _step(x, weights.codes, step).astype(jnp.float32)
        if zeros is not None:
            sums -= x.astype(jnp.float32).sum(1, keepdims=True) * zeros[group : group + 1]
        if rows.scales is not None:
            sums *= rows.scales[:, group : group + 1]
        total += sums * weights.scales[group : group + 1]
    out_ref[...] = total


def _quantized(weights: Weights, height: int, interpret: bool, rows: Rows, tiles: Tiles) -> Array:
    columns = weights.codes.shape[2]
    width = _part(weights.outputs, min(WEIGHT_BYTES // columns, 512))
    # With the outputs along the lanes, the few groups are not padded to 128.
    scales, zeros = jax.tree.map(lambda x: x.swapaxes(1, 2), (weights.scales, weights.zeros))
    row_specs = jax.tree.map(
        lambda x: pl.BlockSpec((height, x.shape[1]), lambda tile, *_: (tile, 0)), rows
    )
    codes_spec: Any = pl.BlockSpec(
        (None, width, columns), lambda tile, strip, experts: (experts[tile], strip, 0)
    )
    scales_spec, zeros_spec = jax.tree.map(
        lambda x: pl.BlockSpec(
            (None, x.shape[1], width), lambda tile, strip, experts: (experts[tile], 0, strip)
        ),
        (scales, zeros),
    )
    blocks = height * rows.values.shape[1] * rows.values.itemsize + width * columns
    return pl.pallas_call(
        _kernel,
        out_shape=jax.ShapeDtypeStruct((len(rows.values), weights.outputs), jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(jnp.maximum(tiles.used, 1), weights.outputs // width),
            in_specs=[row_specs, Weights(codes_spec, scales_spec, zeros_spec, weights.group_size)],
            out_specs=pl.BlockSpec((height, width), lambda tile, strip, _: (tile, strip)),
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("arbitrary", "parallel"),
            vmem_limit_bytes=2 * blocks + VMEM_MARGIN,
        ),
        interpret=interpret,
        name="grouped_product_tpu",
    )(tiles.experts, rows, Weights(weights.codes, scales, zeros, weights.group_size))

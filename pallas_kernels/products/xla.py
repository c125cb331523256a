"""The products in plain JAX. They define the kernels' results, and take every shape and type.

`lax.ragged_dot` is not used: it takes no scales, and XLA on GPU turns it into a dense product over
all the experts, after transposing their stack.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.products.operands import Rows, Weights
from pallas_kernels.products.tiles import Tiles, over_tiles, tile_height

VALUES_AT_ONCE = 2**22  # that a step of the loop over a matrix may expand
VALUES_AT_ONCE_ON_CPU = 2**20  # so that they stay in its cache


def _einsum(spec: str, left: Array, right: Array) -> Array:
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    sums = jnp.int32 if left.dtype == jnp.int8 else jnp.float32
    right = right.astype(left.dtype)
    return jnp.einsum(spec, left, right, precision=precision, preferred_element_type=sums)


def at_once(rows: Rows, weights: Weights) -> Array:
    """Multiply by one matrix, which this may expand whole."""
    x = rows.values
    codes = weights.codes
    scales = weights.scales
    if not weights.needs_expanding:
        sums = _einsum("mi,oi->mo", x, codes)
        sums = sums if rows.scales is None else sums * rows.scales
        return sums if scales is None else sums * scales[:, 0]
    if halves := weights.halves(x.shape[1]):
        low, high = halves
        return at_once(Rows(x[:, 0::2]), low) + at_once(Rows(x[:, 1::2]), high)
    if rows.scales is None:
        return _einsum("mi,oi->mo", x, weights.expand(x.shape[1]))
    assert scales is not None
    x, codes = (side.reshape(len(side), scales.shape[1], -1) for side in (x, codes))
    sums = _einsum("mgi,ogi->gmo", x, codes)
    # Without the flat copy, XLA on GPU transposes all the scales ahead of a loop, and keeps them.
    scales = lax.optimization_barrier(scales.ravel()).reshape(scales.shape)
    return (sums * rows.scales.T[:, :, None] * scales.T[:, None, :]).sum(0)


def matrix_product(rows: Rows, weights: Weights, cpu: bool = False) -> Array:
    """See `products.matrix_product`. Weights are expanded for a few outputs at a time."""
    count, inputs = rows.values.shape
    # Rounded rows expand nothing, but give a sum for each row and group.
    each = inputs if rows.scales is None else max(inputs, rows.scales.size // 4)
    size = max((VALUES_AT_ONCE_ON_CPU if cpu else VALUES_AT_ONCE) // each // 16, 1) * 16
    if size >= weights.outputs or not weights.needs_expanding:
        return at_once(rows, weights)

    def step(index: Array, out: Array) -> Array:
        start = jnp.minimum(index * size, weights.outputs - size)  # The last step overlaps.
        whole = weights
        if cpu:  # Unless FP8 codes depend on the step, XLA converts all of them ahead of the loop.
            whole, start = lax.optimization_barrier((whole, start))
        part = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), whole)
        return lax.dynamic_update_slice_in_dim(out, at_once(rows, part), start, axis=1)

    empty = jnp.zeros((count, weights.outputs), jnp.float32)
    return lax.fori_loop(0, -(-weights.outputs // size), step, empty)


def grouped_product(rows: Rows, weights: Weights, sizes: Array) -> Array:
    """See `products.grouped_product`. A loop takes one tile of rows, and its expert, at a time."""
    height = tile_height(len(rows.values), len(sizes), least=16)

    def multiply(padded: Rows, tiles: Tiles) -> Array:
        def step(tile: Array, out: Array) -> Array:
            of_tile = jax.tree.map(
                lambda x: lax.dynamic_slice_in_dim(x, tile * height, height), padded
            )
            expert = jax.tree.map(lambda x: x[tiles.experts[tile]], weights)
            return lax.dynamic_update_slice_in_dim(out, at_once(of_tile, expert), tile * height, 0)

        empty = jnp.zeros((len(padded.values), weights.outputs), jnp.float32)
        return lax.fori_loop(0, tiles.used, step, empty)

    return over_tiles(multiply, rows, sizes, height)

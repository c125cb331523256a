"""The products in plain JAX for a GPU, where each turn of a loop would wait for the host."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import branches
from pallas_kernels.products import xla
from pallas_kernels.products.operands import Rows, Weights
from pallas_kernels.products.tiles import owners, running_sum, tile_height

FEW_ROWS = 16  # that one fused reduction multiplies, with no expanded weights in memory
FEW_ROWS_AN_EXPERT = 2  # on average, up to which each row reads its own expert
VALUES_AT_ONCE = 2**26  # that a piece of a matrix or a stack may expand


def matrix_product(rows: Rows, weights: Weights) -> Array:
    """See `products.matrix_product`."""
    if weights.multiplies_as_stored(rows):
        return xla.at_once(rows, weights)
    if not 0 < len(rows.values) <= FEW_ROWS:
        return _in_pieces(lambda rows, _, piece: _at_once(rows, piece), rows, weights, axis=1)
    terms = tuple(_terms(row, weights) for row in jnp.unstack(rows.expand()))
    # One reduction with a result for each row reads the weights once.
    zeros = (jnp.float32(0),) * len(terms)
    sums = lax.reduce(terms, zeros, partial(jax.tree.map, jnp.add), (1,))
    return jnp.stack(lax.optimization_barrier(sums))  # or XLA reduces again for each user


def grouped_product(rows: Rows, weights: Weights, sizes: Array, most: int) -> Array:
    """See `products.grouped_product`."""
    count, inputs = rows.values.shape
    ends = running_sum(sizes)
    starts = ends - sizes
    experts = owners(ends, count)
    owned = jnp.arange(count) < ends[-1]
    if count <= FEW_ROWS_AN_EXPERT * len(sizes):  # XLA fuses the gather into the reduction.
        chosen = jax.tree.map(lambda x: x.at[experts].get(mode="promise_in_bounds"), weights)
        return jnp.where(owned[:, None], _terms(rows.expand()[:, None], chosen).sum(-1), 0)

    def multiply(padded: Rows, part: slice, piece: Weights) -> Array:
        return jax.vmap(_at_once)(jax.tree.map(lambda x: x[part], padded), piece)

    def step(out: Array, first: Array | int, height: int) -> Array:
        """Give every expert `height` rows, of which the products of its own are kept."""
        sources = starts[:, None] + first + jnp.arange(height)
        padded = jax.tree.map(lambda x: jnp.take(x, sources, axis=0, mode="clip"), rows)
        if weights.multiplies_as_stored(rows):
            products = multiply(padded, slice(None), weights)
        else:
            products = _in_pieces(multiply, padded, weights, axis=0)
        places = jnp.arange(count) - starts[experts] - first
        here = owned & (places >= 0) & (places < height)
        return jnp.where(here[:, None], products.at[experts, places].get(mode="clip"), out)

    smallest = tile_height(count, len(sizes), least=16)
    # The padded rows and their products take no more memory than the weights would in 16 bits.
    largest = max(inputs * weights.outputs // (inputs + 2 * weights.outputs), smallest)
    largest = math.ceil(most / math.ceil(most / largest))
    empty = partial(jnp.zeros, (count, weights.outputs), jnp.float32)
    return branches.cover("rows", step, empty, sizes.max(), (smallest, largest, most))


def _terms(x: Array, weights: Weights) -> Array:
    if halves := weights.halves(x.shape[-1]):  # XLA would interleave them in memory.
        low, high = halves
        return _terms(x[..., 0::2], low) + _terms(x[..., 1::2], high)
    return x * weights.expand(x.shape[-1])


def _at_once(rows: Rows, weights: Weights) -> Array:
    if not weights.needs_expanding:  # Scaling the sums avoids rounding the weights.
        return xla.at_once(rows, weights)
    x = rows.values if rows.scales is None else rows.expand().astype(jnp.bfloat16)
    return xla.at_once(Rows(x), Weights(weights.expand(x.shape[1])))


def _in_pieces(
    multiply: Callable[[Rows, slice, Weights], Array], rows: Rows, weights: Weights, axis: int
) -> Array:
    """Cut the weights along their first axis, which is the `axis` of the result."""
    length = len(weights.codes)
    pieces = math.ceil(weights.codes.size * (1 + weights.packed) / VALUES_AT_ONCE)
    size = math.ceil(length / pieces)
    results: Any = []
    for start in range(0, length, size):
        # Without this order, XLA could expand all the pieces first, or ahead of a loop of rounds.
        rows, weights, results = lax.optimization_barrier((rows, weights, results))
        part = slice(start, start + size)
        results.append(multiply(rows, part, jax.tree.map(lambda x, at=part: x[at], weights)))
    return jnp.concatenate(results, axis)

"""Attention as a running softmax over pages of the cache, so that it costs the live length."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int, Shaped

from jspec.models import buffers
from jspec.models.products import product

PAGE = 256  # the most tokens of the cache that are read at a time
MASKED = -1e30


class Queries(NamedTuple):
    vectors: Float[Array, "B N G T D"]
    mask: Bool[Array, "B T S"]
    first: Int[Array, " B"]  # The mask hides every index below this,
    last: Int[Array, " B"]  # and above this.


class Stored(NamedTuple):
    keys: Shaped[Array, "R N S D"]
    values: Shaped[Array, "R N S D"]


def attend(stored: Stored, queries: Queries) -> Float[Array, "B N G T D"]:
    """An accelerator needs all rows at once to be busy. A CPU gains more by skipping pages."""
    rows, _, capacity = queries.mask.shape
    if rows == 1 or capacity <= PAGE:  # Nothing is worth a loop, which takes longer to compile.
        return together(stored, queries)
    return lax.platform_dependent(stored, queries, cpu=row_by_row, default=together)


def together(stored: Stored, queries: Queries) -> Float[Array, "B N G T D"]:
    """Every row reads as many pages as the longest."""
    return _over_pages(stored, queries, jnp.int32(0), PAGE)


def row_by_row(stored: Stored, queries: Queries) -> Float[Array, "B N G T D"]:
    """Every row reads only its own pages."""

    def one(index: Int[Array, ""]) -> Float[Array, "N G T D"]:
        own = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, index, 1), queries)
        return _over_pages(stored, own, index, PAGE // 2)[0]

    return lax.map(one, jnp.arange(len(queries.mask), dtype=jnp.int32))


def _over_pages(
    stored: Stored, queries: Queries, row: Int[Array, ""], size: int
) -> Float[Array, "B N G T D"]:
    """The first query reads `row` of the cache, in pages of `size`."""
    shape, capacity = queries.vectors.shape, stored.keys.shape[2]
    size, vectors, zero = min(size, capacity), lax.collapse(queries.vectors, 2, 4), jnp.int32(0)
    block = (*shape[:2], size, shape[-1])

    def add_page(page: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        top, total, mixed = sums
        start = jnp.minimum(page * size, capacity - size)  # A last page may overlap.
        keys, values = (
            buffers.from_bits(lax.dynamic_slice(x, (row, zero, start, zero), block)) for x in stored
        )
        mask = lax.dynamic_slice_in_dim(queries.mask, start, size, axis=2)
        mask &= start + jnp.arange(size) >= page * size
        scores = product("bnqd,bnsd->bnqs", vectors, keys).reshape(*shape[:-1], size)
        scores = lax.collapse(jnp.where(mask[:, None, None], scores, MASKED), 2, 4)
        new_top = jnp.maximum(top, scores.max(axis=-1, keepdims=True))
        weights, kept = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        total = kept * total + weights.sum(axis=-1, keepdims=True)
        return new_top, total, kept * mixed + product("bnqs,bnsd->bnqd", weights, values)

    zeros = jnp.zeros_like(vectors)
    sums = (zeros[..., :1] + MASKED / 2, zeros[..., :1], zeros)
    if size == capacity:
        _, total, mixed = add_page(zero, sums)
    else:
        first, last = queries.first.min(), jnp.minimum(queries.last.max(), capacity - 1)
        _, total, mixed = lax.fori_loop(first // size, last // size + 1, add_page, sums)
    return (mixed / jnp.maximum(total, 1.0)).reshape(shape)

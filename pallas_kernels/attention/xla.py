"""The definition of paged attention: a running softmax over as many keys as the rows hold."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention.layout import Visibility

KEYS_AT_ONCE = 256
MASKED = -1e30


def attend(queries: Array, pages: Array, visible: Visibility, window: int | None) -> Array:
    """See `paged_attention`. Pages may also be uint16, holding the bits of bfloat16."""
    rows, width = visible.page_tables.shape
    if rows == 1 or width * pages.shape[1] <= KEYS_AT_ONCE:  # A loop over rows would gain nothing.
        return together(queries, pages, visible, window)
    # An accelerator needs all rows at once to be busy. A CPU gains more by skipping keys.
    cpu, other = (partial(x, window=window) for x in (row_by_row, together))
    return lax.platform_dependent(queries, pages, visible, cpu=cpu, default=other)


def row_by_row(queries: Array, pages: Array, visible: Visibility, window: int | None) -> Array:
    """Every row reads only its own keys."""

    def one(row: tuple[Array, Visibility]) -> Array:
        own, sees = jax.tree.map(lambda x: x[None], row)
        return together(own, pages, sees, window)[0]

    return lax.map(one, (queries, visible))


def together(queries: Array, pages: Array, visible: Visibility, window: int | None) -> Array:
    """Every row reads as many keys as the longest."""
    tables, lengths, positions, mask = visible
    (rows, heads, _, count, dim), size, width = queries.shape, pages.shape[1], tables.shape[1]
    step = min(max(KEYS_AT_ONCE // size, 1), width)  # in pages
    vectors, keys_at_once = lax.collapse(queries, 2, 4), step * size

    def add_keys(index: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        top, total, mixed = sums
        chosen = jnp.take(tables, index * step + jnp.arange(step), axis=1, mode="clip")
        stored = pages.at[chosen].get(mode="promise_in_bounds").reshape(rows, -1, heads, 2, dim)
        if stored.dtype == jnp.uint16:
            stored = lax.bitcast_convert_type(stored, jnp.bfloat16)
        keys, values = stored.transpose(3, 0, 2, 1, 4)
        places = index * keys_at_once + jnp.arange(keys_at_once)
        seen = _seen(visible, places, window) & (places < width * size)
        scores = _product("bnqd,bnsd->bnqs", vectors, keys).reshape(*queries.shape[:-1], -1)
        scores = lax.collapse(jnp.where(seen[:, None, None], scores, MASKED), 2, 4)
        new_top = jnp.maximum(top, scores.max(axis=-1, keepdims=True))
        weights, kept = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        total = kept * total + weights.sum(axis=-1, keepdims=True)
        return new_top, total, kept * mixed + _product("bnqs,bnsd->bnqd", weights, values)

    zeros = jnp.zeros(vectors.shape, jnp.float32)
    sums = (zeros[..., :1] + MASKED / 2, zeros[..., :1], zeros)
    if step == width:
        _, total, mixed = add_keys(jnp.int32(0), sums)
    else:
        busy, block = lengths >= 0, count if mask is None else mask.shape[2]
        first = jnp.zeros_like(lengths)
        if window is not None:
            first = jnp.clip(positions.min(axis=1) - window + 1, 0, lengths)
        start = jnp.where(busy, first, width * size).min() // keys_at_once
        end = jnp.where(busy, jnp.minimum(lengths + block, width * size), 0).max()
        _, total, mixed = lax.fori_loop(start, -(-end // keys_at_once), add_keys, sums)
    return (mixed / jnp.maximum(total, 1.0)).reshape(queries.shape)


def _seen(visible: Visibility, places: Array, window: int | None) -> Array:
    """Return `[B, T, S]` for the keys at `[S]` places of every row."""
    _, lengths, positions, mask = visible
    offsets = (places - lengths[:, None])[:, None]  # from the start of the block
    near = busy = (lengths >= 0)[:, None, None]
    if window is not None:
        near = busy & (places > positions[..., None] - window)
    if mask is None:
        return near & (offsets <= jnp.arange(positions.shape[1])[:, None])
    inside = jnp.take_along_axis(mask, jnp.maximum(offsets, 0), axis=2, mode="clip")
    return jnp.where(offsets < 0, near, busy & inside & (offsets < mask.shape[2]))


def _product(spec: str, left: Array, right: Array) -> Array:
    precision = lax.Precision.HIGHEST if right.dtype == jnp.float32 else None
    left = left.astype(right.dtype)
    return jnp.einsum(spec, left, right, precision=precision, preferred_element_type=jnp.float32)

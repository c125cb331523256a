"""The definition of paged attention: a running softmax over as many keys as the rows hold."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import branches
from pallas_kernels.attention.layout import Visibility, value_type
from pallas_kernels.drawing import round_up

KEYS_AT_ONCE = 256
KEYS_OF_ONE_ROW = 128  # On a CPU the time follows the keys that are read, so fewer waste less.
# On a GPU a step may take this much memory, or a share of the pool, which leaves a quarter free.
SCRATCH_BYTES = 2**28
POOL_OVER_SCRATCH = 8
MASKED = -1e30

# A running softmax: the largest score and the total weight `[B, N, G, T, 1]`, and the weighted sum
# of the values `[B, N, G, T, D]`.
Sums = tuple[Array, Array, Array]


def attend(
    queries: Array,
    pages: Array,
    visible: Visibility,
    window: int | None,
    platform: str,
    sinks: Array | None = None,
) -> Array:
    """See `paged_attention`. Pages may also be uint16, holding the bits of bfloat16."""
    if visible.page_tables.shape[1] * pages.shape[1] <= KEYS_OF_ONE_ROW:  # One step reads all.
        return together(queries, pages, visible, window, sinks)
    # An accelerator needs all rows at once to be busy. A CPU gains more by skipping keys.
    form = {"cpu": row_by_row, "gpu": in_branches}.get(platform, together)
    return form(queries, pages, visible, window, sinks)


def in_branches(
    queries: Array,
    pages: Array,
    visible: Visibility,
    window: int | None,
    sinks: Array | None = None,
) -> Array:
    """Like `together`, but mostly in one step, whose size a branch chooses."""
    rows, heads, group, count, dim = queries.shape
    size = pages.shape[1]
    first, end = _span(visible, size, window)
    skipped = first // size * size
    # A step gathers each key and its value, and holds scores in float32 and in the pages' type.
    key_bytes = (
        rows * heads * (pages.dtype.itemsize * (2 * dim + group * count) + 4 * group * count)
    )
    scratch = max(SCRATCH_BYTES, pages.size * pages.dtype.itemsize // POOL_OVER_SCRATCH)
    largest = round_up(max(scratch // key_bytes // KEYS_AT_ONCE, 1) * KEYS_AT_ONCE, size)

    def step(sums: Sums, start: Array | int, keys: int) -> Sums:
        return _step(sums, queries, visible, pages, window, skipped[:, None] + start, keys)

    sizes = (KEYS_AT_ONCE, largest, visible.most_pages(size, window) * size)
    empty = partial(_empty, lax.collapse(queries, 2, 4))
    sums = branches.cover("keys", step, empty, (end - skipped).max(), sizes)
    each = None if sinks is None else jnp.repeat(sinks, count, axis=1)
    return _output(sums, each).reshape(queries.shape)


def together(
    queries: Array,
    pages: Array,
    visible: Visibility,
    window: int | None,
    sinks: Array | None = None,
) -> Array:
    """Every row reads as many keys as the longest."""
    return _output(_add(_empty(queries), queries, visible, pages, window, KEYS_AT_ONCE), sinks)


def row_by_row(
    queries: Array,
    pages: Array,
    visible: Visibility,
    window: int | None,
    sinks: Array | None = None,
) -> Array:
    """Pages that start every row are read once for all. Each row then reads only its own."""
    add = partial(_add, pages=pages, window=window, keys_at_once=KEYS_OF_ONE_ROW)
    if len(queries) == 1:
        return _output(add(_empty(queries), queries, visible), sinks)
    shared, sums = _common_prefix(queries, pages, visible, window)

    def one(row: tuple[Sums, Array, Visibility]) -> Array:
        return _output(add(*jax.tree.map(lambda x: x[None], row), skipped=shared), sinks)[0]

    return lax.map(one, (sums, queries, visible))


def _common_prefix(
    queries: Array, pages: Array, visible: Visibility, window: int | None
) -> tuple[Array, Sums]:
    """Attend to the context that all busy rows share, as if their queries were those of one row.

    The samples of one prompt have such a prefix, as do the segments of one in a prefill. Return its
    length, which is 0 if most rows are idle, and the sums over it.
    """
    tables, lengths, positions, _ = visible
    rows, heads, group, count, _ = queries.shape
    size = pages.shape[1]
    busy = lengths >= 0
    table = tables[lengths.argmax()]
    ends = size * jnp.arange(1, tables.shape[1] + 1)
    common = ((tables == table) & (ends <= lengths[:, None])).all(axis=0, where=busy[:, None])
    shared = jnp.where(common, ends[-1], ends - size).min()
    unit = size * max(KEYS_OF_ONE_ROW // size, 1)
    shared = jnp.where(2 * busy.sum() > rows, shared // unit * unit, 0).astype(jnp.int32)
    joined = lax.collapse(jnp.moveaxis(queries, 0, 2), 2, 4)[None]
    no_block = jnp.zeros((1, rows * count, 0), bool)
    sees = Visibility(table[None], shared[None], positions.reshape(1, -1), no_block)
    sums = _add(_empty(joined), joined, sees, pages, window, KEYS_AT_ONCE)
    split = partial(jnp.reshape, shape=(heads, group, rows, count, -1))
    return shared, jax.tree.map(lambda x: jnp.moveaxis(split(x), 2, 0), sums)


def _empty(queries: Array) -> Sums:
    zeros = jnp.zeros(queries.shape, jnp.float32)
    return zeros[..., :1] + MASKED / 2, zeros[..., :1], zeros


def _output(sums: Sums, sinks: Array | None) -> Array:
    """`sinks` has the two axes that follow the rows."""
    top, total, mixed = sums
    if sinks is not None:
        total += jnp.exp(jnp.expand_dims(sinks, range(2, top.ndim - 1)) - top)
    return mixed / jnp.maximum(total, 1.0)


def _add(
    sums: Sums,
    queries: Array,
    visible: Visibility,
    pages: Array,
    window: int | None,
    keys_at_once: int,
    skipped: Array | int = 0,
) -> Sums:
    """Take in every key that some row sees, but for the first `skipped`."""
    size = pages.shape[1]
    most = visible.page_tables.shape[1] * size
    keys = min(max(keys_at_once // size, 1) * size, most)

    def add_keys(index: Array, sums: Sums) -> Sums:
        return _step(sums, queries, visible, pages, window, jnp.full((1, 1), index * keys), keys)

    flat = jax.tree.map(lambda x: lax.collapse(x, 2, 4), sums)
    if keys == most and isinstance(skipped, int):
        flat = add_keys(jnp.int32(0), flat)
    else:
        first, end = _span(visible, size, window)
        start = jnp.maximum(jnp.where(visible.context_lengths >= 0, first, most).min(), skipped)
        flat = lax.fori_loop(start // keys, -(-end.max() // keys), add_keys, flat)
    return jax.tree.map(lambda new, old: new.reshape(old.shape), flat, sums)


def _span(visible: Visibility, size: int, window: int | None) -> tuple[Array, Array]:
    """Return the first key that each row sees, and the end of its keys. Both are 0 if it idles."""
    tables, lengths, positions, _ = visible
    first = jnp.zeros_like(lengths)
    if window is not None:
        first = jnp.maximum(jnp.minimum(positions.min(axis=1) - window + 1, lengths), 0)
    end = jnp.minimum(lengths + visible.block, tables.shape[1] * size)
    return first, jnp.where(lengths >= 0, end, 0)


def _step(
    sums: Sums,
    queries: Array,
    visible: Visibility,
    pages: Array,
    window: int | None,
    first: Array,
    count: int,
) -> Sums:
    """Take in `count` keys from `[B or 1, 1]`, where pages start. The sums join G and T."""
    top, total, mixed = sums
    rows, heads, *_, dim = queries.shape
    tables = visible.page_tables
    size = pages.shape[1]
    vectors = lax.collapse(queries, 2, 4).astype(value_type(pages))
    entries = first // size + jnp.arange(-(-count // size))
    chosen = jnp.take_along_axis(tables, entries, axis=1, mode="clip")
    stored = pages.at[chosen].get(mode="promise_in_bounds").reshape(rows, -1, heads, 2, dim)
    keys, values = lax.bitcast_convert_type(stored, vectors.dtype).transpose(3, 0, 2, 1, 4)
    places = first + jnp.arange(stored.shape[1])
    seen = _seen(visible, places, window) & (places < tables.shape[1] * size)[:, None]
    scores = _product("bnqd,bnsd->bnqs", vectors, keys).reshape(*queries.shape[:-1], -1)
    scores = lax.collapse(jnp.where(seen[:, None, None], scores, MASKED), 2, 4)
    new_top = jnp.maximum(top, scores.max(axis=-1, keepdims=True))
    weights = jnp.exp(scores - new_top)
    kept = jnp.exp(top - new_top)
    total = kept * total + weights.sum(axis=-1, keepdims=True)
    return new_top, total, kept * mixed + _product("bnqs,bnsd->bnqd", weights, values)


def _seen(visible: Visibility, places: Array, window: int | None) -> Array:
    """Return `[B, T, S]` for the keys at `[B or 1, S]` places."""
    _, lengths, positions, mask = visible
    offsets = (places - lengths[:, None])[:, None]  # from the start of the block
    near = busy = (lengths >= 0)[:, None, None]
    if window is not None:
        near = busy & (places[:, None] > positions[..., None] - window)
    if mask is None:
        return near & (offsets <= jnp.arange(positions.shape[1])[:, None])
    if not mask.shape[2]:
        return near & (offsets < 0)
    inside = jnp.take_along_axis(mask, jnp.maximum(offsets, 0), axis=2, mode="clip")
    return jnp.where(offsets < 0, near, busy & inside & (offsets < mask.shape[2]))


def _product(spec: str, left: Array, right: Array) -> Array:
    precision = lax.Precision.HIGHEST if right.dtype == jnp.float32 else None
    left = left.astype(right.dtype)
    return jnp.einsum(spec, left, right, precision=precision, preferred_element_type=jnp.float32)

"""Flash decoding on Hopper, in Mosaic GPU.

A thread block takes up to 64 queries of one row and key head, and one split of that row's live
keys. It copies their pages to shared memory a tile ahead of the tensor cores, and keeps a running
softmax in registers. XLA then merges the splits by their log-sum-exp.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import xla
from pallas_kernels.attention.layout import Visibility
from pallas_kernels.mosaic_gpu import (
    add_product,
    as_in_product,
    launch,
    load_column,
    product_with_rows,
)

QUERIES = 64  # the height of a product on the tensor cores
KEYS = 64  # in a tile
STAGES = 2  # tiles in shared memory. With a third, two blocks would no longer share an SM.
BLOCKS_TO_FILL = 2 * 132  # two on each SM of an H100
WORD = 32  # keys that one int32 of a packed mask covers
HEAD_SIZES, PAGE_SIZES = (64, 128, 256), (8, 16, 32, 64)


class Sight(NamedTuple):
    """A `Visibility` as the kernel reads it, for C chunks of queries."""

    tables: Any  # [B, W]
    lengths: Any  # [B]
    first: Any  # [B]: the first key that a window lets any query see
    earliest: Any  # [B, C, QUERIES]: the same for each query. Without a window both are None.
    bits: Any  # [B, C, words, QUERIES]: any mask, from the tile where the context ends


class Tiling(NamedTuple):
    """How the work of one row and key head is dealt to thread blocks."""

    chunks: int  # of its G * T queries
    height: int  # queries in a chunk, at most QUERIES
    splits: int  # of its keys


def takes(pages: Array) -> bool:
    """Return whether the kernel runs on such pages. Blackwell lacks Hopper's `wgmma`."""
    capability = getattr(jax.devices()[0], "compute_capability", "9.0")
    fits = pages.shape[1] in PAGE_SIZES and pages.shape[3] in HEAD_SIZES
    return fits and pages.dtype == jnp.bfloat16 and capability.startswith("9.")


def attend(
    queries: Array, pages: Array, visible: Visibility, window: int | None, *, interpret: bool
) -> Array:
    """See `paged_attention`."""
    if not takes(pages):
        return xla.attend(queries, pages, visible, window)
    rows, heads, group, count, _ = queries.shape
    keys = visible.page_tables.shape[1] * pages.shape[1]
    tiling = _tiling(rows * heads, group * count, min(keys, (window or keys) + _block(visible)))
    return _attend(queries, pages, visible, window, tiling, interpret)


@partial(jax.jit, static_argnums=(3, 4, 5))  # The layers of a model then share one trace.
def _attend(
    queries: Array,
    pages: Array,
    visible: Visibility,
    window: int | None,
    tiling: Tiling,
    interpret: bool,
) -> Array:
    (rows, heads, group, count, dim), (chunks, height, splits) = queries.shape, tiling
    keys, block = visible.page_tables.shape[1] * pages.shape[1], _block(visible)
    vectors = _chunked(lax.collapse(queries, 2, 4).astype(pages.dtype), 2, tiling)
    sight = _sight(visible, window, keys, group, tiling)
    kernel = partial(_kernel, tiling=tiling, count=count, block=block, interpret=interpret)
    units = rows * heads * chunks
    shapes: list[tuple[int, ...]] = [(units, splits, height, dim), (units, splits, QUERIES)]
    run = launch(kernel, "paged_attention_gpu", (units, splits), shapes, interpret)
    outputs, log_totals = run(vectors.reshape(units, height, dim), pages, sight)

    if splits > 1:
        outputs = (outputs * jax.nn.softmax(log_totals[..., :height, None], axis=1)).sum(axis=1)
    return outputs.reshape(rows, heads, -1, dim)[:, :, : group * count].reshape(queries.shape)


def _block(visible: Visibility) -> int:
    return (visible.positions if visible.mask is None else visible.mask).shape[-1]


def _tiling(heads: int, queries: int, keys: int) -> Tiling:
    """Take the key heads of all rows, and the queries and the most keys that each has."""
    chunks = pl.cdiv(queries, QUERIES)
    height = 8 * pl.cdiv(queries, 8 * chunks)  # Shared memory is copied in bands of 8 rows.
    splits = min(BLOCKS_TO_FILL // (heads * chunks), pl.cdiv(keys, KEYS))
    return Tiling(chunks, height, max(splits, 1))


def _chunked(x: Array, axis: int, tiling: Tiling) -> Array:
    """Pad an axis of G * T queries, and make it `[chunks, height]`."""
    padding = [(0, 0)] * x.ndim
    padding[axis] = (0, tiling.chunks * tiling.height - x.shape[axis])
    return jnp.pad(x, padding).reshape(*x.shape[:axis], *tiling[:2], *x.shape[axis + 1 :])


def _sight(visible: Visibility, window: int | None, keys: int, group: int, tiling: Tiling) -> Sight:
    tables, lengths, positions, mask = visible

    def for_queries(x: Array) -> Array:
        """Turn `[B, T, X]` into `[B, C, X, QUERIES]`."""
        x = _chunked(jnp.tile(x, (1, group, 1)), 1, tiling).swapaxes(2, 3)
        return jnp.pad(x, [(0, 0)] * 3 + [(0, QUERIES - tiling.height)])

    first = earliest = bits = None
    if window is not None:
        starts = positions - window + 1
        first = jnp.maximum(jnp.minimum(starts.min(axis=1), lengths), 0)
        earliest = for_queries(starts[..., None])[:, :, 0]
    if mask is not None:
        span = KEYS * pl.cdiv(KEYS - 1 + mask.shape[2], KEYS)
        offsets = (jnp.arange(span) - lengths[:, None] % KEYS)[:, None]
        seen = jnp.take_along_axis(mask, jnp.maximum(offsets, 0), axis=2, mode="clip")
        seen &= (offsets >= 0) & (offsets < mask.shape[2])
        seen &= offsets + lengths[:, None, None] < keys
        words = seen.reshape(*mask.shape[:2], -1, WORD).astype(jnp.int32) << jnp.arange(WORD)
        bits = for_queries(words.sum(axis=-1))
    return Sight(tables, lengths, first, earliest, bits)


def _each_key(x: Array, width: int = KEYS) -> Array:
    return lax.broadcast_in_dim(x, (QUERIES, width), [0])


def _low_bits(count: Array) -> Array:
    """Return words whose lowest `count` bits are set. A count may lie outside 0 to 32."""
    shift = jnp.minimum(jnp.maximum(count, 0), WORD - 1)
    return jnp.where(count < WORD, ~(-1 << shift), -1)


def _unpacked(low: Array, high: Array, interpret: bool) -> Array:
    """Return `[QUERIES, KEYS]` flags from the two `[QUERIES]` words of a tile."""
    columns = as_in_product(lax.broadcasted_iota(jnp.int32, (QUERIES, KEYS), 1), interpret)
    words = jnp.where(columns < WORD, _each_key(low), _each_key(high))
    return words & (1 << (columns & (WORD - 1))) != 0


def _shared(shape: tuple[int, ...], dtype: Any) -> Any:
    """Return shared memory in tiles of 8 rows by 128 bytes, swizzled against bank conflicts."""
    tiles = plgpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiles, plgpu.SwizzleTransform(128)))


def _kernel(
    unit: Array,
    split: Array,
    queries_ref: Any,
    pages_ref: Any,
    sight: Sight,
    out_ref: Any,
    log_total_ref: Any,
    *,
    tiling: Tiling,
    count: int,
    block: int,
    interpret: bool,
) -> None:
    """Attend for one chunk of one row's key head, over one split of the keys."""
    _, size, both, dim = pages_ref.shape
    pair, chunk = lax.div(unit, tiling.chunks), lax.rem(unit, tiling.chunks)
    row, head = lax.div(pair, both // 2), lax.rem(pair, both // 2)
    per_tile, band = KEYS // size, pl.ds(0, tiling.height)

    length = sight.lengths[row]
    first = 0 if sight.first is None else sight.first[row]
    end = jnp.where(length < 0, 0, jnp.minimum(length + block, sight.tables.shape[1] * size))
    first_tile, end_tile = lax.div(first, KEYS), lax.div(end + KEYS - 1, KEYS)
    share = lax.div(end_tile - first_tile + tiling.splits - 1, tiling.splits)
    start = first_tile + split * share
    steps = jnp.maximum(jnp.minimum(share, end_tile - start), 0)

    # Each query sees the keys before its limit, whatever the mask says.
    if sight.bits is not None:
        limit = length
    elif count == 1:  # The next form would leave an unused iota, whose layout jax cannot infer.
        limit = end
    else:
        index = as_in_product(lax.broadcasted_iota(jnp.int32, (QUERIES,), 0), interpret)
        limit = length + lax.rem(index + chunk * tiling.height, count) + 1
    limit = as_in_product(jnp.broadcast_to(jnp.minimum(limit, end), QUERIES), interpret)
    if sight.earliest is not None:
        earliest = load_column(sight.earliest.at[row, chunk], interpret)

    def visible_bits(word: Array) -> Array:
        """Return `[QUERIES]`, with a bit for each of 32 keys. Flags would spill registers."""
        bits = _low_bits(limit - word * WORD)
        if sight.earliest is not None:
            bits &= ~_low_bits(earliest - word * WORD)
        if sight.bits is None:
            return bits
        own = word - 2 * lax.div(length, KEYS)
        in_block = load_column(sight.bits.at[row, chunk, jnp.maximum(own, 0)], interpret)
        return bits | in_block & jnp.where(own >= 0, -1, 0)

    def look_up(step: Array) -> list[Array]:
        """Return a tile's pages. A live page stands in for each dead one, whose keys are hidden."""
        lowest, highest = lax.div(first, size), lax.div(jnp.maximum(end - 1, 0), size)
        entries = [(start + step) * per_tile + i for i in range(per_tile)]
        return [sight.tables[row, jnp.minimum(jnp.maximum(x, lowest), highest)] for x in entries]

    def read(vectors: Any, keys: Any, values: Any, begun: Any, landed: Any) -> tuple[Array, ...]:
        def fetch(step: Array, pages: list[Array]) -> None:
            @pl.when(step < steps)
            def _() -> None:
                stage = lax.rem(step, STAGES)
                for i, page in enumerate(pages):
                    for half, tiles in enumerate((keys, values)):
                        source = pages_ref.at[page, :, 2 * head + half]
                        target = tiles.at[stage, pl.ds(i * size, size)]
                        plgpu.copy_gmem_to_smem(source, target, landed.at[stage])

        def add_tile(step: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
            top, total, mixed = sums
            # The table and the mask are read first, so that their latency passes during the wait.
            stage, upcoming = lax.rem(step, STAGES), look_up(step + STAGES)
            low, high = (visible_bits(2 * (start + step) + i) for i in (0, 1))
            plgpu.barrier_wait(landed.at[stage])
            scores = product_with_rows(vectors, keys.at[stage], interpret)
            seen = _unpacked(low, high, interpret)
            scores = jnp.where(seen, scores * math.log2(math.e), xla.MASKED)
            new_top = jnp.maximum(top, scores.max(axis=1))
            weights, kept = jnp.exp2(scores - _each_key(new_top)), jnp.exp2(top - new_top)
            total, mixed = kept * total + weights.sum(axis=1), _each_key(kept, dim) * mixed
            mixed = add_product(mixed, weights.astype(values.dtype), values.at[stage], interpret)
            fetch(step + STAGES, upcoming)
            return new_top, total, mixed

        # The rows below the band hold anything. They affect no other row, and are dropped.
        plgpu.copy_gmem_to_smem(queries_ref.at[unit], vectors.at[band], begun)
        pl.loop(0, STAGES)(lambda step: fetch(step, look_up(step)))
        plgpu.barrier_wait(begun)
        zeros = jnp.zeros(QUERIES, jnp.float32)
        sums = (zeros + xla.MASKED / 2, zeros, jnp.zeros((QUERIES, dim), jnp.float32))
        return lax.fori_loop(0, steps, add_tile, tuple(as_in_product(x, interpret) for x in sums))

    top, total, mixed = pl.run_scoped(
        read,
        _shared((QUERIES, dim), pages_ref.dtype),
        _shared((STAGES, KEYS, dim), pages_ref.dtype),
        _shared((STAGES, KEYS, dim), pages_ref.dtype),
        plgpu.Barrier(),
        plgpu.Barrier(num_arrivals=2 * per_tile, num_barriers=STAGES),
    )
    total = jnp.maximum(total, 1.0)  # It is less only if the query saw no key.
    log_total_ref[unit, split] = top * math.log(2) + jnp.log(total)

    def write(staged: Any) -> None:
        staged[...] = mixed * _each_key(1.0 / total, dim)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staged.at[band], out_ref.at[unit, split])
        plgpu.wait_smem_to_gmem(0)

    pl.run_scoped(write, _shared((QUERIES, dim), jnp.float32))  # in the memory that `read` freed

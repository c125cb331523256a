"""Flash decoding in Mosaic GPU.

A thread block takes up to 64 queries of one row and key head, and one split of that row's live
keys. It copies their pages to shared memory a tile ahead of the tensor cores, and keeps a running
softmax in registers. XLA then merges the splits by their log-sum-exp.
"""

import math
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import cards, pipeline, tensor_cores
from pallas_kernels.attention import xla
from pallas_kernels.attention.layout import Visibility
from pallas_kernels.cards import Card
from pallas_kernels.mosaic_gpu import launch
from pallas_kernels.pipeline import Pipeline
from pallas_kernels.tensor_cores import TensorCores

QUERIES = tensor_cores.HEIGHT
KEYS = 64  # in a tile
STAGES = 2  # tiles in shared memory. With a third, two blocks would no longer share an H100's SM.
BLOCKS_ON_A_CORE = 2
WORD = 32  # keys that one int32 of a packed mask covers
HEAD_SIZES = (64, 128, 256)
PAGE_SIZES = (8, 16, 32, 64)
TAKES_SINKS = True


class Sight(NamedTuple):
    """A `Visibility` as the kernel reads it, for C chunks of queries."""

    tables: Any  # [B, W]
    lengths: Any  # [B]
    first: Any  # [B]: the first key that a window lets any query see
    earliest: Any  # [B, C, QUERIES]: the same for each query. Without a window both are None.
    bits: Any  # [B, C, words, QUERIES]: any mask, from the tile where the context ends


class Sizes(NamedTuple):
    page: int  # tokens
    dim: int
    queries: int  # T, the queries of each head
    block: int  # new keys, after the context


class Tiling(NamedTuple):
    """How the work of one row and key head is dealt to thread blocks."""

    chunks: int  # of its G * T queries
    height: int  # queries in a chunk, at most QUERIES
    splits: int  # of its keys


def refusal(pages: Array, _visible: Visibility, _window: int | None) -> str | None:
    """Return why the kernel does not run on such pages, if it does not."""
    if pages.dtype not in (jnp.bfloat16, jnp.float16):
        return f"the kernel takes bfloat16 or float16, not {pages.dtype}"
    if pages.shape[3] not in HEAD_SIZES:
        return f"the kernel takes heads of 64, 128 or 256, not {pages.shape[3]}"
    if pages.shape[1] not in PAGE_SIZES:
        return f"the kernel takes pages of 8, 16, 32 or 64 tokens, not {pages.shape[1]}"
    return None


def attend(
    queries: Array,
    pages: Array,
    visible: Visibility,
    window: int | None,
    *,
    interpret: bool,
    sinks: Array | None = None,
) -> Array:
    """See `paged_attention`."""
    rows, heads, group, count, _ = queries.shape
    card = cards.current()
    seen = visible.most_pages(pages.shape[1], window) * pages.shape[1]
    tiling = _tiling(card, rows * heads, group * count, seen)
    return _attend(queries, pages, visible, window, tiling, card, interpret, sinks)


@partial(jax.jit, static_argnums=(3, 4, 5, 6))  # The layers of a model then share one trace.
def _attend(
    queries: Array,
    pages: Array,
    visible: Visibility,
    window: int | None,
    tiling: Tiling,
    card: Card,
    interpret: bool,
    sinks: Array | None = None,
) -> Array:
    rows, heads, group, count, dim = queries.shape
    chunks, height, splits = tiling
    size = pages.shape[1]
    vectors = _chunked(lax.collapse(queries, 2, 4).astype(pages.dtype), 2, tiling)
    sight = _sight(visible, window, visible.page_tables.shape[1] * size, group, tiling)
    sizes = Sizes(size, dim, count, visible.block)
    kernel = partial(_kernel, tiling=tiling, sizes=sizes, card=card, interpret=interpret)
    units = rows * heads * chunks
    shapes: list[tuple[int, ...]] = [(units, splits, height, dim), (units, splits, QUERIES)]
    run = launch(kernel, "paged_attention_gpu", (units, splits), shapes, interpret)
    # Before Hopper, only a matrix can be copied from. These views cost nothing.
    tokens = pages.reshape(len(pages) * size, -1)
    outputs, log_totals = run(vectors.reshape(-1, dim), tokens, sight)
    if sinks is not None:
        each = jnp.broadcast_to(sinks[..., None], queries.shape[:-1])
        sinks = _chunked(lax.collapse(each, 2), 2, tiling).reshape(units, height, 1)
    merged = _merged(outputs, log_totals[..., :height, None], sinks)
    return merged.reshape(rows, heads, -1, dim)[:, :, : group * count].reshape(queries.shape)


def _merged(outputs: Array, log_totals: Array, sinks: Array | None) -> Array:
    """Weigh the splits of `[U, splits, height, D]`. One with no keys has written no output.

    With slices in the place of reductions, XLA does this and the next transpose in one launch.
    """
    if outputs.shape[1] == 1 and sinks is None:
        return outputs[:, 0]
    logs = [*jnp.unstack(log_totals, axis=1), *([] if sinks is None else [sinks])]
    top = reduce(jnp.maximum, logs)
    weights = [jnp.exp(x - top) for x in logs]
    parts = zip(weights, jnp.unstack(outputs, axis=1), strict=False)  # A sink has no value.
    total = reduce(jnp.add, (jnp.where(weight == 0, 0, weight * x) for weight, x in parts))
    return total / reduce(jnp.add, weights)


def _tiling(card: Card, heads: int, queries: int, keys: int) -> Tiling:
    """Take the key heads of all rows, and the queries and the most keys that each has."""
    chunks = pl.cdiv(queries, QUERIES)
    height = 8 * pl.cdiv(queries, 8 * chunks)  # Shared memory is copied in bands of 8 rows.
    splits = min(BLOCKS_ON_A_CORE * card.cores // (heads * chunks), pl.cdiv(keys, KEYS))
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


def _unpacked(low: Array, high: Array, cores: TensorCores) -> Array:
    """Return `[QUERIES, KEYS]` flags from the two `[QUERIES]` words of a tile."""
    columns = cores.as_result(lax.broadcasted_iota(jnp.int32, (QUERIES, KEYS), 1))
    words = jnp.where(columns < WORD, _each_key(low), _each_key(high))
    return words & (1 << (columns & (WORD - 1))) != 0


def _stages(card: Card, dim: int) -> int:
    """Return the tiles of keys and values that fit in shared memory beside the queries."""
    return min(STAGES, (card.shared_bytes // (2 * dim) - QUERIES) // (2 * KEYS))


def _tile_bytes(card: Card, sizes: Sizes) -> int:
    """`mma` holds a tile's width of keys in registers. These are the widest that spill none."""
    if card.has_wgmma or sizes.dim <= 128:
        return pipeline.TILE_BYTES
    crowded = card.has_tma or _stages(card, sizes.dim) == sizes.queries == 1
    return pipeline.TILE_BYTES // (4 if crowded else 2)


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
    sizes: Sizes,
    card: Card,
    interpret: bool,
) -> None:
    """Attend for one chunk of one row's key head, over one split of the keys."""
    size, dim, count, block = sizes
    both = pages_ref.shape[1] // dim
    tile_bytes = _tile_bytes(card, sizes)
    cores = tensor_cores.of(card, interpret, tile_bytes)
    pair = lax.div(unit, tiling.chunks)
    chunk = lax.rem(unit, tiling.chunks)
    row = lax.div(pair, both // 2)
    head = lax.rem(pair, both // 2)
    per_tile = KEYS // size
    band = pl.ds(0, tiling.height)

    length = sight.lengths[row]
    first = 0 if sight.first is None else sight.first[row]
    end = jnp.where(length < 0, 0, jnp.minimum(length + block, sight.tables.shape[1] * size))
    first_tile = lax.div(first, KEYS)
    end_tile = lax.div(end + KEYS - 1, KEYS)
    share = lax.div(end_tile - first_tile + tiling.splits - 1, tiling.splits)
    start = first_tile + split * share
    steps = jnp.maximum(jnp.minimum(share, end_tile - start), 0)

    # Each query sees the keys before its limit, whatever the mask says.
    if sight.bits is not None:
        limit = length
    elif count == 1:  # The next form would leave an unused iota, whose layout jax cannot infer.
        limit = end
    else:
        index = cores.as_result(lax.broadcasted_iota(jnp.int32, (QUERIES,), 0))
        limit = length + lax.rem(index + chunk * tiling.height, count) + 1
    limit = cores.as_result(jnp.broadcast_to(jnp.minimum(limit, end), QUERIES))
    if sight.earliest is not None:
        earliest = cores.load_column(sight.earliest.at[row, chunk])

    def visible_bits(word: Array) -> Array:
        """Return `[QUERIES]`, with a bit for each of 32 keys. Flags would spill registers."""
        bits = _low_bits(limit - word * WORD)
        if sight.earliest is not None:
            bits &= ~_low_bits(earliest - word * WORD)
        if sight.bits is None:
            return bits
        own = word - 2 * lax.div(length, KEYS)
        in_block = cores.load_column(sight.bits.at[row, chunk, jnp.maximum(own, 0)])
        return bits | in_block & jnp.where(own >= 0, -1, 0)

    def look_up(step: Array) -> list[Array]:
        """Return a tile's pages. A live page stands in for each dead one, whose keys are hidden."""
        lowest = lax.div(first, size)
        highest = lax.div(jnp.maximum(end - 1, 0), size)
        entries = [(start + step) * per_tile + i for i in range(per_tile)]
        return [sight.tables[row, jnp.minimum(jnp.maximum(x, lowest), highest)] for x in entries]

    opening = Pipeline(card, interpret, stages=1, copies=1)
    tiles = Pipeline(card, interpret, _stages(card, dim), copies=2 * per_tile)

    def read(vectors: Any, keys: Any, values: Any, begun: Any, landed: Any) -> tuple[Array, ...]:
        def fetch(step: Array, pages: list[Array]) -> None:
            @pl.when(step < steps)
            def _() -> None:
                pairs = [
                    (
                        pages_ref.at[pl.ds(page * size, size), pl.ds((2 * head + half) * dim, dim)],
                        target.at[tiles.slot(step), pl.ds(i * size, size)],
                    )
                    for i, page in enumerate(pages)
                    for half, target in enumerate((keys, values))
                ]
                tiles.fetch(landed, step, pairs)

        def add_tile(step: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
            top, total, mixed = sums
            slot = tiles.slot(step)
            # The table and the mask are read first, so that their latency passes during the wait.
            upcoming = look_up(step + tiles.stages)
            low, high = (visible_bits(2 * (start + step) + i) for i in (0, 1))
            tiles.wait(landed, step, steps)
            scores = cores.times_rows([vectors], [keys.at[slot]])
            scores = jnp.where(_unpacked(low, high, cores), scores * math.log2(math.e), xla.MASKED)
            new_top = jnp.maximum(top, scores.max(axis=1))
            weights = jnp.exp2(scores - _each_key(new_top))
            kept = jnp.exp2(top - new_top)
            total = kept * total + weights.sum(axis=1)
            spare = keys.at[slot, :, pl.ds(0, KEYS)]  # These keys have been used.
            mixed = _each_key(kept, dim) * mixed
            mixed = cores.add_product(mixed, weights.astype(values.dtype), values.at[slot], spare)
            if not card.has_wgmma:
                tiles.release()
            fetch(step + tiles.stages, upcoming)
            return new_top, total, mixed

        # The rows below the band hold anything. They affect no other row, and are dropped.
        own = queries_ref.at[pl.ds(unit * tiling.height, tiling.height)]
        opening.fetch(begun, 0, [(own, vectors.at[band])])
        pl.loop(0, tiles.stages)(lambda step: fetch(step, look_up(step)))
        opening.wait(begun, 0, 1)
        zeros = jnp.zeros(QUERIES, jnp.float32)
        sums = (zeros + xla.MASKED / 2, zeros, jnp.zeros((QUERIES, dim), jnp.float32))
        return lax.fori_loop(0, steps, add_tile, tuple(map(cores.as_result, sums)))

    def attend_split() -> None:
        buffer = partial(pipeline.buffer, card, dtype=pages_ref.dtype, tile_bytes=tile_bytes)
        top, total, mixed = pl.run_scoped(
            read,
            buffer((QUERIES, dim), rows=tiling.height),
            buffer((tiles.stages, KEYS, dim), rows=size),
            buffer((tiles.stages, KEYS, dim), rows=size),
            opening.barriers,
            tiles.barriers,
        )
        total = jnp.maximum(total, 1.0)  # It is less only if the query saw no key.
        log_total_ref[unit, split] = top * math.log(2) + jnp.log(total)
        outputs = mixed * _each_key(1.0 / total, dim)
        pipeline.store_rows(card, interpret, out_ref.at[unit, split], outputs)

    # The first split always runs, so that even an idle row has an output.
    pl.when((steps > 0) | (split == 0))(attend_split)

    @pl.when((steps == 0) & (split > 0))
    def _() -> None:
        log_total_ref[unit, split] = cores.as_result(jnp.full(QUERIES, xla.MASKED, jnp.float32))

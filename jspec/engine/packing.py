"""Laying the rows and spans of a step out as the arrays that the compiled programs take."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Int

from jspec.decoding.prefill import Reuse
from jspec.decoding.programs import Arrival, Batch
from jspec.decoding.visual import Images, Visual, plain_text
from jspec.drafters.learned import NO_SCOPE
from jspec.drafters.tree import ROOT, Tree
from jspec.engine.scopes import NEW_ANSWER_TOKENS, Entry
from jspec.engine.work import Rounds, Row, Span
from jspec.loading.limits import ChunkShape, Limits
from jspec.ops.attention import NULL_PAGE, pages_for
from jspec.stores.base import NO_SLOT, Write

MOST_SHORT_CHUNKS = 3  # More take longer than one long chunk.

Item = TypeVar("Item")
Chunk = list[list[Span]]  # the segments of each data shard


def chunk_shape(spans: Sequence[Span], limits: Limits) -> ChunkShape:
    short, long = limits.chunks
    return short if len(chunks(spans, short, limits)) <= MOST_SHORT_CHUNKS else long


def chunks(spans: Sequence[Span], shape: ChunkShape, limits: Limits) -> list[Chunk]:
    """Cut the spans into segments, and those into the chunks of consecutive calls."""
    by_shard: Chunk = [[] for _ in range(limits.shards)]
    for row, start, end in spans:
        starts = (start + i * shape.size for i in range(shape.count(end - start)))
        by_shard[row.shard] += [Span(row, x, min(x + shape.size, end)) for x in starts]
    firsts = range(0, max(map(len, by_shard)), shape.segments)
    return [[of_shard[first : first + shape.segments] for of_shard in by_shard] for first in firsts]


def rows_by_shard(rows: Sequence[Row], limits: Limits) -> list[list[Row]]:
    return [[row for row in rows if row.shard == shard] for shard in range(limits.shards)]


def places(by_shard: Sequence[Sequence[Item]]) -> Iterator[tuple[tuple[int, int], Item]]:
    """Yield each item with its index into `[D, R]` arrays."""
    return (
        ((i, j), item) for i, of_shard in enumerate(by_shard) for j, item in enumerate(of_shard)
    )


def batch(by_shard: Sequence[Sequence[Row]], size: int, limits: Limits) -> Batch:
    """Pad the rows of each shard to `size`."""
    slots: Any = np.full((limits.shards, size), limits.slots, np.int32)
    tables: Any = np.full((*slots.shape, pages_for(limits.max_model_len)), NULL_PAGE, np.int32)
    drafted: Any = np.zeros(slots.shape, bool)
    windows: Any = tables.copy() if limits.window else None
    for place, row in places(by_shard):
        slots[place] = row.slot
        drafted[place] = row.drafted
        tables[place][: len(row.pages)] = row.pages
        if limits.window:
            windows[place][: len(row.window_pages)] = row.window_pages
    return Batch(slots, tables, drafted, window_tables=windows)


def predicted(
    rounds: Rounds, limits: Limits, forced: Mapping[Row, Sequence[int]] | None = None
) -> Tree:
    """Return what each row's prediction holds next, after any tokens that a grammar forces."""
    depth = rounds.plan.shape.depth
    shape = (limits.shards, rounds.size, depth)
    tokens: Any = np.full(shape, -1, np.int32)
    chances: Any = np.zeros(shape, np.float32)
    for place, row in places(rows_by_shard(rounds.rows, limits)):
        own, likely = row.predicted(depth, (forced or {}).get(row, ()))
        tokens[place][: len(own)] = own
        chances[place][: len(own)] = likely
    parents: Any = np.broadcast_to(np.arange(ROOT, depth + ROOT, dtype=np.int32), shape)
    return Tree(tokens, parents, chances)


def arrival(row: Row, entry: Entry, limits: Limits) -> Arrival:
    def on_its_shard(value: Any, elsewhere: Any) -> Any:
        values = np.array([elsewhere] * limits.shards, np.int32)
        values[row.shard] = value
        return values

    answers = np.zeros(NEW_ANSWER_TOKENS, np.int32)
    answers[: len(entry.answers)] = entry.answers
    return Arrival(
        on_its_shard(row.slot, [limits.slots]),
        on_its_shard(entry.scope, NO_SCOPE),
        on_its_shard(entry.scope if entry.emptied else NO_SCOPE, NO_SCOPE),
        on_its_shard(answers, answers),
        on_its_shard(len(entry.answers), 0),
    )


def prefill_inputs(
    chunk: Chunk, shape: ChunkShape, limits: Limits, width: int, images: Mapping[Row, Images]
) -> tuple[Batch, Int[np.ndarray, "D R"], Visual | None]:
    """Return a chunk's segments, where each starts, and what images change in them."""
    segments = batch(
        [[span.row for span in of_shard] for of_shard in chunk], shape.segments, limits
    )
    starts = np.zeros(segments.slots.shape, np.int32)
    for place, span in places(chunk):
        starts[place] = span.start
    segments = segments._replace(reuse=_reuse(chunk, starts.shape))
    with_images = [(place, images[x.row]) for place, x in places(chunk) if x.row in images]
    if not with_images:
        return segments, starts, None
    visual = plain_text(starts, shape.size, width)
    for place, of_row in with_images:
        of_row.fill(Visual(*(x[place] for x in visual)), starts[place])
    return segments, starts, visual


def _reuse(chunk: Chunk, shape: tuple[int, ...]) -> Reuse:
    arrays: list[Any] = [np.full(shape, x, np.int32) for x in (NO_SLOT, NO_SLOT, 0)]
    restored, slots, counts = arrays
    for place, (row, start, end) in places(chunk):
        restored[place] = row.restores.get(start, NO_SLOT)
        for position, slot in row.saves.items():
            if start < position <= end:
                slots[place] = slot
                counts[place] = position - start
    return Reuse(restored, Write(slots, counts))

"""Continuous batching: which requests run in each step, and which pages they hold.

Clients share the slots evenly, and so do the calls of one client. A row is paused to even the
shares, or when pages run out: it returns its slot and its pages, and later prefills its prompt and
its output so far.
"""

import hashlib
from collections.abc import Iterable, Sequence
from itertools import chain, islice

import numpy as np

from jspec.decoding.round import WINDOW
from jspec.decoding.visual import Picture
from jspec.drafters.growth import lookahead
from jspec.engine.draft_sizer import DraftSizer
from jspec.engine.measurements import Load
from jspec.engine.queue import Queue, Shares
from jspec.engine.windows import Windows
from jspec.engine.work import Rounds, Row, Span, Submission, Work, busiest_shard
from jspec.loading.limits import Limits
from jspec.ops.attention import PAGE_SIZE, pages_for
from jspec.stores.page_pool import MOST_AHEAD, PagePool, new_pool


class Scheduler:
    def __init__(
        self,
        limits: Limits,
        sizer: DraftSizer,
        prefix_caching: bool,
        block_size: int = 0,
        follows_text: bool = True,
    ):
        """The last two are the drafter's. A whole block needs pages, however short a draft is."""
        self._limits = limits
        self._sizer = sizer
        self._prefix_caching = prefix_caching
        self._lookahead = max(block_size, *(lookahead(plan.shape) for plan in sizer.plans))
        # Under a grammar, a drafter starts after the forced tokens.
        widest = (sizer.widened(plan, 1).shape for plan in sizer.plans)
        after_forced = (lookahead(x) + x.depth for x in widest)
        self._predicting_lookahead = lookahead(sizer.predicting(1, 1).plan.shape)
        # A neighbour's prediction can lengthen a round, and forced tokens may then fill it.
        self._guided_lookahead = max(block_size, self._predicting_lookahead, *after_forced)
        assert self._guided_lookahead + self._predicting_lookahead <= MOST_AHEAD
        self._follows_text = follows_text
        self._drafting = True  # whether the drafter's weights pay in the batch that is forming
        self.waiting = Queue()
        self.running: list[Row] = []  # oldest first
        self.pools: list[PagePool] = []  # one for each data shard
        self.windows: list[Windows] = []
        self.shrinks = False  # whether a smaller batch is worth a program that may have to compile
        self._largest_batch = 0  # since the scheduler was last idle
        self.reset(limits.first_pages)

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    @property
    def pool_size(self) -> int:
        return self.pools[0].size

    def add(self, jobs: Iterable[Submission]) -> None:
        if all(row.job.over for row in chain(self.running, self.waiting)):
            self._largest_batch = 0
        for job in jobs:
            self.waiting.append(Row(job, list(job.prompt)))

    def reset(self, pool_size: int) -> None:
        """Pause every row, and forget all that the cache holds."""
        for row in self.running[::-1]:
            self.pause(row)
        limits = self._limits
        self.pools = [new_pool(pool_size, limits.slots, limits.paged) for _ in range(limits.shards)]
        self.windows = [Windows(limits, pool_size) for _ in range(limits.shards)]

    def drop_ended(self) -> None:
        """Drop the requests that were cancelled, or that a stop string has ended."""
        self.waiting.drop_ended()
        for row in [row for row in self.running if row.job.over]:
            self.release(row)

    def demand(self) -> int:
        """Return the most pages that a shard could need in the next step."""
        vacant = self._limits.max_num_seqs - len(self.running)
        rows = [*self.running, *self.waiting.upcoming(vacant)]
        needs = sorted(self._needed(row, WINDOW) + 1 for row in rows)
        return 1 + sum(needs[-self._limits.slots :])

    def schedule(self) -> Work:
        self._drafting = not self.busy or self._sizer.uses_weights(self._coming_load())
        self._make_room()
        self._even_shares()
        admitted, spans, prompts_remain = self._prefill()
        rows = [x for x in self.running if x.decoding and x.job.generates]
        # Unless a stream is waiting for tokens, a full batch comes first.
        if not rows or (prompts_remain and not any(row.job.streaming for row in rows)):
            return Work(admitted, spans, None)
        return Work(admitted, spans, self._rounds(rows))

    def advance(self, row: Row, tokens: list[int], backlog: int) -> None:
        """Note what a row's rounds added."""
        row.tokens += tokens
        row.backlog = backlog
        self._publish(row, len(row.tokens) - 1 - backlog)

    def release(self, row: Row) -> None:
        self.running.remove(row)
        self.pools[row.shard].release(row.pages)
        self.windows[row.shard].release(row)
        row.pages = []
        row.passed = ()

    def pause(self, row: Row) -> None:
        self.release(row)
        self.waiting.put_back(row)

    def _needed(self, row: Row, new_tokens: int = 0) -> int:
        """Return the pages that a row must hold for a round after `new_tokens` more tokens."""
        length = min(len(row.tokens) + new_tokens, row.job.limit)
        ahead = self._guided_lookahead if row.job.guides else self._lookahead
        ahead += self._predicting_lookahead * bool(row.job.prediction)
        return pages_for(min(length + ahead, self._limits.max_model_len))

    def _grow(self, row: Row, count: int) -> None:
        row.pages += self.pools[row.shard].allocate(max(count - len(row.pages), 0))
        self.windows[row.shard].grow(row, count)

    def _have_room(self, rows: Sequence[Row], new_tokens: int = 0) -> bool:
        for shard, (pool, windows) in enumerate(zip(self.pools, self.windows, strict=True)):
            needs = [(row, self._needed(row, new_tokens)) for row in rows if row.shard == shard]
            lacking = sum(max(count - len(row.pages), 0) for row, count in needs)
            if lacking > len(pool.free) or not windows.have_room(needs):
                return False
        return True

    def _make_room(self) -> None:
        """Give each row the pages for its next step, pausing rows if there are too few."""
        for row in self.running:
            self.windows[row.shard].slide(row)
        for row in list(self.running):
            while row.pages and not self._have_room([row]):
                neighbours = [x for x in self.running if x.shard == row.shard]
                self.pause(Shares(self.running).largest(neighbours))
            if row.pages:
                self._grow(row, self._needed(row))

    def _even_shares(self) -> None:
        while self.waiting and (found := self._in_the_way()):
            waiting, running = found
            self.pause(running)
            if waiting.job.owner != running.job.owner:
                self.waiting.promote(waiting)

    def _in_the_way(self) -> tuple[Row, Row] | None:
        """Return a waiting row that has no room, and a running row that should make way for it.

        That is one whose owner holds more than its share, or else one that only passed it.
        """
        shares = Shares(self.running)
        for first, *_ in self.waiting.firsts(self.running):
            row = shares.yielding_to(first.job.owner, self.running)
            if row is None and self.running and all(first in x.passed for x in self.running):
                row = self.running[-1]
            if row is not None and not self._place(first):
                return first, row
        return None

    def _next(self) -> tuple[Row, tuple[int, list[int]]] | None:
        """Return the first waiting row that has room, unless it would have to make way again."""
        if len(self.running) == self._limits.max_num_seqs:
            return None
        passed: list[Row] = []  # the first row of each client
        for rows in self.waiting.firsts(self.running):
            for row in rows:
                if place := self._place(row):
                    shares = Shares([*self.running, row])
                    if not any(shares.yielding_to(x.job.owner, [row]) for x in passed):
                        row.passed = passed
                        return row, place
                elif row is rows[0]:
                    passed.append(row)
        return None

    def _prefill(self) -> tuple[list[Row], list[Span], bool]:
        """Fill one long chunk on each shard. Also return whether more could be read at once.

        A request is admitted only when the prompts before it are scheduled to their ends. The
        device works in order, so it can reuse their pages although they are still to be written.
        The exception is a much shorter prompt of another call, which shares their chunks.
        """
        shape = self._limits.chunks[1]
        admitted = list[Row]()
        spans = list[Span]()
        room = dict.fromkeys(range(self._limits.shards), shape.segments)

        def read(row: Row, segments: int) -> None:
            last = len(row.tokens) - 1
            span = Span(row, row.prefilled, min(last, row.prefilled + segments * shape.size))
            spans.append(span)
            room[row.shard] -= shape.count(span.end - span.start)
            row.prefilled = span.end
            row.decoding = span.end == last
            self._publish(row, span.end)
            for position in row.saves:
                if span.start < position <= span.end:
                    row.saves[position] = self._snapshot_slot(row, position)

        if overtaking := self._admit_shorter():
            admitted.append(overtaking)
        unread = [row for row in self.running[::-1] if not row.decoding]  # the shortest first
        for index, row in enumerate(unread):
            sharers = sum(x.shard == row.shard for x in unread[index:])
            if room[row.shard]:
                read(row, max(room[row.shard] // sharers, 1))
        while self.waiting and (found := self._next()):
            row, place = found
            if not room[place[0]]:
                return admitted, spans, True
            admitted.append(self._admit(row, *place))
            read(row, room[row.shard])
        remain = any(not row.decoding for row in self.running)
        return admitted, spans, remain

    def _admit_shorter(self) -> Row | None:
        """Admit the next row if it has at most half as much to read as each that is being read."""
        unread = [row for row in self.running if not row.decoding]
        if not unread or not (found := self._next()):
            return None
        row, place = found
        if any(x.job.owner == row.job.owner for x in unread):
            return None
        left = len(row.tokens) - len(place[1]) * PAGE_SIZE
        shorter = all(2 * left <= len(x.tokens) - x.prefilled for x in unread)
        return self._admit(row, *place) if shorter else None

    def _place(self, row: Row) -> tuple[int, list[int]] | None:
        """Return the least busy shard that has room for a row, and the pages to reuse there."""
        keys = self._reusable(row)
        places = []
        for shard, pool in enumerate(self.pools):
            beside = [x for x in self.running if x.shard == shard]
            if len(beside) < self._limits.slots:
                whole = self._follows_text and self._is_drafted(row)
                reused = pool.lookup(pool.drafted_part(keys) if whole else keys)
                windows = self.windows[shard]
                reused = reused[: windows.reusable(keys[: len(reused)])]
                needed = self._needed(row)
                # A page is left for each running row, or the newcomer would soon be paused.
                fits = needed - len(reused) + len(beside) <= pool.free_beside(reused)
                if fits and windows.admits(row, len(reused), needed, beside):
                    places.append((len(beside), -len(reused), shard, reused))
        return min(places)[2:] if places else None

    def _reusable(self, row: Row) -> list[bytes]:
        """Return the keys of the pages that a row would not have to prefill."""
        if not self._prefix_caching or row.scores_prompt:
            return []
        _extend_keys(row)
        # One token is always left to prefill, which starts the drafter's state.
        return row.keys[: max(len(row.tokens) - 2, 0) // PAGE_SIZE]

    def _snapshot_slot(self, row: Row, position: int) -> int:
        return self.pools[row.shard].snapshot_slot(row.keys[position // PAGE_SIZE - 1])

    def _plan_snapshots(self, row: Row) -> None:
        keys = self._reusable(row)
        start = row.prefilled
        row.restores = {start: self._snapshot_slot(row, start)} if start else {}
        segment = max(x.size for x in self._limits.chunks)
        saves = self.pools[row.shard].plan_snapshots(keys, start, len(row.tokens), segment)
        row.saves = dict.fromkeys(saves if keys else ())

    def _admit(self, row: Row, shard: int, reused: list[int]) -> Row:
        self.waiting.remove(row)
        taken = {other.slot for other in self.running if other.shard == shard}
        row.shard = shard
        row.slot = min(set(range(len(taken) + 1)) - taken)
        row.pages = reused
        row.published = len(reused)
        row.prefilled = len(reused) * PAGE_SIZE
        row.decoding = False
        row.backlog = 0
        row.drafted = self._is_drafted(row)
        if row.cached_tokens is None:
            row.cached_tokens = row.prefilled
        self._plan_snapshots(row)
        self.pools[shard].hold(reused)
        shared = self.pools[shard].lookup(self._reusable(row))
        self.windows[shard].reuse(row, len(reused), len(shared))
        self._grow(row, self._needed(row))
        self.running.append(row)
        return row

    def _publish(self, row: Row, cached: int) -> None:
        """Offer the full pages among the first `cached` tokens, which both caches cover."""
        if self._prefix_caching:
            _extend_keys(row)
            for number in range(row.published, cached // PAGE_SIZE):
                self.pools[row.shard].publish(row.keys[number], row.pages[number], row.drafted)
                self.windows[row.shard].publish(row, number)
                row.published = number + 1

    def _coming_load(self) -> Load:
        limits = self._limits
        vacant = limits.max_num_seqs - len(self.running)
        rows = [*self.running, *islice(self.waiting, vacant)]
        busy = -(-len(rows) // limits.shards)
        return self._sizer.load(self._size_for(busy), busy, max(len(row.tokens) for row in rows))

    def _is_drafted(self, row: Row) -> bool:
        """Rounds under a grammar are not measured, so they could never switch a drafter on."""
        job = row.job
        return self._drafting or bool(job.guides) or self._sizer.keeps_one_shape(job.seeded)

    def _size_for(self, busy: int) -> int:
        most = busy if self.shrinks else max(self._largest_batch, busy)
        return next(size for size in self._limits.batch_sizes if size >= most)

    def _rounds(self, rows: list[Row]) -> Rounds:
        sizer = self._sizer
        busy = busiest_shard(rows)
        self._largest_batch = max(self._largest_batch, busy)
        size = self._size_for(busy)
        for row in rows:  # A drafter that has missed some of a row's text cannot take it up again.
            row.drafted = self._is_drafted(row) and (row.drafted or not self._follows_text)
        seeded = any(row.job.seeded for row in rows)
        if any(row.job.guides for row in rows):
            plan, price = sizer.guided(size, busy, seeded)
            nodes = plan.shape.nodes
            plan = sizer.widened(plan, size)
            if not nodes and self._predicts(rows):
                plan, price = sizer.predicting(size, busy)
            rounds = Rounds(rows, size, plan, 1, price=price, unguided_nodes=nodes)
        elif self._predicts(rows):
            plan, price = sizer.predicting(size, busy)
            rounds = Rounds(rows, size, plan, 1, price=price, predicts=True)
        else:
            drafted = 2 * sum(row.drafted for row in rows) > len(rows)
            load = sizer.load(size, busy, max(len(row.tokens) for row in rows), drafted)
            (plan, price), count = sizer.choose(load, busy, seeded)
            tokens = min((count - 1) * (plan.shape.depth + 1), WINDOW)
            if any(row.job.is_watched for row in rows) or not self._reserve(rows, tokens):
                count = 1
            rounds = Rounds(rows, size, plan, count, price=price, load=load)
        behind = not plan.defers and any(row.backlog and row.drafted for row in rows)
        return rounds._replace(catch_up=sizer.plans[0] if behind else None)

    def _predicts(self, rows: list[Row]) -> bool:
        return any(row.predicted(1)[0] for row in rows)

    def _reserve(self, rows: list[Row], new_tokens: int) -> bool:
        """Take the pages for several rounds, so that they run without the host, if all are free."""
        if not self._have_room(rows, new_tokens):
            return False
        for row in rows:
            self._grow(row, self._needed(row, new_tokens))
        return True


def _extend_keys(row: Row) -> None:
    extend_keys(row.keys, row.tokens, row.job.pictures, row.job.cache_salt)


def extend_keys(
    keys: list[bytes], tokens: Sequence[int], pictures: Sequence[Picture], salt: str | None
) -> None:
    """Add a key for each further full page. Equal keys mean equal salts and equal contents.

    A key covers the token after its page too, because a drafter's last entry there depends on it.
    """
    for start in range(len(keys) * PAGE_SIZE, len(tokens) - PAGE_SIZE, PAGE_SIZE):
        end = start + PAGE_SIZE + 1
        key = hashlib.sha256(keys[-1] if keys else hashlib.sha256(ascii(salt).encode()).digest())
        key.update(np.array(tokens[start:end], np.int32).tobytes())
        for picture in pictures:
            if picture.start < end and start < picture.end:
                key.update(picture.start.to_bytes(8) + picture.digest)
        keys.append(key.digest())

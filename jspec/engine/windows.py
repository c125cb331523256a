"""The pages of sliding layers, which a row gives back as its window moves on."""

import math
from collections.abc import Sequence

from jspec.engine.work import Row
from jspec.loading.limits import Limits
from jspec.ops.attention import NULL_PAGE, PAGE_SIZE, pages_for
from jspec.stores.page_pool import UNSHARED_TAIL, PagePool, first_in_window, held_pages


class Windows:
    """One data shard's. For a model with no sliding layers, it holds nothing and limits nothing.

    Only committed tokens move a window, so no rollback needs a page that was given back. Such a
    page keeps its prefix until it is handed out again. A `count` is that of the row's other pages.
    """

    def __init__(self, limits: Limits, pages: int):
        self._window = limits.window
        self._chunk = math.prod(limits.chunks[1])
        self.pool = PagePool(limits.window_pages_beside(pages))
        self._most = held_pages(self._window or 0, self._chunk)  # that a prompt holds at once

    def reusable(self, keys: Sequence[bytes]) -> int:
        """Return the pages of the longest prefix whose last window is cached."""
        if self._window is None:
            return len(keys)
        longest = 0
        start = 0  # of the run of cached pages that ends here
        for count, key in enumerate(keys, 1):
            start = start if self.pool.lookup([key]) else count
            longest = count if start <= self._first(count * PAGE_SIZE) else longest
        return longest

    def admits(self, row: Row, reused: int, count: int, beside: Sequence[Row]) -> bool:
        """Every prompt must have room to its end, or two would pause each other for ever."""
        if self._window is None:
            return True
        unread = (x for x in beside if not x.decoding)
        spare = len(beside) + sum(map(self._yet_to_take, unread))
        free = self.pool.free_beside(self._cached(row, reused)) - spare
        first = self._end(row, reused * PAGE_SIZE, count) - reused
        return count - reused <= free or (
            first <= free and self._most + spare <= len(self.pool.free)
        )

    def reuse(self, row: Row, reused: int, shared: int) -> None:
        """`shared` pages of its text are cached for the other layers."""
        if self._window is not None:
            self.pool.hold(pages := self._cached(row, reused))
            row.passed_pages = reused - len(pages)
            row.window_pages = [NULL_PAGE] * row.passed_pages + pages
            end = max(len(row.job.prompt) - UNSHARED_TAIL, 0) // PAGE_SIZE
            row.forks = (end, shared)

    def have_room(self, needs: Sequence[tuple[Row, int]]) -> bool:
        return sum(self._lacking(*need) for need in needs) <= len(self.pool.free)

    def grow(self, row: Row, count: int) -> None:
        row.window_pages += self.pool.allocate(self._lacking(row, count))

    def slide(self, row: Row) -> None:
        """No work on the row may be scheduled or running."""
        passed = row.passed_pages
        self._give_back(row, self._first(len(row.tokens) - 1 if row.decoding else row.prefilled))
        if row.passed_pages > passed:
            self._keep_forks(row)

    def publish(self, row: Row, number: int) -> None:
        if row.passed_pages <= number < len(row.window_pages):
            self.pool.publish(row.keys[number], row.window_pages[number])

    def release(self, row: Row) -> None:
        self._keep_forks(row)
        self._give_back(row, len(row.window_pages))
        row.window_pages = []
        row.passed_pages = 0

    def _give_back(self, row: Row, end: int) -> None:
        """The earliest pages are then the first to be evicted."""
        for number in range(row.passed_pages, end):
            self.pool.release([row.window_pages[number]])
            row.window_pages[number] = NULL_PAGE
            row.passed_pages = number + 1

    def _keep_forks(self, row: Row) -> None:
        """A long text must not evict the windows from which the next request is likely to start."""
        for count in row.forks:
            self.pool.evict_last(self._cached(row, count))

    def _yet_to_take(self, row: Row) -> int:
        held = len(row.window_pages) - row.passed_pages
        return max(min(len(row.pages) - row.passed_pages, self._most) - held, 0)

    def _first(self, position: int) -> int:
        return 0 if self._window is None else first_in_window(position, self._window)

    def _cached(self, row: Row, reused: int) -> list[int]:
        return self.pool.lookup(row.keys[self._first(reused * PAGE_SIZE) : reused])

    def _end(self, row: Row, prefilled: int, count: int) -> int:
        """A long prompt needs pages only for the chunk that its next step reads."""
        end = prefilled + self._chunk
        return pages_for(end) if end < len(row.tokens) - 1 else count

    def _lacking(self, row: Row, count: int) -> int:
        if self._window is None:
            return 0
        end = count if row.decoding else self._end(row, row.prefilled, count)
        return max(end - len(row.window_pages), 0)

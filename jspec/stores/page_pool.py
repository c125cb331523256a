"""Who holds each page of the cache, and which prefixes the pages can be reused for."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile

from jspec.ops.attention import NULL_PAGE, PAGE_SIZE, pages_for
from jspec.stores.base import NO_SLOT, snapshot_slots


class PagePool:
    """A page that no row holds is free. It keeps its prefix until it is handed out again."""

    def __init__(self, size: int):
        """`size` counts the null page."""
        self.size = size
        self.holders = [0] * size
        # In the order of eviction: pages with no prefix, and then the least recently used.
        self.free = OrderedDict.fromkeys(page for page in range(size) if page != NULL_PAGE)
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._undrafted: set[bytes] = set()  # the keys of pages that lack the drafter's entries

    def lookup(self, keys: Sequence[bytes]) -> list[int]:
        """Return the pages of the longest prefix that is cached."""
        found = []
        for key in keys:
            if key not in self._pages:
                break
            found.append(self._pages[key])
        return found

    def drafted_part(self, keys: Sequence[bytes]) -> list[bytes]:
        """Cut the keys at the first page that was written while the drafter was off."""
        return list(takewhile(lambda key: key not in self._undrafted, keys))

    def plan_snapshots(
        self, keys: Sequence[bytes], start: int, length: int, segment: int
    ) -> list[int]:
        """Return the positions at which a prompt that reuses `start` tokens takes a snapshot."""
        return []

    def snapshot_slot(self, key: bytes) -> int:
        """Return the slot for the snapshot at the end of this page."""
        return NO_SLOT

    def free_beside(self, pages: Iterable[int]) -> int:
        """Return how many pages would still be free once these are held."""
        return len(self.free) - sum(page in self.free for page in pages)

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.holders[page] += 1
            self.free.pop(page, None)

    def allocate(self, count: int) -> list[int]:
        pages = [self.free.popitem(last=False)[0] for _ in range(count)]
        for page in pages:
            if page in self._keys:
                self._withdraw(self._keys[page])
        self.hold(pages)
        return pages

    def publish(self, key: bytes, page: int, drafted: bool = True) -> None:
        """Offer a full page for reuse, unless another already has all its contents."""
        if drafted and key in self._undrafted:
            self._withdraw(key)
        if key not in self._pages:
            self._pages[key] = page
            self._keys[page] = key
            if not drafted:
                self._undrafted.add(key)

    def _withdraw(self, key: bytes) -> None:
        del self._keys[self._pages.pop(key)]
        self._undrafted.discard(key)

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # A prefix is evicted from its end.
            self.holders[page] -= 1
            if not self.holders[page]:
                self.free[page] = None
                self.free.move_to_end(page, last=page in self._keys)

    def evict_last(self, pages: Iterable[int]) -> None:
        for page in filter(self.free.__contains__, pages):
            self.free.move_to_end(page)


# Two tokens are always read again, and a template may drop an empty <think> block from past turns.
UNSHARED_TAIL = 6


class SnapshotPool(PagePool):
    """For a model with a store that is not paged. It can reuse only a prefix that has a snapshot.

    The device works in order, so a slot may be given out again while a read of it is scheduled.
    """

    def __init__(self, size: int, slots: range):
        super().__init__(size)
        self._free_slots = list(slots)
        self._slots = OrderedDict[bytes, int]()  # by key, the least recently used first

    def lookup(self, keys: Sequence[bytes]) -> list[int]:
        pages = super().lookup(keys)
        while pages and keys[len(pages) - 1] not in self._slots:
            pages.pop()
        return pages

    def plan_snapshots(
        self, keys: Sequence[bytes], start: int, length: int, segment: int
    ) -> list[int]:
        """One is where the prompt leaves the cached text, since others may share as much.

        The other is near its end, which a copy or a next turn shares. A prefill `segment` takes
        only one snapshot.
        """
        fork = len(super().lookup(keys)) * PAGE_SIZE
        end = (length - UNSHARED_TAIL) // PAGE_SIZE * PAGE_SIZE
        if fork == start:
            return [end] * (end > start)
        return [fork, end] if end - fork >= segment else [fork]

    def snapshot_slot(self, key: bytes) -> int:
        """A new snapshot takes the slot of the least recently used one."""
        if key not in self._slots:
            free = self._free_slots
            self._slots[key] = free.pop() if free else self._slots.popitem(last=False)[1]
        self._slots.move_to_end(key)
        return self._slots[key]


MOST_AHEAD = 256  # tokens past its text that a row may need pages for


def first_in_window(position: int, window: int) -> int:
    """Return the first page that is still read there. An assistant sees two tokens further."""
    return max(position - window - 1, 0) // PAGE_SIZE


def held_pages(window: int, ahead: int) -> int:
    """Return the most pages of sliding layers that a row holds."""
    return pages_for(window + 2 + ahead) + 1


def new_pool(pages: int, rows: int, paged: bool) -> PagePool:
    return PagePool(pages) if paged else SnapshotPool(pages, snapshot_slots(rows))

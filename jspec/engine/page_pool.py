"""Who holds each page of the cache, and which prefixes the pages can be reused for."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np

from jspec.decoding.visual import Picture
from jspec.models.cache import NULL_PAGE, PAGE_SIZE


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

    def lookup(self, keys: Iterable[bytes]) -> list[int]:
        """Return the pages of the longest prefix that is cached."""
        found = []
        for key in keys:
            if key not in self._pages:
                break
            found.append(self._pages[key])
        return found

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
                del self._pages[self._keys.pop(page)]
        self.hold(pages)
        return pages

    def publish(self, key: bytes, page: int) -> None:
        """Offer a full page for reuse, unless another already has its contents."""
        if key not in self._pages:
            self._pages[key], self._keys[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # A prefix is evicted from its end.
            self.holders[page] -= 1
            if not self.holders[page]:
                self.free[page] = None
                self.free.move_to_end(page, last=page in self._keys)

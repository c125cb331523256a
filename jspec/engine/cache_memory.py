"""Making the cache on the device, growing it, and making do with less memory than expected."""

import logging
from functools import partial

from jspec.engine.runner import Runner
from jspec.engine.scheduler import Scheduler
from jspec.errors import JspecError
from jspec.loading.limits import POOL_GROWTH, Limits, unless_out_of_memory
from jspec.ops.attention import PAGE_SIZE, pages_for

logger = logging.getLogger("jspec")


class NoMemory(JspecError):
    """The device has no room for the cache."""


class CacheMemory:
    """Keeps the runner's cache and the scheduler's pool of pages the same size."""

    def __init__(self, runner: Runner, scheduler: Scheduler, limits: Limits):
        self._runner = runner
        self._scheduler = scheduler
        self._limits = limits
        self.most_pages = limits.pages

    def provide(self) -> None:
        """Make the cache if there is none, and a larger one if the next step could fill it."""
        size = wanted = self._scheduler.pool_size
        while wanted < self.most_pages and wanted < self._scheduler.demand():
            wanted = min(POOL_GROWTH * wanted, self.most_pages)
        if self._scheduler.busy and (wanted > size or not self._runner.allocated):
            self._allocate(wanted)

    def take_all(self) -> None:
        """Make an empty cache of the full size."""
        self._allocate(self.most_pages)

    def free(self) -> None:
        """Running requests are paused, and resume once there is a new cache."""
        self._runner.free()
        self._scheduler.reset(self._scheduler.pool_size)

    def _allocate(self, wanted: int) -> None:
        """Other arrays may have taken the memory since the load. A smaller pool then has to do."""
        self.free()
        pages = wanted
        least = min(wanted, 1 + pages_for(self._limits.max_model_len))
        while unless_out_of_memory(partial(self._runner.allocate, pages)) is None:
            if pages == least:
                self._scheduler.reset(self._limits.first_pages)  # Shorter requests may still fit.
                raise NoMemory(
                    f"The device has no memory left for a cache of {(pages - 1) * PAGE_SIZE} "
                    "tokens; free some, or lower max_model_len or kv_cache_memory_bytes."
                )
            pages = max(3 * pages // 4, least)
        if pages < wanted:
            self.most_pages = pages
            logger.warning("Memory now holds a cache of only %d tokens.", (pages - 1) * PAGE_SIZE)
        self._scheduler.reset(pages)

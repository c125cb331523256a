"""Keeping compilation out of the user's way, and out of the timings."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import jax
from jax.experimental.compilation_cache import compilation_cache

from pallas_kernels.verdicts import cache_folder

logger = logging.getLogger("jspec")


def use_persistent_cache() -> None:
    """Keep compiled programs between runs, unless the program has set up or refused a cache."""
    settings = jax.config.values
    several_cpus = jax.process_count() > 1 and jax.default_backend() == "cpu"
    if several_cpus and settings["jax_enable_compilation_cache"]:
        # Only the first process finds its programs there, and their collectives then wait for ever
        # for those that the others have just compiled.
        if settings["jax_compilation_cache_dir"]:
            logger.warning("The compilation cache is now off: it hangs several processes on CPUs.")
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
        return
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    folder = cache_folder() / "jax"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        logger.warning("Compiled code is not kept: %s: %s.", folder, error.strerror)
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))


class Stopwatch:
    """Adds up time spent, less what JAX spent on tracing and compiling."""

    def __init__(self) -> None:
        self.seconds = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        thread, spans = threading.get_ident(), []

        def note(event: str, start_time: float, end_time: float, **_: str | int) -> None:
            if event.startswith("/jax/core/compile/") and threading.get_ident() == thread:
                spans.append((start_time, end_time))

        jax.monitoring.register_event_time_span_listener(note)
        started = time.perf_counter()
        try:
            yield
        finally:
            elapsed = time.perf_counter() - started
            jax.monitoring.unregister_event_time_span_listener(note)
        counted = 0.0
        for start, end in sorted(spans):  # Spans nest.
            elapsed -= max(end - max(start, counted), 0.0)
            counted = max(counted, end)
        self.seconds += max(elapsed, 1e-9)

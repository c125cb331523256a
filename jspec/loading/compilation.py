"""Keeping compilation out of the user's way, and out of the timings."""

import importlib
import logging
import os
import sys
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache
from tqdm import tqdm

from pallas_kernels.user_cache import CLOCK_MARGIN, cache_folder, cache_root

logger = logging.getLogger("jspec")
compile_logger = logging.getLogger("jspec.compilation")

COMPILE_EVENTS = "/jax/core/compile/"
NOTICEABLE_SECONDS = 0.5

# The timers of the `announcing_compilation` that speaks for this code, in whichever thread it runs
_announcing = ContextVar[list[threading.Timer] | None]("announcing", default=None)


def use_persistent_cache() -> None:
    """Keep compiled programs between runs, unless the program has set up or refused a cache."""
    settings = jax.config.values
    several_cpus = jax.device_count() > 1 and jax.default_backend() == "cpu"
    if several_cpus and settings["jax_enable_compilation_cache"]:
        # jax 0.10 reads a program back without the order between the collectives inside a loop and
        # those outside it, and the devices then wait for each other. Of several processes, only
        # the first finds its programs there, and it waits for ever for those that have compiled.
        if settings["jax_compilation_cache_dir"]:
            logger.warning("The compilation cache is now off: it hangs on several CPU devices.")
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
        return
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    try:
        folder = cache_folder("jax")
    except OSError as error:
        logger.warning("Compiled code is not kept: %s: %s.", error.filename, error.strerror)
        return
    with suppress(OSError):  # A cache that is read-only still serves.
        _remove_damaged_entries(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder))


def has_own_cache() -> bool:
    """Return whether compiled programs go to jspec's cache, and not where the application says."""
    settings = jax.config.values
    ours = settings["jax_compilation_cache_dir"] == str(cache_root() / "jax")
    return ours and settings["jax_enable_compilation_cache"]


def _remove_damaged_entries(folder: Path) -> None:
    """A kill or a full disk can cut an entry short, and JAX never overwrites one.

    Only entries that have changed since the last check are read.
    """
    decompress = _compression().decompress
    stamp = folder.with_name("jax-checked")
    started = time.time() - CLOCK_MARGIN
    checked = stamp.stat().st_mtime if stamp.exists() else 0.0
    for entry in folder.glob("*-cache"):
        try:
            if entry.stat().st_ctime >= checked:
                decompress(entry.read_bytes())
        except Exception:  # Each compression library raises its own.
            entry.unlink(missing_ok=True)
    stamp.touch()
    os.utime(stamp, (started, started))


def _compression() -> Any:
    """Return the module that JAX compresses entries with. It has no public name for that."""
    for name in ("compression.zstd", "zstandard"):
        with suppress(ImportError):
            return importlib.import_module(name)
    return zlib


def announce(message: str, log: logging.Logger = logger) -> None:
    """Log at INFO. If the program has not set up logging, that would be hidden, so print it."""
    if log.hasHandlers():
        log.info("%s", message)
    else:
        tqdm.write(f"jspec: {message[0].lower()}{message[1:]}", file=sys.stderr)


@contextmanager
def announcing_compilation(what: str) -> Iterator[None]:
    """Say so if the code inside keeps the user waiting while JAX traces and compiles."""
    if _announcing.get() is not None:  # An outer call speaks for this one.
        yield
        return
    timers: list[threading.Timer] = []
    token = _announcing.set(timers)

    def note(event: str, value: float, **_: str | int) -> None:
        if event.startswith(COMPILE_EVENTS) and _announcing.get() is timers and not timers:
            message = f"Compiling {what}; this happens once for each shape."
            timers.append(threading.Timer(NOTICEABLE_SECONDS, announce, (message, compile_logger)))
            timers[0].start()

    jax.monitoring.register_scalar_listener(note)  # It hears of a step's start.
    try:
        yield
    finally:
        _announcing.reset(token)
        jax.monitoring.unregister_scalar_listener(note)
        for timer in timers:
            timer.cancel()


class Stopwatch:
    """Adds up time spent, less what JAX spent on tracing and compiling."""

    def __init__(self) -> None:
        self.seconds = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.get_ident()
        spans = []

        def note(event: str, start_time: float, end_time: float, **_: str | int) -> None:
            if event.startswith(COMPILE_EVENTS) and threading.get_ident() == thread:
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

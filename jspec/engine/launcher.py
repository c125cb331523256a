"""Starting programs in order, without holding up the thread that steps the engine."""

import contextvars
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import jax

Result = TypeVar("Result")

# The host tests the condition of a loop there, so a call returns only as its program ends.
BLOCKING_PLATFORMS = ("gpu",)
HEAD_START_SECONDS = 1e-3


class Launcher:
    """Where a program blocks its caller, a thread makes the calls. Elsewhere they are made at once.

    Of JAX's thread-local settings, that thread takes only the caller's default device. `jit` keys
    its caches by those settings, so whatever traces a program must come through here too.
    """

    def __init__(self, platform: str):
        # Processes must start their collectives in one order, and the application has its own.
        threaded = platform in BLOCKING_PLATFORMS and jax.process_count() == 1
        self._thread = ThreadPoolExecutor(1, "jspec-launch") if threaded else None
        self._calls: list[Future[Any]] = []  # that the thread was given since the last `wait`

    @property
    def busy(self) -> bool:
        return bool(self._calls)

    def submit(self, call: Callable[[], Result]) -> Future[Result]:
        """Once a call has failed, those after it fail in the same way, until `wait`."""
        if self._thread is None:
            done = Future[Result]()
            done.set_result(call())
            return done
        previous = self._calls[-1] if self._calls else None
        device = jax.default_device.value

        def in_turn() -> Result:
            if previous is not None:
                previous.result()
            with jax.default_device(device):
                return call()

        future = self._thread.submit(contextvars.copy_context().run, in_turn)
        self._calls.append(future)
        return future

    def run(self, call: Callable[[], Result]) -> Result:
        future = self.submit(call)
        self.wait()
        return future.result()

    def give_way(self) -> None:
        """Let the thread reach the device. It needs the GIL, which busy Python keeps for 5 ms."""
        if self._calls:
            with suppress(TimeoutError):
                self._calls[-1].exception(HEAD_START_SECONDS)

    def wait(self) -> None:
        """Wait until every call has returned, and raise the error of any that failed."""
        if self._calls:
            error = self._calls[-1].exception()  # After Ctrl-C here, `abandon` still finds them.
            self._calls = []
            if error is not None:
                raise error

    def abandon(self, clean_up: Callable[[], None]) -> None:
        """Drop the calls that have not begun. `clean_up` follows any that is running."""
        begun = [future for future in reversed(self._calls) if not future.cancel()]
        self._calls = []
        if begun:
            begun[0].add_done_callback(lambda _: clean_up())
        else:
            clean_up()

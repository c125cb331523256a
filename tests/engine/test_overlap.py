"""The engine where a program blocks its caller, as a loop does on a GPU. Nothing is timed."""

import gc
import signal
import threading
import weakref
from contextlib import contextmanager

import jax
import numpy as np
import pytest

from jspec import SamplingParams
from jspec.api.llm import engine_of
from jspec.decoding import programs
from jspec.engine import launcher
from jspec.engine.launcher import Launcher
from jspec.engine.work import Rounds, Row
from jspec.loading import compilation
from tests.helpers import assert_no_page_is_held, compilations, variant

PARAMS = SamplingParams(temperature=0.5, max_tokens=12, seed=1, ignore_eos=True)
HUNG_SECONDS = 30  # Only a failure waits this long.


@pytest.fixture(scope="module")
def expected(llm_with):
    return llm_with(None).generate("abc", PARAMS)[0].token_ids


@pytest.fixture
def llm(llm_with, expected, monkeypatch):
    usual = llm_with(None)
    monkeypatch.setattr(launcher, "BLOCKING_PLATFORMS", ("cpu",))
    return variant(usual)


class Gate:
    """Stands for a program, each call of which blocks until it is let through."""

    def __init__(self, program):
        self._program = program
        self._entered = threading.Semaphore(0)
        self._passes = threading.Semaphore(0)
        self.calls = 0
        self.blocking = False

    def __call__(self, *arguments):
        self.calls += 1
        self.blocking = True
        self._entered.release()
        assert self._passes.acquire(timeout=HUNG_SECONDS), "Nothing went on beside the program."
        self.blocking = False
        return self._program(*arguments)

    def await_call(self):
        assert self._entered.acquire(timeout=HUNG_SECONDS)

    def open(self, calls=1):
        self._passes.release(calls)


@contextmanager
def gated(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(programs, name, gate := Gate(getattr(programs, name)))
        try:
            yield gate
        finally:
            gate.open(1000)


def test_each_chunk_reaches_its_reader_while_the_next_round_blocks(llm, expected):
    ids = []
    with gated("rounds") as gate:
        gate.open()
        for chunk in llm.stream("abc", PARAMS):
            if not ids:
                gate.await_call()  # the round that made this chunk
            ids += chunk.token_ids
            if not chunk.finish_reason:
                gate.await_call()
                assert (gate.blocking, gate.calls) == (True, len(ids) + 1)
                gate.open()
    assert ids == expected
    assert_no_page_is_held(engine_of(llm))


def test_a_cpu_makes_its_calls_in_the_callers_thread():
    assert Launcher("cpu").run(threading.get_ident) == threading.get_ident()
    assert Launcher("gpu").run(threading.get_ident) != threading.get_ident()


def test_several_processes_keep_their_calls_in_the_callers_thread(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    assert Launcher("gpu").run(threading.get_ident) == threading.get_ident()


@pytest.mark.parametrize("name", ["empty", "admit", "prefill", "rounds"])
def test_an_error_reaches_the_caller_and_leaves_the_llm_usable(llm, expected, monkeypatch, name):
    def broken(*_):
        raise RuntimeError("The device fell off the bus.")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="off the bus"):
        patch.setattr(programs, name, broken)
        llm.generate("abc", PARAMS)
    assert llm.generate("abc", PARAMS)[0].token_ids == expected
    assert_no_page_is_held(engine_of(llm))


def test_ctrl_c_does_not_wait_for_the_program_and_drops_the_calls_behind_it(llm, expected):
    engine = engine_of(llm)
    with gated("rounds") as rounds, gated("prefill") as prefill:

        def interrupted(_):
            prefill.await_call()
            signal.default_int_handler(signal.SIGINT, None)

        engine.submit([engine.job(engine.requests.build([1, 2], PARAMS), streaming=True)])
        engine.step()
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Launcher, "wait", interrupted)
            engine.step()
        assert prefill.blocking
    engine.core.runner._launcher.run(int)
    assert (rounds.calls, engine.core.runner._state) == (0, None)
    assert llm.generate("abc", PARAMS)[0].token_ids == expected
    assert_no_page_is_held(engine)


def test_the_callers_jax_settings_do_not_undo_a_warm_up(llm):
    """The programs are lowered in one call and run in another, and `jit` keys them by these."""
    llm.generate("abc", PARAMS)
    engine = engine_of(llm)
    row = Row(engine.job(engine.requests.build([0], PARAMS), False), [0], pages=[1])
    with jax.default_matmul_precision("bfloat16"), compilations() as events:
        one = Rounds([row], 1, engine.plan, 1)
        engine.core.runner.compile([engine.core.runner.rounds_call(one)])
        engine.core.runner.decode(one)
        engine.core.runner.wait()
    assert not [event for event, _ in events if "backend_compile" in event]


def test_the_callers_default_device_is_kept():
    with jax.default_device(device := jax.devices()[-1]):
        assert Launcher("gpu").run(lambda: jax.default_device.value) is device


def test_a_warm_up_hears_of_compilation_in_the_other_thread(monkeypatch):
    said = threading.Event()
    monkeypatch.setattr(compilation, "NOTICEABLE_SECONDS", 0)
    monkeypatch.setattr(compilation, "announce", lambda *_: said.set())
    with compilation.announcing_compilation("everything"):
        Launcher("gpu").run(lambda: jax.jit(lambda x: x + 1).lower(np.zeros(1)))
        assert said.wait(HUNG_SECONDS)


def test_a_dropped_llm_frees_its_cache_and_ends_its_thread(llm):
    other = variant(llm)
    other.generate("abc", PARAMS)
    thread = engine_of(other).core.runner._launcher.run(threading.current_thread)
    pages = weakref.ref(engine_of(other).core.runner.state.cache[0].pages)
    del other
    gc.collect()
    thread.join(HUNG_SECONDS)
    assert (thread.is_alive(), pages()) == (False, None)

"""Checking and timing each op's kernels against the XLA reference, on this device."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax

import pallas_kernels
from jspec.errors import first_line
from jspec.loading import cpu_check
from jspec.ops.kernels import CPP_KERNELS, Kernels
from pallas_kernels.backends import Backend
from pallas_kernels.cases import Case
from pallas_kernels.self_check import (
    CHECKED,
    arguments,
    case_difference,
    case_on,
    cases_of,
    difference,
)

TIMED = CHECKED[:1]


class Check(NamedTuple):
    op: str
    problem: str | None
    seconds: float | None  # for a call, if the kernels ran
    reference_seconds: float


def on(backend: Backend, op: Callable[..., Any]) -> Callable[..., Any]:
    """Return the jitted op on this very back end, whatever verdict its kernels have."""
    return jax.jit(partial(op, implementation=backend))


def check_ops(kernels: str, interpret: bool, rows: int, vocab: int) -> Iterator[Check]:
    """Check the ops that sample and reject."""
    checked, timed = (arguments(rows, vocab, settings) for settings in (CHECKED, TIMED))
    for name in checked:
        op = getattr(pallas_kernels, name)
        functions = (on(Backend("xla"), op), on(Backend(kernels, interpret), op))
        yield _check(name, *functions, checked[name], jax.device_put(timed[name]), difference)


def check_model_ops(kernels: str, interpret: bool, group: str) -> Iterator[Check]:
    """Check attention or the products: at a real model's sizes, unless they are interpreted."""
    for case in cases_of(group).timed(tiny=interpret):
        functions = (case_on(Backend("xla"), case), case_on(Backend(kernels, interpret), case))
        inputs = jax.device_put(case.arguments())
        yield _check(case.name, *functions, inputs, inputs, partial(case_difference, case=case))


def check_cpp_ops() -> Iterator[Check]:
    """Check the CPU kernels, with products the size of a round's in a model of 2B parameters."""

    def bound(case: Case, chosen: Kernels) -> Callable[[], Any]:
        (inputs,) = cpu_check.arguments_for([case], chosen)
        with chosen.in_use():
            return partial(jax.jit(case.op).lower(*inputs).compile(), *inputs)

    for case in cpu_check.checked(rows=5, outputs=2048, inputs=2048):
        functions = (bound(case, Kernels("cpu")), bound(case, CPP_KERNELS))
        yield _check(case.name, *functions, (), (), partial(case_difference, case=case))


def _check(
    name: str,
    reference: Callable[..., Any],
    kernel: Callable[..., Any],
    checked: Any,
    timed: Any,
    compare: Callable[[Any, Any], str | None],
) -> Check:
    expected = reference(*checked)
    try:
        problem = compare(kernel(*checked), expected)
        seconds: float | None = _time(kernel, timed)
    except Exception as error:  # A compiler may raise anything, and the other ops may hold.
        problem = first_line(error)
        seconds = None
    return Check(name, problem, seconds, _time(reference, timed))


def _time(function: Callable[..., Any], inputs: Any) -> float:
    """Return the median time of a call, with its dispatch, over about a tenth of a second."""
    jax.block_until_ready(function(*inputs))
    times: list[float] = []
    while sum(times) < 0.1:
        started = time.perf_counter()
        jax.block_until_ready(function(*inputs))
        times.append(time.perf_counter() - started)
    return statistics.median(times)

"""Checking and timing each op's kernels against the XLA reference, on this device."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from jspec.errors import first_line
from pallas_kernels.backends import Backend
from pallas_kernels.self_check import CHECKED, arguments, difference, on

TIMED = CHECKED[:1]


class Check(NamedTuple):
    op: str
    problem: str | None
    seconds: float | None  # for a call, if the kernels ran
    reference_seconds: float


def check_ops(kernels: str, interpret: bool, rows: int, vocab: int) -> Iterator[Check]:
    checked, timed = (arguments(rows, vocab, settings) for settings in (CHECKED, TIMED))
    for op in checked:
        reference, kernel = on(Backend("xla"), op), on(Backend(kernels, interpret), op)
        expected, on_device = reference(*checked[op]), jax.device_put(timed[op])
        try:
            problem = difference(kernel(*checked[op]), expected)
            seconds: float | None = _time(kernel, on_device)
        except Exception as error:  # A compiler may raise anything, and the other ops may hold.
            problem, seconds = first_line(error), None
        yield Check(op.__name__, problem, seconds, _time(reference, on_device))


def _time(function: Callable[..., Any], inputs: Any) -> float:
    """Return the median time of a call, with its dispatch, over about a tenth of a second."""
    jax.block_until_ready(function(*inputs))
    times: list[float] = []
    while sum(times) < 0.1:
        started = time.perf_counter()
        jax.block_until_ready(function(*inputs))
        times.append(time.perf_counter() - started)
    return statistics.median(times)

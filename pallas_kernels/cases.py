"""The inputs on which a model's kernels are checked against XLA, and timed."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Case(NamedTuple):
    name: str
    op: Callable[..., Any]  # takes the arguments, and the keywords `implementation` and `interpret`
    arguments: Callable[[], tuple[Any, ...]]  # makes seeded arrays, and works under `eval_shape`
    tolerance: float  # for the largest error, as a share of the largest expected value

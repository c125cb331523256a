"""Work whose amount only the device knows, without a loop.

On a GPU, the host tests a loop's condition before every turn. Branches stay inside a CUDA graph.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
from jax import Array, lax

GROWTH = 4  # from one branch's size to the next. Each branch of each layer takes time to compile.
MOST_STEPS = 16

Value = TypeVar("Value")
# (what the earlier steps gave, the first unit of this step, its units) -> the same with this step
Step = Callable[[Value, Array | int, int], Value]


def cover(
    units: str,
    step: Step[Value],
    empty: Callable[[], Value],
    needed: Array,
    sizes: tuple[int, int, int],
) -> Value:
    """Take steps over at least the first `needed` units. If they fit, that is a single step.

    `sizes` are the units of the smallest step, of the largest, and the most that may be needed.
    Only where that takes over `MOST_STEPS` steps does the program hold a loop.
    """
    smallest, largest, most = sizes
    largest = min(largest, most)
    singles = [largest]
    while singles[0] >= 2 * smallest:
        singles.insert(0, max(-(-singles[0] // GROWTH), smallest))

    def single(size: int) -> Value:
        return step(empty(), 0, size)

    def several() -> Value:
        if most > MOST_STEPS * largest:
            count = -(-needed // largest)
            with jax.named_scope(f"{units}_by_{largest}"):
                return lax.fori_loop(0, count, lambda i, x: step(x, i * largest, largest), empty())
        return steps_from(0, empty())

    def steps_from(start: int, done: Value) -> Value:
        """Each branch holds the next, since one that is passed over still copies its value."""
        done = step(done, start, largest)
        end = start + largest
        if end >= most:
            return done
        with jax.named_scope(f"{units}_past_{end}"):
            return lax.cond(needed > end, partial(steps_from, end), lambda x: x, done)

    options: list[Callable[[], Value]] = [partial(single, size) for size in singles]
    options += [several] if most > largest else []
    # Profiles show these names, and `scripts/gpu_budget.py` chooses its branch by them.
    with jax.named_scope("_".join([units, "up_to", *map(str, singles)])):
        return lax.switch(sum(needed > size for size in singles), options)

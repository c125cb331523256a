"""How the GPU and TPU kernels read a row: tile by tile, with separate accumulators for each lane.

There is no cross-lane reduction until the end of the row. Any group of lanes can therefore run
independently, which is how the GPU kernel splits a row over thread blocks.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.distribution import weight
from pallas_kernels.filtering import (
    Filters,
    Fold,
    Form,
    Reduction,
    Survey,
    Terms,
    Thresholds,
    find_threshold,
    unfiltered,
)

# How many of its largest values each lane keeps. All but the last are candidates for the cut, and
# the last is an upper bound on the lane's other values.
DEPTH = 4
LOWEST = float(jnp.finfo(jnp.float32).min)
_COMBINE: dict[Reduction, tuple[Callable[[Array, Array], Array], float]] = {
    "sum": (jnp.add, 0.0),
    "min": (jnp.minimum, float("inf")),
    "max": (jnp.maximum, -float("inf")),
}

Across = Callable[[Reduction, Array], Array]  # reduces the lanes of each row


class Lanes(NamedTuple):
    """Each lane's online-softmax state, and the few largest values that it has seen."""

    mass: Array  # the sum of weights, relative to the lane's maximum
    best_id: Array
    levels: tuple[Array, ...]  # the lane's largest values, in descending order

    @classmethod
    def empty(cls, shape: tuple[int, ...], form: Form) -> "Lanes":
        zero, nothing = (jnp.full(shape, x, jnp.float32) for x in (0.0, -jnp.inf))
        return cls(zero, zero, (nothing,) * depth(form))

    def absorb(self, x: Array, ids: Array, sharpness: Array, form: Form) -> "Lanes":
        """Accumulate one tile. Ids must increase from one tile to the next."""
        best = self.levels[0]
        if form.logits:
            # One exponential covers both cases: it rescales the sum if `x` is a new maximum, and
            # is the weight of `x` otherwise.
            gap = x - jnp.maximum(best, LOWEST)
            factor = jnp.exp(jnp.minimum(gap, -gap) * sharpness)
            mass = jnp.where(x > best, self.mass * factor + 1.0, self.mass + factor)
        else:
            mass = self.mass + weight(x, best, sharpness, logits=False)
        best_id = jnp.where(x > best, ids, self.best_id)
        levels = []
        for level in self.levels:
            levels.append(jnp.maximum(level, x))
            x = jnp.minimum(level, x)
        return Lanes(mass, best_id, tuple(levels))

    def find_threshold(self, across: Across, row: Fold, filters: Filters, form: Form) -> Thresholds:
        """Reduce across the lanes of each row, and find the row's cut."""
        best = across("max", self.levels[0])
        mass = self.mass
        if form.logits:
            mass *= weight(self.levels[0], best, filters.sharpness, logits=True)
        survey = Survey(
            best=best,
            best_id=across("min", jnp.where(self.levels[0] == best, self.best_id, jnp.inf)),
            total=across("sum", mass),
            floor=across("max", self.levels[-1]),
        )
        if form.order is None:
            return unfiltered(survey)

        def candidates(terms: Terms, reductions: Sequence[Reduction]) -> list[Array]:
            partials = terms(self.levels[0])
            for level in self.levels[1:-1]:
                partials = _combine(reductions, partials, terms(level))
            return list(map(across, reductions, partials))

        return find_threshold(survey, candidates, row, filters, form)


def depth(form: Form) -> int:
    return 1 if form.order is None else DEPTH


def _combine(names: Sequence[Reduction], a: Sequence[Array], b: Sequence[Array]) -> list[Array]:
    return [_COMBINE[name][0](x, y) for name, x, y in zip(names, a, b, strict=True)]


def fold_tiles(
    read: Callable[[Array], Array],
    tiles: int,
    shape: tuple[int, ...],
    across: Across,
    unroll: int = 1,
) -> Fold:
    """Return a `Fold` over the tiles `read(0)` to `read(tiles - 1)`, each of the given shape."""

    def fold(terms: Terms, reductions: Sequence[Reduction]) -> list[Array]:
        def step(tile: Array, partials: list[Array]) -> list[Array]:
            return _combine(reductions, partials, terms(read(tile)))

        start = [jnp.full(shape, _COMBINE[name][1], jnp.float32) for name in reductions]
        partials = lax.fori_loop(0, tiles, step, start, unroll=unroll)
        return list(map(across, reductions, partials))

    return fold


def iota(shape: tuple[int, ...], axis: int = -1) -> Array:
    return lax.broadcasted_iota(jnp.int32, shape, axis % len(shape))


def pack(numbers: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """Put per-row numbers in the first lanes of a vector, as accelerators store whole vectors."""
    packed = jnp.zeros(shape, jnp.float32)
    for lane, number in enumerate(numbers):
        packed = jnp.where(iota(shape) == lane, number, packed)
    return packed

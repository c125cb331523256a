"""Temperature, min-p, top-k and top-p without a sort, shared by all back ends.

Every filter keeps the values at or above some threshold, the cut, so the work is to find it. A
first pass, the survey, gathers a row's softmax statistics and a few of its largest values, the
candidates. The cut is searched for among the candidates, and the row is read again only if the cut
lies below them.

A per-row value is a scalar in the GPU kernel, and a column in the TPU kernel and in XLA.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from pallas_kernels.distribution import Summary, weight

Order = Literal["top_k_first", "joint"]
Reduction = Literal["sum", "min", "max"]
REDUCE: dict[Reduction, Callable[..., Array]] = {"sum": jnp.sum, "min": jnp.min, "max": jnp.max}

Terms = Callable[[Array], Sequence[Array]]  # values -> an array for each reduction
Fold = Callable[[Terms, Sequence[Reduction]], Sequence[Array]]  # one pass over some values
Weight = Callable[[Array], Array]

# Outside this range, a reciprocal or a product with it would be infinite or NaN.
MIN_TEMPERATURE = 1e-30
MAX_TEMPERATURE = 1e30


@dataclass(frozen=True)
class Form:
    """The static options that a kernel is compiled for."""

    logits: bool  # whether the values are logits rather than probabilities
    order: Order | None  # `None` compiles the kernel without filters


class Filters(NamedTuple):
    """Each row's settings, as float32 and ready for a kernel. Zeros turn every filter off."""

    sharpness: Array  # 1 / temperature
    reach: Array  # min-p's threshold, as a distance below the largest logit
    use_min_p: Array
    top_k: Array
    use_top_p: Array
    top_p: Array

    @classmethod
    def of(
        cls,
        shape: tuple[int, ...],
        temperature: ArrayLike,
        top_k: ArrayLike,
        top_p: ArrayLike,
        min_p: ArrayLike,
    ) -> "Filters":
        """Prepare settings for values of shape `[..., V]`. A greedy row needs no filter."""
        t, k, p, m = (
            jnp.broadcast_to(jnp.asarray(setting, jnp.float32), shape[:-1])
            for setting in (temperature, top_k, top_p, min_p)
        )
        sampled = t > 0.0
        t = jnp.clip(t, MIN_TEMPERATURE, MAX_TEMPERATURE)
        return cls(
            sharpness=1.0 / t,
            reach=-t * jnp.log(jnp.minimum(m, 1.0)),
            use_min_p=(sampled & (m > 0.0)).astype(jnp.float32),
            top_k=jnp.where(sampled & (k > 0.0) & (k < shape[-1]), k, 0.0),
            use_top_p=(sampled & (p < 1.0)).astype(jnp.float32),
            top_p=p,
        )


class Survey(NamedTuple):
    """The statistics that the first pass gathers for each row."""

    best: Array
    best_id: Array  # the lowest id whose value is `best`
    total: Array  # the weight of the whole row; NaN if the row has a NaN
    floor: Array  # Every value above this one is a candidate.


class Thresholds(NamedTuple):
    """The result of filtering each row."""

    best: Array
    best_id: Array
    cut: Array
    total: Array  # the total weight of the values that are kept

    def summary(self, filters: Filters, greedy: Array) -> Summary:
        valid = _is_valid(self.best, self.total)
        scale = jnp.where(valid, jnp.where(greedy, 0.0, 1.0 / self.total), jnp.nan)
        only = jnp.where(valid & greedy, self.best_id, -1.0)
        return Summary(self.best, filters.sharpness, self.cut, scale, only)


def _is_valid(best: Array, total: Array) -> Array:
    return (best < jnp.inf) & (total > 0.0)


def _any(flags: Array) -> Array:
    if not flags.size:
        return jnp.array(False)
    return jnp.max(jnp.where(flags, 1.0, 0.0)) > 0.0 if flags.ndim else flags


class _Bracket(NamedTuple):
    low: Array
    high: Array
    surplus: Array  # weight kept at `low`, minus the goal; 0 until measured
    shortfall: Array  # the goal, minus the weight above `high`; 0 until measured
    raised: Array  # 1.0 if the last pass moved `low`, else 0.0


def search(fold: Fold, weigh: Weight, goal: Array, low: Array, high: Array) -> Array:
    """Return the largest cut in `[low, high]` that keeps a weight of at least `goal`, else `low`.

    Each pass moves a bound onto a value that occurs in the row, so the result is exact. No pass
    runs if `low == high`. Pivots follow the Illinois variant of regula falsi, which needs about
    half as many passes as bisection on a flat distribution.
    """

    def narrow(bracket: _Bracket) -> _Bracket:
        low, high, surplus, shortfall, raised = bracket
        measured = (surplus > 0.0) & (shortfall > 0.0)
        share = jnp.where(measured, surplus / (surplus + shortfall), 0.5)
        pivot = (1.0 - share) * low + share * high
        pivot = jnp.where(pivot < high, pivot, 0.5 * low + 0.5 * high)
        pivot = jnp.where((low <= pivot) & (pivot < high), pivot, low)
        mass, above, below = fold(
            lambda x: (
                jnp.where(x > pivot, weigh(x), 0.0),
                jnp.where(x > pivot, x, jnp.inf),
                jnp.where(x > pivot, -jnp.inf, x),
            ),
            ("sum", "min", "max"),
        )
        apart = low < high
        enough = mass >= goal
        # Keep the surplus above 0. Otherwise the search would spend one pass on each value whose
        # weight is too small to change the sum.
        excess = mass - goal * (1.0 - 2.0**-20)
        return _Bracket(
            low=jnp.where(apart & enough, above, low),
            high=jnp.where(apart & ~enough, below, high),
            surplus=jnp.where(enough, excess, surplus * (0.5 + 0.5 * raised)),
            shortfall=jnp.where(enough, shortfall * (1.0 - 0.5 * raised), goal - mass),
            raised=jnp.where(enough, 1.0, 0.0).astype(low.dtype),
        )

    start = _Bracket(low, high, *[jnp.zeros(low.shape, jnp.float32)] * 3)
    return lax.while_loop(lambda bracket: _any(bracket.low < bracket.high), narrow, start).low


def unfiltered(survey: Survey) -> Thresholds:
    return Thresholds(
        survey.best, survey.best_id, jnp.full_like(survey.best, -jnp.inf), survey.total
    )


def find_threshold(
    survey: Survey, candidates: Fold, row: Fold, filters: Filters, form: Form
) -> Thresholds:
    """Find each row's cut, and the total weight of the values that it keeps."""
    best = survey.best
    floor = survey.floor
    valid = _is_valid(survey.best, survey.total)

    def weigh(x: Array) -> Array:
        return weight(x, best, filters.sharpness, form.logits)

    def weight_from(cut: Array, wanted: Array) -> Array:
        def total(fold: Fold) -> Array:
            return fold(lambda x: (jnp.where(x < cut, 0.0, weigh(x)),), ("sum",))[0]

        cuts = wanted & valid & (cut > -jnp.inf)
        few = total(candidates)
        deep = cuts & (cut <= floor)
        # Select per row, so that a row's sum does not depend on whether others needed a full pass.
        many = lax.cond(_any(deep), lambda: total(row), lambda: few)
        return jnp.where(deep, many, jnp.where(cuts, few, survey.total))

    def apply(step: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        """Apply top-k at step 0 and top-p at step 1. The loop lets them share compiled code."""
        cut, total = found
        counting = jnp.broadcast_to(step, best.shape) == 0

        def measure(x: Array) -> Array:
            return jnp.where(jnp.broadcast_to(step, x.shape) == 0, 1.0, weigh(x))

        wanted = valid & (jnp.where(counting, filters.top_k, filters.use_top_p) > 0.0)
        goal = jnp.where(counting, filters.top_k, filters.top_p * total)
        cut = search(candidates, measure, goal, cut, jnp.where(wanted, best, cut))
        # Values that are not candidates can only raise the cut, and at most to `floor`.
        cut = search(row, measure, goal, cut, jnp.where(wanted, jnp.maximum(cut, floor), cut))
        summed = jnp.where(counting, after_min_p, cut) if form.order == "joint" else cut
        return cut, weight_from(summed, ~counting | (filters.use_top_p > 0.0))

    after_min_p = jnp.where(filters.use_min_p > 0.0, best - filters.reach, -jnp.inf)
    return Thresholds(
        best, survey.best_id, *lax.fori_loop(0, 2, apply, (after_min_p, survey.total))
    )

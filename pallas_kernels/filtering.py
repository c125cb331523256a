"""Temperature, min-p, top-k and top-p without a sort, for any way of reading a row.

Every filter keeps the logits at or above some cut, so the work is to find that cut. A back end
supplies `Fold`, one pass over the vocabulary. Per-row values are scalars in a kernel and `[R, 1]`
arrays in XLA.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

Reduction = Literal["sum", "min", "max"]
REDUCE: dict[Reduction, Callable[..., Array]] = {"sum": jnp.sum, "min": jnp.min, "max": jnp.max}

# Ids are float32, exact up to 2**24, because the chips reduce floats but not all integers.
Terms = Callable[[Array, Array], Sequence[Array]]  # (logits, ids) -> an array per reduction
Fold = Callable[[Terms, Sequence[Reduction]], Sequence[Array]]
Weight = Callable[[Array], Array]
Search = Callable[[Weight, Array, Array, Array], Array]  # `bisect`, with its fold bound

# The reciprocal of anything smaller could overflow, where a compiler divides by multiplying.
MIN_TEMPERATURE = 1e-30


class Filters(NamedTuple):
    """A row's settings, all float32. `top_k` is 0 when off."""

    temperature: Array
    top_k: Array
    top_p: Array
    min_p: Array


def bisect(fold: Fold, weight: Weight, goal: Array, low: Array, high: Array) -> Array:
    """Return the largest cut in `[low, high]` whose logits weigh at least `goal`, else `low`.

    Each pass moves a bound onto a logit of the row, so the search ends exactly, and costs
    nothing when `low == high`.
    """

    def unsettled(bounds: tuple[Array, Array]) -> Array:
        apart = bounds[0] < bounds[1]
        return apart.any() if apart.ndim else apart

    def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = 0.5 * low + 0.5 * high
        middle = jnp.where((low <= middle) & (middle < high), middle, low)
        mass, above, below = fold(
            lambda x, _: (
                jnp.where(x > middle, weight(x), 0.0),
                jnp.where(x > middle, x, jnp.inf),
                jnp.where(x > middle, -jnp.inf, x),
            ),
            ("sum", "min", "max"),
        )
        apart = low < high
        return (
            jnp.where(apart & (mass >= goal), above, low),
            jnp.where(apart & (mass < goal), below, high),
        )

    return lax.while_loop(unsettled, halve, (low, high))[0]


def distribution(fold: Fold, search: Search, filters: Filters) -> Callable[[Array, Array], Array]:
    """Return the function from a row's (logits, ids) to its filtered probabilities.

    Greedy rows are one-hot at the lowest best id. A row with a NaN or `+inf`, or with no finite
    logit, is all NaN.
    """
    best, worst, faults = fold(
        lambda x, _: (
            x,
            jnp.where(x > -jnp.inf, x, jnp.inf),
            jnp.where(x < jnp.inf, 0.0, 1.0),
        ),
        ("max", "min", "sum"),
    )
    valid = (faults == 0.0) & (best > -jnp.inf)
    sampled = filters.temperature > 0.0
    temperature = jnp.maximum(filters.temperature, MIN_TEMPERATURE)

    def weight_from(cut: Array) -> Weight:
        def weight(x: Array) -> Array:
            relative = jnp.exp((x - best) / temperature)
            return jnp.where((x >= cut) & (relative >= filters.min_p), relative, 0.0)

        return weight

    def raise_cut(cut: Array, wanted: Array, weight: Weight, goal: Array) -> Array:
        return search(weight, goal, cut, jnp.where(wanted & sampled & valid, best, cut))

    cut = raise_cut(worst, filters.top_k > 0.0, jnp.ones_like, filters.top_k)
    top_k_weight = weight_from(cut)
    (total,) = fold(lambda x, _: (top_k_weight(x),), ("sum",))
    cut = raise_cut(cut, filters.top_p < 1.0, top_k_weight, filters.top_p * total)
    weight = weight_from(cut)
    total, best_id = fold(
        lambda x, ids: (weight(x), jnp.where(x == best, ids, jnp.inf)), ("sum", "min")
    )
    # A scale of 0 turns the unused one of the two terms off, and NaN marks the whole row.
    soft = jnp.where(valid, jnp.where(sampled, 1.0 / total, 0.0), jnp.nan)
    hard = jnp.where(sampled, 0.0, 1.0)
    return lambda x, ids: weight(x) * soft + jnp.where(ids == best_id, hard, 0.0)

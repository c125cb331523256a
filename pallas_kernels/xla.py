"""The ops in plain XLA, tuned for CPU. This path defines what the kernels must return."""

from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.drawing import BLOCK, Noise, pad_vocab, residual
from pallas_kernels.filtering import (
    REDUCE,
    Filters,
    Fold,
    Reduction,
    Terms,
    Weight,
    bisect,
    distribution,
)

CANDIDATES = 64


def _ids(rows: Array) -> Array:
    return lax.broadcasted_iota(jnp.float32, rows.shape, 1)


def _fold_over(rows: Array) -> Fold:
    def fold(terms: Terms, reductions: Sequence[Reduction]) -> list[Array]:
        pairs = zip(reductions, terms(rows, _ids(rows)), strict=True)
        return [REDUCE[name](term, axis=1, keepdims=True) for name, term in pairs]

    return fold


def _select_first(logits: Array, weight: Weight, goal: Array, low: Array, high: Array) -> Array:
    """`bisect` among the few best logits, and over whole rows only if those weigh too little."""

    def search() -> Array:
        # Without the barrier XLA merges later slices into the selection and sorts the row.
        best = lax.optimization_barrier(lax.top_k(logits, min(CANDIDATES, logits.shape[1])))[0]
        enough = weight(best).sum(axis=1, keepdims=True) >= goal
        last = jnp.clip(best[:, -1:], low, high)
        cut = bisect(_fold_over(best), weight, goal, last, jnp.where(enough, high, last))
        return bisect(_fold_over(logits), weight, goal, jnp.where(enough, cut, low), cut)

    return lax.cond((low < high).any(), search, lambda: low)


def filter_rows(logits: Array, filters: Filters) -> Array:
    """`[R, V]` logits and `[R]` settings -> `[R, V]` probabilities."""
    columns = Filters(*(setting[:, None] for setting in filters))
    probs = distribution(_fold_over(logits), partial(_select_first, logits), columns)
    return probs(logits, _ids(logits))


def draw_rows(p: Array, q: Array, noise: Noise) -> Array:
    """Draw `[R]` ids from the residuals of `[R, V]` rows; -1 for a NaN or an empty row."""
    weights = pad_vocab(residual(p, q), BLOCK, 0.0).reshape(len(p), -1, BLOCK)
    masses = weights.sum(axis=2)
    block = jnp.argmax(masses * noise.blocks, axis=1)
    lane = jnp.argmax(weights[jnp.arange(len(p)), block] * noise.lanes, axis=1)
    return jnp.where(masses.sum(axis=1) > 0, block * BLOCK + lane, -1).astype(jnp.int32)

"""The passes in plain XLA, tuned for CPU. This path defines what the kernels must return."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.distribution import Distribution, Summary, probability, weight
from pallas_kernels.drawing import BLOCK, Deduction, pad_vocab, residual, round_up
from pallas_kernels.filtering import (
    REDUCE,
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

CANDIDATES = 64
CACHED_VALUES = 2**18


def _blocks(rows: Array, fill: float) -> Array:
    """`[..., V]` -> `[..., blocks, min(V, 128)]`."""
    size = min(rows.shape[-1], BLOCK)
    width = round_up(rows.shape[-1], size)
    return pad_vocab(rows, width, fill).reshape(*rows.shape[:-1], width // size, size)


def _fold_over(rows: Array) -> Fold:
    def fold(terms: Terms, reductions: Sequence[Reduction]) -> list[Array]:
        pairs = zip(reductions, terms(rows), strict=True)
        return [REDUCE[name](term, axis=1, keepdims=True) for name, term in pairs]

    return fold


def best_of(rows: Array, count: int) -> tuple[Array, Array]:
    """Return the largest values along the last axis, and where they are."""
    # Without barriers XLA merges later slices into the selection, and sorts the row. One barrier
    # around both results crashes the compiler in a program for several devices.
    found = lax.top_k(rows.reshape(-1, rows.shape[-1]), min(count, rows.shape[-1]))
    values, ids = (lax.optimization_barrier(x).reshape(*rows.shape[:-1], x.shape[1]) for x in found)
    return values, ids


def _in_groups(function: Callable[..., Any], *inputs: Any) -> Any:
    """Apply `function` to pytrees batched along their first axis. The first leaf is the largest.

    On a CPU, the batch is processed a few rows at a time. The intermediates then stay in cache, and
    a row that needs a long search for its cut does not slow down the whole batch.
    """
    values = jax.tree.leaves(inputs)[0]
    count = len(values)
    if jax.default_backend() != "cpu" or values.size <= CACHED_VALUES:
        return function(*inputs)
    most = max(CACHED_VALUES * count // values.size, 1)
    size = max(n for n in range(1, most + 1) if count % n == 0)

    def group(start: Array) -> Any:
        # Sliced here, since XLA would copy a reshaped input on its way into the loop.
        return function(*jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), inputs))

    return jax.tree.map(lambda x: lax.collapse(x, 0, 2), lax.map(group, jnp.arange(0, count, size)))


def find_thresholds(values: Array, filters: Filters, form: Form) -> Thresholds:
    """`[..., V]` values and `[...]` settings -> each row's cut and total."""
    rows = values.reshape(-1, values.shape[-1])
    columns = Filters(*(x.reshape(-1, 1) for x in filters))
    thresholds = _in_groups(partial(_thresholds, form=form), rows, columns)
    return Thresholds(*(x.reshape(values.shape[:-1]) for x in thresholds))


def _thresholds(rows: Array, columns: Filters, form: Form) -> Thresholds:
    rows = rows.astype(jnp.float32)
    blocks = _blocks(rows, -jnp.inf)
    peaks = blocks.max(axis=2)
    best = peaks.max(axis=1, keepdims=True)
    block = peaks.argmax(axis=1, keepdims=True)
    lane = jnp.take_along_axis(blocks, block[..., None], axis=1).argmax(axis=2)
    total = weight(rows, best, columns.sharpness, form.logits).sum(axis=1, keepdims=True)
    survey = Survey(best, (block * BLOCK + lane).astype(jnp.float32), total, floor=best)

    def filtered() -> Thresholds:
        # The largest values lie in the blocks with the largest maxima.
        chosen = jnp.take_along_axis(blocks, best_of(peaks, CANDIDATES)[1][..., None], axis=1)
        candidates, _ = best_of(lax.collapse(chosen, 1), CANDIDATES)
        selected = survey._replace(floor=candidates[:, -1:])
        return find_threshold(selected, _fold_over(candidates), _fold_over(rows), columns, form)

    if form.order is None:
        return unfiltered(survey)
    wanted = (columns.use_min_p + columns.top_k + columns.use_top_p > 0.0).any()
    return lax.cond(wanted, filtered, lambda: unfiltered(survey))


def write_rows(dist: Distribution) -> Array:
    """Return `[..., V]` probabilities."""
    ids = lax.broadcasted_iota(jnp.float32, dist.values.shape, dist.values.ndim - 1)
    columns = Summary(*(x[..., None] for x in dist.summary))
    return probability(dist.values.astype(jnp.float32), ids, columns, dist.logits)


def block_masses(dist: Distribution, deduction: Deduction | None) -> Array:
    """Return `[..., blocks]`: the sum of the sampling weights in each block of 128 ids."""
    return _in_groups(_masses, dist, deduction)


def _masses(dist: Distribution, deduction: Deduction | None) -> Array:
    weights = write_rows(dist)
    if deduction is not None:
        q = jnp.pad(deduction.q.astype(jnp.float32), ((0, 0), (0, 1), (0, 0)))
        weights = residual(weights, q, deduction.share[..., None], deduction.applies[..., None])
    return _blocks(weights, 0.0).sum(axis=-1)

"""The XLA path's draw under a small top-k, which reads the vocabulary only once.

What top-k keeps lies among a row's best few values, so the filters and the draw need only those.
"""

from collections.abc import Callable
from functools import partial, reduce

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.distribution import Distribution, take, weight
from pallas_kernels.drawing import BLOCK, Noise, pad_vocab, pick
from pallas_kernels.filtering import Filters, Form, Settled
from pallas_kernels.xla import best_of

LENGTHS = (32, 48, 64, 128)  # of the shortlists that are compiled
SPARE = 8  # places past top-k, for ties at its edge
GROUP = 16  # values that one peak stands for
SHORTEST_ROW = GROUP * LENGTHS[-1]


def draw(
    values: Array,
    filters: Filters,
    greedy: Array,
    form: Form,
    noise: Noise,
    in_full: Callable[[], Array],
) -> Array:
    """Return `[B]` ids for `[B, V]` values. If any row needs more, return `in_full()` instead."""
    if values.shape[1] < SHORTEST_ROW or not len(values):
        return in_full()
    # In the joint order, top-p is a share of the whole row.
    joint = (filters.use_top_p > 0.0) & (form.order == "joint")
    top_k = jnp.where(
        greedy, 1.0, jnp.where((filters.top_k > 0.0) & ~joint, filters.top_k, jnp.inf)
    )
    attempts = [partial(_attempt, values, filters, greedy, form, noise, n) for n in LENGTHS]
    ids, enough = lax.switch(
        (top_k.max() + SPARE > jnp.array(LENGTHS, jnp.float32)).sum(),
        [*attempts, lambda: (jnp.zeros(len(values), jnp.int32), jnp.array(False))],
    )
    return lax.cond(enough, lambda: ids, in_full)


def _best(values: Array, count: int) -> tuple[Array, Array, Array]:
    """Return each row's `count` best values in order, their ids, and its maximum (inf for NaN)."""
    # The members of a group lie far apart, so the peaks are a maximum of whole vectors. Unlike a
    # reduction on a CPU, that keeps every NaN.
    stride = -(-values.shape[1] // GROUP)
    parts = (values[:, i * stride : (i + 1) * stride].astype(jnp.float32) for i in range(GROUP))
    peaks = reduce(jnp.maximum, (pad_vocab(part, stride, -jnp.inf) for part in parts))
    # The best values lie in the groups with the best peaks.
    tops, groups = best_of(jnp.where(jnp.isnan(peaks), jnp.inf, peaks), count)
    members = lax.collapse(groups[..., None] + stride * jnp.arange(GROUP, dtype=jnp.int32), 1)
    best, places = best_of(take(values, members, -jnp.inf), count)
    return best, jnp.take_along_axis(members, places, axis=1, mode="clip"), tops[:, 0]


def _attempt(
    values: Array, filters: Filters, greedy: Array, form: Form, noise: Noise, count: int
) -> tuple[Array, Array]:
    """Return ids, and whether `count` values held all that every row keeps."""
    listed, ids, best = _best(values, count)
    top_k = jnp.maximum(filters.top_k, 1.0).astype(jnp.int32)[:, None]
    cut = jnp.take_along_axis(listed, top_k - 1, axis=1, mode="clip")[:, 0]
    cut = jnp.where(filters.use_min_p > 0.0, jnp.maximum(cut, best - filters.reach), cut)
    weights = weight(listed, best[:, None], filters.sharpness[:, None], form.logits)
    weights = jnp.where(listed < cut[:, None], 0.0, weights)
    enough = ~(weights[:, -1] > 0.0).any()

    running = jnp.cumsum(weights, axis=1)
    reached = running >= filters.top_p[:, None] * running[:, -1:]
    nucleus = jnp.where(reached & (filters.use_top_p[:, None] > 0.0), listed, -jnp.inf).max(axis=1)
    cut = jnp.maximum(cut, nucleus)
    weights = jnp.where(listed < cut[:, None], 0.0, weights)

    first = jnp.where(listed == best[:, None], ids, values.shape[1]).min(axis=1)
    settled = Settled(best, first.astype(jnp.float32), cut, weights.sum(axis=1))
    dist = Distribution(values, settled.summary(filters, greedy), form.logits)
    masses = jnp.zeros(noise.blocks.shape, jnp.float32)
    masses = masses.at[jnp.arange(len(ids))[:, None], ids // BLOCK].add(dist.at(ids))
    return pick(masses, dist, None, noise), enough

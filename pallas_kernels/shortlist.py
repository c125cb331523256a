"""The XLA back end's fast path for sampling with a small top-k, which reads the vocabulary once.

Top-k keeps only a row's largest few values, so filtering and sampling need only that shortlist.
"""

from collections.abc import Callable
from functools import partial, reduce

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.distribution import Distribution, take, weight
from pallas_kernels.drawing import BLOCK, Noise, pad_vocab, pick
from pallas_kernels.filtering import Filters, Form, Thresholds
from pallas_kernels.xla import best_of

LENGTHS = (32, 48, 64, 128)  # the shortlist lengths that are compiled
SPARE = 8  # extra entries beyond top-k, for ties with the k-th value
GROUP = 16  # values per group, of which the first pass keeps only the maximum
SHORTEST_ROW = GROUP * LENGTHS[-1]


def draw(
    values: Array,
    filters: Filters,
    greedy: Array,
    form: Form,
    noise: Noise,
    in_full: Callable[[], Array],
) -> Array:
    """Sample `[B]` ids from `[B, V]` values, or call `in_full()` if no shortlist covers a row."""
    if values.shape[1] < SHORTEST_ROW or not len(values):
        return in_full()
    # In the joint order, top-p needs the total weight of the whole row.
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
    # Groups are strided, so their maxima (`peaks`) are an elementwise maximum of whole vectors.
    # Unlike a reduction on a CPU, that propagates every NaN.
    stride = -(-values.shape[1] // GROUP)
    parts = (values[:, i * stride : (i + 1) * stride].astype(jnp.float32) for i in range(GROUP))
    peaks = reduce(jnp.maximum, (pad_vocab(part, stride, -jnp.inf) for part in parts))
    # The `count` largest values lie in the `count` groups with the largest maxima.
    tops, groups = best_of(jnp.where(jnp.isnan(peaks), jnp.inf, peaks), count)
    members = lax.collapse(groups[..., None] + stride * jnp.arange(GROUP, dtype=jnp.int32), 1)
    best, places = best_of(take(values, members, -jnp.inf), count)
    return best, jnp.take_along_axis(members, places, axis=1, mode="clip"), tops[:, 0]


def _attempt(
    values: Array, filters: Filters, greedy: Array, form: Form, noise: Noise, count: int
) -> tuple[Array, Array]:
    """Return ids, and whether a shortlist of `count` held every token that the filters keep."""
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
    thresholds = Thresholds(best, first.astype(jnp.float32), cut, weights.sum(axis=1))
    dist = Distribution(values, thresholds.summary(filters, greedy), form.logits)
    masses = jnp.zeros(noise.blocks.shape, jnp.float32)
    masses = masses.at[jnp.arange(len(ids))[:, None], ids // BLOCK].add(dist.at(ids))
    return pick(masses, dist, None, noise), enough

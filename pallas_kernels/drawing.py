"""The parts of token sampling that all back ends share.

Sampling is Gumbel-max in two stages: it picks a block of 128 ids by the block's probability mass,
then an id inside that block. Unlike inverse-CDF sampling, it is robust to rounding errors, and it
needs only V/128 + 128 noise values per row. Each back end computes the block masses in one pass
over the vocabulary.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.distribution import Distribution, take

BLOCK = 128


class Noise(NamedTuple):
    """`exp(Gumbel)` factors. The argmax of `weight * factor` is a sample; weight 0 never wins."""

    blocks: Array  # [..., ceil(V / BLOCK)]
    lanes: Array  # [..., min(V, BLOCK)]


class Deduction(NamedTuple):
    """Turns `[B, K + 1, V]` target probabilities `p` into the residual `max(share * p - q, 0)`."""

    q: Array  # [B, K, V]
    share: Array  # [B, K + 1]
    applies: Array  # [B, K + 1]: 1.0 for the residual, 0.0 for `p`; 0.0 at the last position


def make_noise(keys: Array, vocab: int) -> Noise:
    """Return noise for one sample per key. It is made outside the kernels, so back ends agree."""
    lanes = min(vocab, BLOCK)
    count = lanes + -(-vocab // BLOCK)
    gumbel = jax.vmap(lambda key: jax.random.gumbel(key, (count,), jnp.float32))(keys.ravel())
    factors = jnp.exp(gumbel).reshape(*keys.shape, count)
    return Noise(blocks=factors[..., lanes:], lanes=factors[..., :lanes])


def residual(p: Array, q: Array, share: Array, applies: Array) -> Array:
    """Return the residual `max(share * p - q, 0)` where `applies` is set, and `p` elsewhere.

    The residual is clamped below at `p * 2**-60`, so that sampling falls back to `p` if rounding
    makes it all zero. That term is far below float32's resolution of any nonzero residual.
    """
    left = share * p - q
    floor = p * 2.0**-60
    return jnp.where(
        jnp.broadcast_to(applies, p.shape) > 0.0, jnp.where(left < floor, floor, left), p
    )


def weights_at(dist: Distribution, deduction: Deduction | None, ids: Array) -> Array:
    """Return the sampling weight of each of `[..., N]` ids."""
    if deduction is None:
        return dist.at(ids)
    q = jnp.pad(take(deduction.q, ids[:, :-1], 0.0), ((0, 0), (0, 1), (0, 0)))
    return residual(dist.at(ids), q, deduction.share[..., None], deduction.applies[..., None])


def pick(masses: Array, dist: Distribution, deduction: Deduction | None, noise: Noise) -> Array:
    """Sample ids, given `[..., blocks]` block masses. A row with a NaN or no mass yields -1."""
    first = BLOCK * jnp.argmax(masses * noise.blocks, axis=-1).astype(jnp.int32)
    lanes = jnp.arange(noise.lanes.shape[-1], dtype=jnp.int32)
    weights = weights_at(dist, deduction, first[..., None] + lanes)
    lane = jnp.argmax(weights * noise.lanes, axis=-1).astype(jnp.int32)
    return jnp.where(drawable(masses) & drawable(weights), first + lane, -1)


def drawable(weights: Array) -> Array:
    total = weights.sum(axis=-1)
    return (total > 0.0) & (total < jnp.inf)


def pad_vocab(rows: Array, width: int, fill: float) -> Array:
    """Pad `[..., V]` on the right to `width`."""
    padding = [(0, 0)] * (rows.ndim - 1) + [(0, width - rows.shape[-1])]
    return jnp.pad(rows, padding, constant_values=fill) if width > rows.shape[-1] else rows


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple

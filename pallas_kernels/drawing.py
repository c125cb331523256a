"""The parts of a draw that all back ends share.

A draw is Gumbel-max in two stages: a block of 128 ids by its mass, then an id inside the block.
Unlike an inverse CDF it survives rounding, and it needs only V/128 + 128 noise values a row.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

BLOCK = 128


class Noise(NamedTuple):
    """Factors `exp(Gumbel)`: the largest `weight * factor` is a draw, and a zero never wins."""

    blocks: Array  # [R, ceil(V / BLOCK)]
    lanes: Array  # [R, BLOCK]


def make_noise(keys: Array, vocab: int) -> Noise:
    """Return the noise for one draw per key. It is made outside the kernels, so all agree."""
    count = BLOCK + -(-vocab // BLOCK)
    factors = jnp.exp(jax.vmap(lambda key: jax.random.gumbel(key, (count,), jnp.float32))(keys))
    return Noise(blocks=factors[:, BLOCK:], lanes=factors[:, :BLOCK])


def residual(p: Array, q: Array) -> Array:
    """Return `max(p - q, 0)`, unnormalised, or a multiple of `p` where rounding left nothing.

    The floor is far below float32's resolution of any residual that is not empty.
    """
    return jnp.maximum(p - q, p * 2.0**-60)


def pad_vocab(rows: Array, multiple: int, fill: float) -> Array:
    """Pad `[R, V]` on the right to a multiple of `multiple`."""
    return jnp.pad(rows, ((0, 0), (0, -rows.shape[1] % multiple)), constant_values=fill)

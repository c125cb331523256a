"""Every random number of decoding is derived here."""

import enum
import secrets
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, UInt32

from pallas_kernels.drawing import Noise, make_noise

# Explicit, so that the application's default JAX PRNG cannot change or weaken the random streams.
GENERATOR = "threefry2x32"


class Purpose(enum.IntEnum):
    """Separate streams of noise. Sharing one biases the output, while acceptance looks normal."""

    DRAFT = 0
    ACCEPT = 1
    RESIDUAL = 2
    COUPLED = 3


class Randomness(NamedTuple):
    """All the random numbers that a round of K draft tokens uses."""

    noise: Noise  # [B, K + 1] rows: one for each draft, and one for the token after them
    uniforms: Float[Array, "B K"]  # one for each accept test

    def draw(self, slot: int) -> Noise:
        return Noise(*(x[:, slot] for x in self.noise))


def request_seed(seed: int | Array | None, choice: int = 0) -> UInt32[np.ndarray, " 3"]:
    """Return two words of key data, from a 64-bit seed, a JAX key or entropy, and then `choice`."""
    if isinstance(seed, Array):
        return np.array([*np.asarray(_key_bits(seed)), choice], np.uint32)
    number = secrets.randbits(64) if seed is None else seed % 2**64
    return np.array([*divmod(number, 2**32), choice], np.uint32)


@jax.jit
def _key_bits(key: Array) -> UInt32[Array, " 2"]:
    return jax.random.bits(key, (2,), "uint32")


def row_seeds(key: Array, rows: int) -> UInt32[Array, "B 3"]:
    """Return `request_seed` for the first `rows` choices, from a key that may be traced."""
    data = jnp.tile(_key_bits(key), (rows, 1))
    return jnp.column_stack([data, jnp.arange(rows, dtype=jnp.uint32)])


def derive(
    seeds: UInt32[Array, "B 3"],
    positions: Int[Array, "B N"],
    purposes: Int[np.ndarray, " N"],
    slots: Int[np.ndarray, " N"],
) -> Array:
    """Return `[B, N]` keys, one for each (seed, choice, position, purpose, slot)."""

    def one(seed: Array, position: Array, use: Array) -> Array:
        key = jax.random.wrap_key_data(seed[:2], impl=GENERATOR)
        for part in (seed[2], position, use):
            key = jax.random.fold_in(key, part)
        return key

    uses = slots * len(Purpose) + purposes
    return jax.vmap(jax.vmap(one, (None, 0, 0)), (0, 0, None))(seeds, positions, uses)


def at_position(seeds: UInt32[Array, "B 3"], positions: Int[Array, "B ..."], vocab: int) -> Noise:
    """Return the coupled rule's noise, which is the same in every round that reaches a position."""
    flat = positions.reshape(len(seeds), -1)
    slots = np.zeros(flat.shape[1], int)
    keys = derive(seeds, flat, slots + Purpose.COUPLED, slots)
    return make_noise(keys.reshape(positions.shape), vocab)


def for_round(
    seeds: UInt32[Array, "B 3"], length: Int[Array, " B"], count: int, vocab: int
) -> Randomness:
    """Return the token or block rule's randomness, for the round that starts at `length`."""
    # Keys depend on the round's start position, which no later round shares. The block rule also
    # uses the noise of positions that it does not commit, so with keys by token position, the next
    # round would reuse that noise and bias the output.
    purposes = np.array([*[Purpose.DRAFT] * count, Purpose.RESIDUAL, *[Purpose.ACCEPT] * count])
    slots = np.array([*range(count), 0, *range(count)])
    keys = derive(seeds, jnp.repeat(length[:, None], len(slots), axis=1), purposes, slots)
    uniform = jax.vmap(jax.vmap(lambda key: jax.random.uniform(key, (), jnp.float32)))
    return Randomness(make_noise(keys[:, : count + 1], vocab), uniform(keys[:, count + 1 :]))

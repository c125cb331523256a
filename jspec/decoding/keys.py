"""Every random key of decoding is derived here."""

import enum
import secrets

import jax
import numpy as np
from jax import Array
from jaxtyping import Int, UInt32

# Named, so that a program's own default generator cannot change or weaken the streams.
GENERATOR = "threefry2x32"


class Purpose(enum.IntEnum):
    """Draws that share noise bias the output, while acceptance still looks normal."""

    DRAFT = 0
    ACCEPT = 1
    RESIDUAL = 2


def request_seed(seed: int | Array | None) -> UInt32[np.ndarray, " 2"]:
    """Return a request's key data, from a 64-bit integer, a JAX key, or fresh entropy."""
    if isinstance(seed, Array):
        return np.asarray(jax.random.bits(seed, (2,), "uint32"))
    number = secrets.randbits(64) if seed is None else seed % 2**64
    return np.array(divmod(number, 2**32), np.uint32)


def derive(
    seeds: UInt32[Array, "B 2"], length: Int[Array, " B"], purpose: Purpose, slot: int = 0
) -> Array:
    """Return `[B]` keys for the round that starts at `length`. No later round starts there."""

    def one(seed: Array, start: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl=GENERATOR), start)
        return jax.random.fold_in(key, slot * len(Purpose) + purpose.value)

    return jax.vmap(one)(seeds, length)

"""Big per-row buffers that take small writes inside a compiled loop."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Int, Shaped


def to_bits(values: Array) -> Array:
    """View bfloat16 as uint16, and leave other types alone.

    XLA on CPU converts a whole bfloat16 buffer to float32 to read or write any part of it.
    """
    return lax.bitcast_convert_type(values, jnp.uint16) if values.dtype == jnp.bfloat16 else values


def from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.bfloat16) if bits.dtype == jnp.uint16 else bits


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return zeros as `to_bits` stores them."""
    return jnp.zeros(shape, jnp.uint16 if dtype == jnp.bfloat16 else dtype)


def size_in_bytes(tree: object) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def span(start: Int[Array, " B"], count: int) -> Int[Array, "B T"]:
    """Return `count` consecutive indices from each row's `start`."""
    return start[:, None] + jnp.arange(count, dtype=start.dtype)


def read(buffer: Shaped[Array, "B S ..."], indices: Int[Array, "B T"]) -> Shaped[Array, "B T ..."]:
    """Return `indices` of the first rows. Those past the end read the last entry."""
    return buffer.at[jnp.arange(len(indices))[:, None], indices].get(mode="clip")


def write(
    buffer: Shaped[Array, "B S ..."], indices: Int[Array, "B T"], values: Shaped[Array, "B T ..."]
) -> Shaped[Array, "B S ..."]:
    """Set `indices` of the first rows. Those past the end are dropped, not moved onto live ones."""
    rows = jnp.arange(len(indices))[:, None]
    return buffer.at[rows, indices].set(to_bits(values), mode="drop", unique_indices=True)

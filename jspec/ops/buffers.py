"""Big per-row buffers that take small writes inside a compiled loop."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Int, Shaped

from jspec.ops import kernels

Value = TypeVar("Value")


def stored_type(dtype: DTypeLike) -> jnp.dtype:
    """On a CPU, a large bfloat16 buffer holds the bits of its values as uint16.

    XLA there converts a whole bfloat16 buffer to float32 to read or write any part of it.
    """
    as_bits = dtype == jnp.bfloat16 and kernels.current().platform == "cpu"
    return jnp.dtype(jnp.uint16 if as_bits else dtype)


def size_in_bytes(tree: object) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def span(start: Int[Array, " B"], count: int) -> Int[Array, "B T"]:
    """Return `count` consecutive indices from each row's `start`."""
    return start[:, None] + jnp.arange(count, dtype=start.dtype)


def read(buffer: Shaped[Array, "B S ..."], indices: Int[Array, "B T"]) -> Shaped[Array, "B T ..."]:
    """Return `indices` of each row. Those past the end read the last entry."""
    return buffer.at[jnp.arange(len(indices))[:, None], indices].get(mode="clip")


def write(
    buffer: Shaped[Array, "B S ..."], indices: Int[Array, "B T"], values: Shaped[Array, "B T ..."]
) -> Shaped[Array, "B S ..."]:
    """Set `indices` of each row. Those past the end are dropped, not moved onto live ones."""
    rows = jnp.arange(len(indices))[:, None]
    return buffer.at[rows, indices].set(values, mode="drop", unique_indices=True)


def when(needed: Bool[Array, ""], step: Callable[[Value], Value], value: Value) -> Value:
    """Apply `step` only if it is needed. `lax.cond` would copy the caches; a loop does not."""
    return lax.while_loop(
        lambda loop: loop[0], lambda loop: (jnp.array(False), step(loop[1])), (needed, value)
    )[1]

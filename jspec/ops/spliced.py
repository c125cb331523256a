"""A matrix in which a caller's arrays take the place of some rows, and get their gradients."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jspec.ops.float16 import learning_type
from jspec.ops.matrices import STATIC, Dense, Weight
from jspec.ops.packed import Packed
from jspec.ops.products import project


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Part:
    """New rows of a vector, of a matrix, or of each matrix in a stack."""

    values: Any  # an array, or a `Weight`
    given: Bool[Array, " E"] | None  # the experts that they are for, unless they are for all
    first: int = field(metadata=STATIC)


def pieces(old: Array, parts: Sequence[Part]) -> list[Array]:
    """Cut `old` into runs of rows, with the parts in their places, which must be in order."""
    axis = _row_axis(old)
    found = []
    end = 0
    for part in parts:
        found.append(lax.slice_in_dim(old, end, part.first, axis=axis))
        new = part.values.astype(old.dtype)
        end = part.first + new.shape[axis]
        if part.given is not None:
            kept = lax.slice_in_dim(old, part.first, end, axis=axis)
            new = jnp.where(part.given[:, None, None], new, kept)
        found.append(new)
    found.append(lax.slice_in_dim(old, end, None, axis=axis))
    return [x for x in found if x.size]


def spliced(old: Array, parts: Sequence[Part]) -> Array:
    return jnp.concatenate(pieces(old, parts), _row_axis(old))


def _row_axis(array: Array) -> int:
    return max(array.ndim - 2, 0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Spliced:
    """The other rows are expanded only where they are used, so they stay quantized in memory."""

    frozen: Weight | Packed
    parts: tuple[Part, ...]

    @property
    def dtype(self) -> jnp.dtype:
        return learning_type(self.frozen.dtype)

    @property
    def outputs(self) -> int:
        return self.frozen.outputs

    def project(self, x: Float[Array, "*batch I"]) -> Float[Array, "*batch O"]:
        return jnp.concatenate([project(x, rows) for rows in pieces(self._old, self.parts)], -1)

    def rows(self, ids: Int[Array, "*batch"]) -> Float[Array, "*batch I"]:
        if not self.parts:
            return self.frozen.rows(ids)
        (table,) = self.parts
        return Dense(table.values).rows(ids).astype(self.dtype).astype(jnp.float32)

    def whole(self) -> Dense:
        return Dense(spliced(self._old, self.parts))

    def for_a_loop(self) -> "Spliced":
        """Expand the rest once, and have the gradients of the loop's steps summed in float32."""
        parts = (replace(x, values=x.values.astype(jnp.float32)) for x in self.parts)
        return Spliced(Dense(self._old), tuple(parts))

    @property
    def _old(self) -> Float[Array, "*E O I"]:
        return self.frozen.expanded().astype(self.dtype)


def is_spliced(node: object) -> bool:
    return isinstance(node, Spliced)

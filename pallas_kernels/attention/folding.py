"""Heads in the shapes that JAX's TPU kernel takes: 128 channels or a multiple, and whole tiles.

Narrow heads share a register side by side, so that the cache does not grow. A query is zero in the
channels of the other heads there, and their part of its output is dropped.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.drawing import round_up

LANES = 128
SUBLANES = 8


class Folding(NamedTuple):
    heads: int  # N, the model's key heads
    dim: int  # D
    together: int  # heads in each stored one
    stored_heads: int
    stored_dim: int

    @classmethod
    def of(cls, heads: int, dim: int, dtype: DTypeLike) -> "Folding":
        together = min(max(LANES // dim, 1), heads)
        each = jnp.dtype(dtype).itemsize // 2  # sublanes for the key and the value of a head
        needed = each * -(-heads // together)
        sublanes = min(1 << (needed - 1).bit_length(), round_up(needed, SUBLANES))
        return cls(heads, dim, together, sublanes // each, round_up(dim, LANES))

    def entries(self, x: Array) -> Array:
        """Fold keys or values `[B, N, T, D]`."""
        return self._side_by_side(self._grouped(x).swapaxes(2, 3))

    def queries(self, q: Array) -> Array:
        """Fold `[B, N, G, T, D]`. Each stored head has `together * G` query heads."""
        diagonal = jnp.eye(self.together, dtype=bool)[:, None, None, :, None]
        wide = self._side_by_side(jnp.where(diagonal, self._grouped(q)[..., None, :], 0))
        return wide.reshape(len(q), self.stored_heads, -1, q.shape[3], self.stored_dim)

    def sinks(self, sinks: Array) -> Array:
        """Fold `[N * G]` as the queries are."""
        return self._grouped(sinks.reshape(1, self.heads, -1)).reshape(self.stored_heads, -1)

    def outputs(self, folded: Array) -> Array:
        """Undo `queries`."""
        rows, _, _, count, _ = folded.shape
        parts = jnp.split(folded, self.together, axis=2)
        kept = [x[..., i * self.dim : (i + 1) * self.dim] for i, x in enumerate(parts)]
        shape = (rows, self.stored_heads * self.together, -1, count, self.dim)
        return jnp.stack(kept, axis=2).reshape(shape)[:, : self.heads]

    def _grouped(self, x: Array) -> Array:
        """Turn `[B, N, ...]` into `[B, stored_heads, together, ...]`."""
        padded = _padded(x, 1, self.stored_heads * self.together)
        return padded.reshape(len(x), self.stored_heads, self.together, *x.shape[2:])

    def _side_by_side(self, x: Array) -> Array:
        """Turn `[..., together, D]` into `[..., stored_dim]`."""
        return _padded(x.reshape(*x.shape[:-2], -1), -1, self.stored_dim)


def _padded(x: Array, axis: int, size: int) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, size - x.shape[axis])
    return jnp.pad(x, widths)

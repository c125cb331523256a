"""Grouped-query attention with rotary positions."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jaxtyping import Float, Int

from jspec.models.config import DecoderConfig, HeadShape
from jspec.models.layers import Linear, RMSNorm
from jspec.models.parallel import summed

Positions = Int[Array, "B T *axes"]  # in an image: time, row and column
Memory = TypeVar("Memory")


class Rotary(NamedTuple):
    cos: Float[Array, "B 1 T R"]
    sin: Float[Array, "B 1 T R"]

    @classmethod
    def at(cls, positions: Positions, config: DecoderConfig) -> "Rotary":
        if positions.ndim == 2:
            positions = positions[..., None]
        else:  # M-RoPE: each run of frequencies follows one axis.
            axes = np.arange(len(config.rope_sections)) % 3
            positions = positions[..., np.repeat(axes, config.rope_sections)]
        angles = positions[:, None] * jnp.array(config.rope_frequencies, jnp.float32)
        # Without the barrier, XLA recomputes cos and sin for every head of every layer.
        waves = (jnp.cos(angles) * config.rope_scale, jnp.sin(angles) * config.rope_scale)
        return cls(*map(jax.lax.optimization_barrier, waves))

    def apply(self, x: Float[Array, "B N T D"]) -> Float[Array, "B N T D"]:
        """Apply RoPE. With partial RoPE, channels past the rotary dimension are unchanged."""
        pairs = self.cos.shape[-1]
        a, b, rest = jnp.split(x, [pairs, 2 * pairs], axis=-1)
        turned = [a * self.cos - b * self.sin, b * self.cos + a * self.sin]
        return jnp.concatenate([*turned, rest], axis=-1)


class Heads(NamedTuple):
    """A block's queries, keys and values, before RoPE."""

    qkv: Float[Array, "B T X"]  # the query heads, the N key heads and the N value heads
    rotary: Rotary
    shape: HeadShape

    def split(self) -> list[Float[Array, "B heads T D"]]:
        (queries, keys, dim), (rows, count, _) = self.shape, self.qkv.shape
        heads = self.qkv.reshape(rows, count, -1, dim).swapaxes(1, 2)
        return jnp.split(heads, [queries, queries + keys], axis=1)

    def attended(
        self, attend: Callable[[Array, Array, Array], tuple[Array, Memory]]
    ) -> tuple[Float[Array, "B T Q"], Memory]:
        """Call `attend` on scaled queries `[B, N, G, T, D]`, and keys and values `[B, N, T, D]`.

        G counts the query heads of each KV head. It returns outputs in the shape of the queries.
        """
        q, k, v = self.split()
        rows, kv_heads, count, dim = k.shape
        q = (self.rotary.apply(q) * dim**-0.5).reshape(rows, kv_heads, -1, count, dim)
        mixed, memory = attend(q, self.rotary.apply(k), v)
        return _side_by_side(lax.collapse(mixed, 1, 3)), memory


def _side_by_side(heads: Float[Array, "B N T D"]) -> Float[Array, "B T N*D"]:
    return lax.collapse(heads.swapaxes(1, 2), 2)


# It returns the heads' outputs `[B, T, Q]`, and the updated KV store.
Attend = Callable[[Heads], tuple[Array, Memory]]


class HeadNorms(nnx.Module):
    """An RMS norm on each query head, and on each key head."""

    def __init__(self, q: RMSNorm, k: RMSNorm):
        self.q = q
        self.k = k

    def __call__(self, q: Float[Array, "B N T D"], k: Float[Array, "B M T D"]) -> list[Array]:
        return [self.q(q), self.k(k)]


class WholeNorms(nnx.Module):
    """An RMS norm over all the query heads together, and one over all the key heads."""

    def __init__(self, scales: Sequence[Array], counts: tuple[int, ...], eps: float, sharded: bool):
        """`counts` has the query and key channels over all shards, counting replicated heads."""
        self.scales = nnx.data(tuple(scales))
        self.counts = counts
        self.eps = eps
        self.sharded = sharded

    def __call__(self, q: Float[Array, "B N T D"], k: Float[Array, "B M T D"]) -> list[Array]:
        squares = jnp.stack([(x * x).sum((1, 3), keepdims=True) for x in (q, k)])
        parts = zip((q, k), summed(squares, self.sharded), self.counts, self.scales, strict=True)
        return [
            x * jax.lax.rsqrt(total / count + self.eps) * scale.reshape(-1, 1, x.shape[-1])
            for x, total, count, scale in parts
        ]


class Attention(nnx.Module):
    def __init__(
        self, config: DecoderConfig, qkv: Linear, out: Linear, norms: HeadNorms | WholeNorms | None
    ):
        self.config = config
        self.qkv = qkv
        self.out = out
        self.norms = norms

    def __call__(
        self,
        x: Float[Array, "B T I"],
        rotary: Rotary,
        attend: Attend[Memory],
        residual: Float[Array, "B T H"],
        norm: RMSNorm | None = None,
    ) -> tuple[Float[Array, "B T H"], Memory]:
        qkv, gate = self._split_gate(self.qkv(x, norm=norm))
        mixed, memory = attend(self._normed(qkv, rotary))
        mixed = mixed if gate is None else mixed * jax.nn.sigmoid(gate)
        return self.out(mixed, residual=residual), memory

    def heads(self, x: Float[Array, "B T I"], rotary: Rotary) -> Heads:
        return self._normed(self._split_gate(self.qkv(x))[0], rotary)

    def _split_gate(self, qkv: Float[Array, "B T X"]) -> tuple[Array, Float[Array, "B T Q"] | None]:
        if not self.config.gated_attention:
            return qkv, None
        queries, _, dim = self.config.heads
        pairs, kv = jnp.split(qkv, [2 * queries * dim], axis=-1)
        pairs = pairs.reshape(*qkv.shape[:2], queries, 2, dim)
        q, gate = (lax.collapse(pairs[..., i, :], 2) for i in (0, 1))
        return jnp.concatenate([q, kv], axis=-1), gate

    def _normed(self, qkv: Float[Array, "B T X"], rotary: Rotary) -> Heads:
        heads = Heads(qkv, rotary, self.config.heads)
        if self.norms is None and not self.config.rope_interleaved:
            return heads
        q, k, v = heads.split()
        turned = [q, k] if self.norms is None else self.norms(q, k)
        if self.config.rope_interleaved:
            turned = [_pairs_as_halves(x, len(self.config.rope_frequencies)) for x in turned]
        return heads._replace(qkv=_side_by_side(jnp.concatenate([*turned, v], 1)))


def _pairs_as_halves(x: Float[Array, "B N T D"], pairs: int) -> Float[Array, "B N T D"]:
    """Reorder channels for `Rotary`. Scores stay the same if queries and keys both are."""
    end = 2 * pairs
    return jnp.concatenate([x[..., 0:end:2], x[..., 1:end:2], x[..., end:]], axis=-1)

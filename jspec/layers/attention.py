"""Grouped-query attention with rotary positions."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Float, Int

from jspec.layers.config import AttentionConfig
from jspec.layers.linear import Linear, RMSNorm
from jspec.ops.attention import Heads, Memory, Rotary, join_heads
from jspec.ops.parallel import summed
from jspec.stores.base import Placement
from jspec.stores.pages import KVCache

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
        self,
        config: AttentionConfig,
        qkv: Linear,
        out: Linear,
        norms: HeadNorms | WholeNorms | None,
        sinks: Float[Array, " queries"] | None = None,
    ):
        """`config` has the heads of one shard."""
        self.config = config
        self.qkv = qkv
        self.out = out
        self.norms = norms
        self.sinks = nnx.data(sinks)

    def __call__(
        self,
        x: Float[Array, "B T I"],
        rotary: Rotary,
        attend: Attend[Memory],
        residual: Float[Array, "B T H"],
        norm: RMSNorm | None = None,
    ) -> tuple[Float[Array, "B T H"], Memory]:
        qkv, gate = self._split_gate(self.qkv(x, norm=norm))
        mixed, memory = attend(self.normed(qkv, rotary))
        mixed = mixed if gate is None else mixed * jax.nn.sigmoid(gate)
        return self.out(mixed, residual=residual), memory

    def cached(
        self,
        x: Float[Array, "B T H"],
        norm: RMSNorm,
        rotary: Rotary,
        at: Placement,
        store: KVCache,
        index: Int[Array, ""],
    ) -> tuple[Float[Array, "B T H"], KVCache, None]:
        attend = partial(store.attend_heads, index, at, self.config.window)
        return *self(x, rotary, attend, residual=x, norm=norm), None

    def heads(self, x: Float[Array, "B T I"], rotary: Rotary) -> Heads:
        return self.normed(self._split_gate(self.qkv(x))[0], rotary)

    def _split_gate(self, qkv: Float[Array, "B T X"]) -> tuple[Array, Float[Array, "B T Q"] | None]:
        if not self.config.gated:
            return qkv, None
        queries, _, dim = self.config.heads
        pairs, kv = jnp.split(qkv, [2 * queries * dim], axis=-1)
        pairs = pairs.reshape(*qkv.shape[:2], queries, 2, dim)
        q, gate = (lax.collapse(pairs[..., i, :], 2) for i in (0, 1))
        return jnp.concatenate([q, kv], axis=-1), gate

    def normed(self, qkv: Float[Array, "B T X"], rotary: Rotary) -> Heads:
        heads = Heads(qkv, rotary, self.config.heads, self.sinks)
        if self.norms is None and not self.config.rope_interleaved:
            return heads
        q, k, v = heads.split()
        turned = [q, k] if self.norms is None else self.norms(q, k)
        if self.config.rope_interleaved:
            turned = [_pairs_as_halves(x, len(self.config.rope.frequencies)) for x in turned]
        return heads._replace(qkv=join_heads(jnp.concatenate([*turned, v], 1)))


def _pairs_as_halves(x: Float[Array, "B N T D"], pairs: int) -> Float[Array, "B N T D"]:
    """Reorder channels for `Rotary`. Scores stay the same if queries and keys both are."""
    end = 2 * pairs
    return jnp.concatenate([x[..., 0:end:2], x[..., 1:end:2], x[..., end:]], axis=-1)

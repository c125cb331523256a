"""Gated DeltaNet (Yang et al. 2024, arXiv 2412.06464), a linear attention.

For each token, a head's matrix S decays by `exp(g)` and gains `k u^T`, where
`u = beta * (v - S^T k)`. The output is `S^T q`. A block's `u` come from one triangular system.
"""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Float, Int

from jspec.layers.linear import Linear, RMSNorm
from jspec.ops.attention import Rope, Rotary
from jspec.stores.base import Placement
from jspec.stores.states import LayerState, StateLayout, StatePool, Update

L2_EPS = 1e-6
_matmul = partial(jnp.matmul, precision="highest")  # An error in the state never leaves it.


@dataclass(frozen=True)
class DeltaNetConfig:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel_size: int
    interleaved: bool  # whether the projections' rows are grouped by key head
    rope: Rope = Rope()
    borrows: ClassVar[bool] = False

    @property
    def channels(self) -> int:
        """Of the convolution, which covers q, k and v."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def layout(self) -> StateLayout:
        matrix = (self.value_heads, self.key_dim, self.value_dim)
        return StateLayout(matrix, (self.kernel_size - 1, self.channels))


class _Inputs(NamedTuple):
    qkv: Float[Array, "B T C"]  # before the convolution
    beta: Float[Array, "B T N"]
    g: Float[Array, "B T N"]


class DeltaNet(nnx.Module):
    def __init__(
        self,
        config: DeltaNetConfig,
        projection: Linear,
        convolution: Float[Array, "C W"],
        log_rates: Float[Array, " N"],
        step_bias: Float[Array, " N"],
        norm: RMSNorm,
        out: Linear,
    ):
        self.config = config
        self.projection = projection
        self.convolution = nnx.Param(convolution)
        self.log_rates = nnx.Param(log_rates)
        self.step_bias = nnx.Param(step_bias)
        self.norm = norm
        self.out = out

    def cached(
        self,
        x: Float[Array, "B T H"],
        norm: RMSNorm,
        rotary: Rotary,
        at: Placement,
        store: StatePool,
        index: Int[Array, ""],
    ) -> tuple[Float[Array, "B T H"], StatePool, Update | None]:
        qkv, z, b, a = self._split(self.projection(x, norm=norm))
        g = -jnp.exp(self.log_rates[...]) * jax.nn.softplus(a + self.step_bias[...])
        inputs = _Inputs(qkv, jax.nn.sigmoid(b), g)
        outputs, pool, update = store.run(at, index, self._recur, inputs)
        gated = lax.collapse(self.norm(outputs), 2) * jax.nn.silu(z)
        return self.out(gated, residual=x), pool, update

    def _split(self, x: Float[Array, "B T X"]) -> list[Array]:
        """Return q, k and v side by side, the output's gate z, and b and a."""
        config = self.config
        gate = config.value_heads * config.value_dim
        heads = config.value_heads
        if not config.interleaved:
            return _cut(x, config.channels, gate, heads)
        by_head = (*x.shape[:2], config.key_heads, -1)
        qkvz, ba = (part.reshape(by_head) for part in _cut(x, config.channels + gate))
        parts = _cut(qkvz, config.key_dim, config.key_dim, gate // config.key_heads)
        q, k, v, z, b, a = (lax.collapse(part, 2) for part in (*parts, *jnp.split(ba, 2, -1)))
        return [jnp.concatenate([q, k, v], axis=-1), z, b, a]

    def _recur(self, state: LayerState, inputs: _Inputs) -> tuple[Float[Array, "B T N V"], Update]:
        q, k, v = self._convolved(state.inputs, inputs.qkv)
        beta, g = (x.swapaxes(1, 2)[..., None] for x in (inputs.beta, inputs.g))
        # A mask multiplies by 0, which would carry a later token's NaN to the earlier ones.
        sound = jnp.isfinite(sum(x.sum(-1, keepdims=True) for x in (q, k, v, beta, g)))
        q, k, v, beta, g = (jnp.where(sound, x, 0) for x in (q, k, v, beta, g))
        broken = jnp.cumsum(~sound, axis=2) > 0
        total = jnp.cumsum(g, axis=2)

        between = jnp.exp(jnp.where(jnp.tri(q.shape[2], dtype=bool), total - total.mT, -jnp.inf))
        both = _matmul(jnp.concatenate([q, k], axis=2), state.matrix)  # one read of the state
        from_q, from_k = (jnp.exp(total) * x for x in jnp.split(both, 2, axis=2))
        u = beta * (v - from_k)
        if q.shape[2] > 1:
            system = beta * between * _matmul(k, k.mT)
            u = lax.linalg.triangular_solve(
                system, u, left_side=True, lower=True, unit_diagonal=True
            )
        outputs = jnp.where(broken, jnp.nan, from_q + _matmul(between * _matmul(q, k.mT), u))
        decays = jnp.where(broken, jnp.nan, total)[..., 0]
        return outputs.swapaxes(1, 2), Update(k, u, decays, inputs.qkv)

    def _convolved(
        self, earlier: Float[Array, "B W C"], qkv: Float[Array, "B T C"]
    ) -> list[Float[Array, "B N T D"]]:
        """Return q, k and v for each value head. Neighbouring ones share their q and k."""
        config = self.config
        rows, count, _ = qkv.shape
        joined = jnp.concatenate([earlier, qkv], axis=1)
        taps = self.convolution[...]
        mixed = sum(joined[:, i : i + count] * taps[:, i] for i in range(config.kernel_size))
        q, k, v = _cut(jax.nn.silu(mixed), *[config.key_heads * config.key_dim] * 2)

        def unit(x: Array) -> Array:
            x = x.reshape(rows, count, config.key_heads, -1)
            x *= lax.rsqrt((x * x).sum(-1, keepdims=True) + L2_EPS)
            return jnp.repeat(x, config.value_heads // config.key_heads, axis=2)

        v = v.reshape(rows, count, config.value_heads, -1)
        return [x.swapaxes(1, 2) for x in (unit(q) * config.key_dim**-0.5, unit(k), v)]


def _cut(x: Array, *sizes: int) -> list[Array]:
    """Split the last axis into parts of these sizes, and the rest."""
    return list(lax.split(x, [*sizes, x.shape[-1] - sum(sizes)], axis=x.ndim - 1))

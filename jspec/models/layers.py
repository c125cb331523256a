"""Projections, norms and the MLP."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Float

from jspec.models.matrices import Matrix
from jspec.models.parallel import summed


class Linear(nnx.Module):
    """Fused projections of one input. Those stored in the same format share one matrix."""

    def __init__(
        self,
        matrices: Sequence[Matrix],
        bias: Float[Array, " O"] | None = None,
        summed: bool = False,
    ):
        self.summed = summed  # row-parallel: all-reduce the output over the shards
        self.matrices = nnx.data(tuple(matrices))
        self.bias = None if bias is None else nnx.Param(bias)

    def __call__(self, x: Float[Array, "*batch I"]) -> Float[Array, "*batch O"]:
        y = jnp.concatenate([matrix.project(x) for matrix in self.matrices], axis=-1)
        y = summed(y, self.summed)
        return y if self.bias is None else y + self.bias[...]


class RMSNorm(nnx.Module):
    def __init__(self, scale: Float[Array, " H"], eps: float):
        self.scale = nnx.Param(scale)
        self.eps = eps

    def __call__(self, x: Float[Array, "*batch H"]) -> Float[Array, "*batch H"]:
        x = x.astype(jnp.float32)
        return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.eps) * self.scale[...]


class Mlp(nnx.Module):
    def __init__(self, gate_up: Linear, down: Linear):
        self.gate_up = gate_up
        self.down = down

    def __call__(self, x: Float[Array, "*batch H"]) -> Float[Array, "*batch H"]:
        gate, up = jnp.split(self.gate_up(x), 2, axis=-1)
        return self.down(jax.nn.silu(gate) * up)


class FeedForward(nnx.Module):
    """A norm and an MLP, with the residual connection around them."""

    def __init__(self, norm: RMSNorm, mlp: Mlp):
        self.norm = norm
        self.mlp = mlp

    def __call__(self, x: Float[Array, "*batch H"]) -> Float[Array, "*batch H"]:
        return x + self.mlp(self.norm(x))

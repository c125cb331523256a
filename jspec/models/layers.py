"""Projections, norms and the MLP."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Float

from jspec.cpu.ops import Transform, transform
from jspec.models import kernels
from jspec.models.float16 import in_range
from jspec.models.matrices import Matrix
from jspec.models.packed import Packed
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

    def __call__(
        self,
        x: Float[Array, "*batch X"],
        *,
        norm: "RMSNorm | None" = None,
        gated: bool = False,
        residual: Float[Array, "*batch O"] | None = None,
    ) -> Float[Array, "*batch O"]:
        """Apply SwiGLU or a norm, project, and add the residual. A packed matrix does all three."""
        first = self.matrices[0]
        if len(self.matrices) == 1 and isinstance(first, Packed):
            how = Transform(gated) if norm is None else norm.transform._replace(gated=gated)
            if self.bias is None and not self.summed:
                return first.project(x, how, residual)
            y = first.project(x, how)
        else:
            x = swiglu(x) if gated else x
            y = in_range(self._project, x, first.dtype) if norm is None else self._project(norm(x))
        y = summed(y, self.summed)
        y = y if self.bias is None else y + self.bias[...]
        return y if residual is None else residual + y

    def _project(self, x: Float[Array, "*batch I"]) -> Float[Array, "*batch O"]:
        return jnp.concatenate([matrix.project(x) for matrix in self.matrices], axis=-1)


def swiglu(x: Float[Array, "*batch 2*I"]) -> Float[Array, "*batch I"]:
    if kernels.current().native:
        return transform(x, Transform(gated=True))
    gate, up = jnp.split(x, 2, axis=-1)
    return jax.nn.silu(gate) * up


class RMSNorm(nnx.Module):
    def __init__(self, scale: Float[Array, " H"], eps: float):
        self.scale = nnx.Param(scale)
        self.eps = eps

    @property
    def transform(self) -> Transform:
        return Transform(norm=self.scale[...], eps=self.eps)

    def __call__(self, x: Float[Array, "*batch H"]) -> Float[Array, "*batch H"]:
        if kernels.current().native:
            return transform(x, self.transform)
        x = x.astype(jnp.float32)
        if x.size == x.shape[-1] and kernels.current().platform == "gpu":
            # XLA takes two launches to norm one row, and one for two that it cannot tell are equal.
            return self(x.reshape(1, -1) * jnp.array([[1], [2]], x.dtype))[0].reshape(x.shape)
        return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.eps) * self.scale[...]


class Mlp(nnx.Module):
    def __init__(self, gate_up: Linear, down: Linear):
        self.gate_up = gate_up
        self.down = down

    def __call__(
        self,
        x: Float[Array, "*batch H"],
        norm: RMSNorm | None = None,
        residual: Float[Array, "*batch H"] | None = None,
    ) -> Float[Array, "*batch H"]:
        return self.down(self.gate_up(x, norm=norm), gated=True, residual=residual)


class FeedForward(nnx.Module):
    """A norm and an MLP, with the residual connection around them."""

    def __init__(self, norm: RMSNorm, mlp: Mlp):
        self.norm = norm
        self.mlp = mlp

    def __call__(self, x: Float[Array, "*batch H"]) -> Float[Array, "*batch H"]:
        return self.mlp(x, self.norm, residual=x)

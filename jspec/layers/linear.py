"""Projections, norms and the MLP."""

from collections.abc import Sequence

from flax import nnx
from jax import Array
from jaxtyping import Float

from jspec.cpu.calls import Transform
from jspec.ops.matrices import Matrix
from jspec.ops.parallel import summed
from jspec.ops.rows import linear, rms_norm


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
        """Apply SwiGLU or a norm, project, and add the residual."""
        how = Transform(gated) if norm is None else Transform(gated, norm.scale[...], norm.eps)
        if self.bias is None and not self.summed:
            return linear(self.matrices, x, how, residual)
        y = summed(linear(self.matrices, x, how, None), self.summed)
        y = y if self.bias is None else y + self.bias[...]
        return y if residual is None else residual + y


class RMSNorm(nnx.Module):
    def __init__(self, scale: Float[Array, " H"], eps: float):
        self.scale = nnx.Param(scale)
        self.eps = eps

    def __call__(self, x: Float[Array, "*batch H"]) -> Float[Array, "*batch H"]:
        return rms_norm(x, self.scale[...], self.eps)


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

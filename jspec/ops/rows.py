"""The ops on rows of activations: a norm, SwiGLU, and a projection that is fused with them."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jspec.cpu import calls
from jspec.cpu.calls import Transform
from jspec.ops.float16 import in_range
from jspec.ops.kernels import Op
from jspec.ops.matrices import Matrix
from jspec.ops.packed import Packed

Rows = Float[Array, "*batch H"]


@Op
def rms_norm(x: Rows, scale: Float[Array, " H"], eps: float) -> Rows:
    x = x.astype(jnp.float32)
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps) * scale


@rms_norm.on("cpp")
def _(x: Rows, scale: Float[Array, " H"], eps: float) -> Rows:
    return calls.transform(x, Transform(norm=scale, eps=eps))


@rms_norm.on("gpu")
def _(x: Rows, scale: Float[Array, " H"], eps: float) -> Rows:
    """XLA takes two launches to norm one row, and one for two that it cannot tell are equal."""
    if x.size > x.shape[-1]:
        return NotImplemented
    rows = x.astype(jnp.float32).reshape(1, -1) * jnp.array([[1], [2]], jnp.float32)
    return rms_norm.xla(rows, scale, eps)[0].reshape(x.shape)


@Op
def swiglu(x: Float[Array, "*batch 2*I"]) -> Float[Array, "*batch I"]:
    gate, up = jnp.split(x, 2, axis=-1)
    return jax.nn.silu(gate) * up


swiglu.on("cpp")(lambda x: calls.transform(x, Transform(gated=True)))


def softcapped(logits: Float[Array, "*batch V"], cap: float | None) -> Float[Array, "*batch V"]:
    """`cap` may be traced."""
    return logits if cap is None else cap * jnp.tanh(logits / cap)


@Op
def linear(matrices: Sequence[Matrix], x: Array, how: Transform, residual: Rows | None) -> Rows:
    """Apply SwiGLU and a norm as `how` says, project by each matrix, and add the residual."""

    def project(x: Array) -> Rows:
        return jnp.concatenate([matrix.project(x) for matrix in matrices], axis=-1)

    x = swiglu(x) if how.gated else x
    if how.norm is None:
        y = in_range(project, x, matrices[0].dtype)
    else:
        y = project(rms_norm(x, how.norm, how.eps))
    return y if residual is None else residual + y


@linear.on("cpp")
def _(matrices: Sequence[Matrix], x: Array, how: Transform, residual: Rows | None) -> Rows:
    first, *others = matrices
    if others or not isinstance(first, Packed):
        return NotImplemented
    return first.project(x, how, residual)


@Op
def skip_padding(x: Float[Array, "B T H"], live: Bool[Array, "B T"]) -> Float[Array, "B T H"]:
    """Mark the rows that are not `live`, for a back end that can then save their time."""
    return x


# Zeros stay zeros from layer to layer, and the kernels skip them.
skip_padding.on("cpp")(lambda x, live: jnp.where(live[..., None], x, 0))

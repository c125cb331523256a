"""Dense layers and norms. Activations are float32; products take the weight's type as input."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Float, Int


def product(spec: str, left: Array, right: Array) -> Array:
    """An einsum in the type of `right`, summed in float32. Float32 is exact on TPU and GPU too."""
    precision = lax.Precision.HIGHEST if right.dtype == jnp.float32 else None
    left = left.astype(right.dtype)
    return jnp.einsum(spec, left, right, precision=precision, preferred_element_type=jnp.float32)


@jax.custom_vjp
def _matmul(rows: Float[Array, "M I"], weight: Float[Array, "O I"]) -> Float[Array, "M O"]:
    if len(rows) == 1:
        # On CPU one bfloat16 row takes a path over ten times slower than two rows do.
        return product("mi,oi->mo", jnp.pad(rows, ((0, 1), (0, 0))), weight)[:1]
    return product("mi,oi->mo", rows, weight)


def _matmul_backward(saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    # Autodiff would multiply float32 by bfloat16, which is several times slower on CPU. The
    # barrier keeps the transposes apart from the products, which jax 0.10 cannot run merged.
    rows, weight = saved
    transposed = (x.astype(weight.dtype).T for x in (weight, grad, rows))
    weight_t, grad_t, rows_t = map(lax.optimization_barrier, transposed)
    return _matmul(grad, weight_t), _matmul(grad_t, rows_t).astype(weight.dtype)


_matmul.defvjp(lambda rows, weight: (_matmul(rows, weight), (rows, weight)), _matmul_backward)


def project(x: Float[Array, "*batch I"], weight: Float[Array, "O I"]) -> Float[Array, "*batch O"]:
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    return _matmul(rows, weight).reshape(*x.shape[:-1], len(weight))


def embed(table: Float[Array, "V H"], ids: Int[Array, "*batch"]) -> Float[Array, "*batch H"]:
    """Look up `ids`. The padding id -1 reads row 0."""
    # Unless the table depends on the ids, XLA on CPU converts all of it ahead of the loop.
    table, ids = lax.optimization_barrier((table, ids))
    return jnp.take(table, ids, axis=0, mode="clip").astype(jnp.float32)


class Linear(nnx.Module):
    def __init__(self, weight: Float[Array, "O I"], bias: Float[Array, " O"] | None = None):
        self.weight = nnx.Param(weight)
        self.bias = None if bias is None else nnx.Param(bias)

    def __call__(self, x: Float[Array, "*batch I"]) -> Float[Array, "*batch O"]:
        y = project(x, self.weight[...])
        return y if self.bias is None else y + self.bias[...]


class RMSNorm(nnx.Module):
    def __init__(self, scale: Float[Array, " H"], eps: float):
        self.scale = nnx.Param(scale)
        self.eps = eps

    def __call__(self, x: Float[Array, "*batch H"]) -> Float[Array, "*batch H"]:
        x = x.astype(jnp.float32)
        return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.eps) * self.scale[...]


class FeedForward(nnx.Module):
    """A norm and a SiLU-gated MLP, with the residual connection around them."""

    def __init__(self, norm: RMSNorm, gate_up: Linear, down: Linear):
        self.norm = norm
        self.gate_up = gate_up
        self.down = down

    def __call__(self, x: Float[Array, "*batch H"]) -> Float[Array, "*batch H"]:
        gate, up = jnp.split(self.gate_up(self.norm(x)), 2, axis=-1)
        return x + self.down(jax.nn.silu(gate) * up)

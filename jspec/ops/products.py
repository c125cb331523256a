"""Products and lookups. Activations are float32; products take the weight's type as input."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, Shaped

from jspec.ops import kernels
from jspec.ops.float16 import cast_activation


def on_cpu() -> bool:
    """Whether the program that is being traced needs the workarounds for XLA on CPU."""
    return kernels.current().platform == "cpu"


def product(spec: str, left: Array, right: Array) -> Array:
    """An einsum in the type of `right`, summed in float32. Float32 is exact on TPU and GPU too."""
    precision = lax.Precision.HIGHEST if right.dtype == jnp.float32 else None
    left = cast_activation(left, right.dtype)
    return jnp.einsum(spec, left, right, precision=precision, preferred_element_type=jnp.float32)


def two_or_more(rows: Shaped[Array, "M I"], dtype: jnp.dtype | None = None) -> Shaped[Array, "N I"]:
    """On CPU one bfloat16 or int8 row takes a path over ten times slower than two rows do.

    On a T4, XLA converts a whole matrix of the `dtype` float16 to multiply one row by it.
    """
    slow = len(rows) == 1 and (on_cpu() or dtype == jnp.float16)
    return jnp.pad(rows, ((0, 1), (0, 0))) if slow else rows


def as_rows(x: Float[Array, "*batch I"], dtype: jnp.dtype) -> Float[Array, "N I"]:
    """Return the left operand of a product in `dtype`. It may end in a row of padding."""
    return cast_activation(two_or_more(x.reshape(-1, x.shape[-1]), dtype), dtype)


def as_batch(products: Float[Array, "N O"], x: Float[Array, "*batch I"]) -> Array:
    """Undo `as_rows` on the products of the rows of `x`."""
    return products[: math.prod(x.shape[:-1])].reshape(*x.shape[:-1], products.shape[1])


@jax.custom_vjp
def _matmul(rows: Float[Array, "M I"], weight: Float[Array, "O I"]) -> Float[Array, "M O"]:
    return product("mi,oi->mo", as_rows(rows, weight.dtype), weight)[: len(rows)]


def _matmul_backward(saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    # Autodiff would multiply float32 by bfloat16, which is slower than two bfloat16 operands.
    rows, weight = saved
    transposed = [x.astype(weight.dtype).T for x in (weight, grad, rows)]
    if on_cpu() and weight.dtype != jnp.float32:
        # jax 0.10 cannot run such a product there once a transpose is merged into it.
        transposed = [lax.optimization_barrier(x) for x in transposed]
    weight_t, grad_t, rows_t = transposed
    return _matmul(grad, weight_t), _matmul(grad_t, rows_t).astype(weight.dtype)


_matmul.defvjp(lambda rows, weight: (_matmul(rows, weight), (rows, weight)), _matmul_backward)


def project(x: Float[Array, "*batch I"], weight: Float[Array, "O I"]) -> Float[Array, "*batch O"]:
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    return as_batch(_matmul(rows, weight), x)


def lookup(table: Shaped[Array, "V H"], ids: Int[Array, "*batch"]) -> Shaped[Array, "*batch H"]:
    """Look up `ids`. The padding id -1 reads row 0."""
    if on_cpu():  # Unless the table depends on the ids, XLA converts all of it ahead of a loop.
        table, ids = lax.optimization_barrier((table, ids))
    return jnp.take(table, ids, axis=0, mode="clip")

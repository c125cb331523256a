"""Keeping numbers inside float16's range. Other types have float32's, and pass unchanged.

What cannot be kept inside must never pass for a number: a weight is refused, and an activation
becomes a NaN, which fails its request.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import DTypeLike
from jaxtyping import Float

from jspec.errors import JspecError

LARGEST = float(np.finfo(np.float16).max)
MAGNITUDE_BITS = 0x7FFF
INFINITY_BITS = 0x7C00
ROW_PEAK = 2.0**12  # A rotation of 64 channels can make it 8 times as large.
LEAST_SCALE = 1e-30  # for a row of zeros


def too_large(what: str) -> JspecError:
    return JspecError(
        f"{what} above {LARGEST:,.0f}, which is too large for float16; use "
        'dtype="bfloat16" or "float32".'
    )


def cast_weight(weight: Any, dtype: DTypeLike, name: str) -> Any:
    """Cast a NumPy or JAX array, or raise if that turns a number into an infinity."""
    if dtype != jnp.float16 or weight.dtype == dtype:
        return weight.astype(dtype, copy=False)
    if isinstance(weight, Tracer):  # Its values are not known, so it gets a NaN instead.
        return cast_activation(jnp.asarray(weight), dtype)
    with np.errstate(over="ignore"):
        cast = weight.astype(dtype)
    # NumPy is slow on float16 itself, so the bits are read first.
    suspect = (cast.view(np.uint16) & MAGNITUDE_BITS).max() >= INFINITY_BITS
    if suspect and ((abs(cast) == np.inf) & (abs(weight) < np.inf)).any():
        raise too_large(f"{name} holds a value")
    return cast


def learning_type(dtype: DTypeLike) -> jnp.dtype:
    """Most gradients are too small for float16."""
    return jnp.dtype(jnp.float32 if dtype == jnp.float16 else dtype)


def in_range(
    project: Callable[[Array], Array], x: Float[Array, "*batch I"], dtype: DTypeLike
) -> Float[Array, "*batch O"]:
    """Apply a product in `dtype` to rows of any size. Each is scaled to fit, and its result back.

    Some channels of a residual stream, and of an MLP's inner layer, reach tens of thousands.
    """
    if dtype != jnp.float16:
        return project(x)
    scales = jnp.maximum(jnp.abs(x).max(axis=-1, keepdims=True) / ROW_PEAK, LEAST_SCALE)
    return project(x / scales) * scales


def nan_if_too_large(x: Float[Array, "*shape"], dtype: DTypeLike) -> Float[Array, "*shape"]:
    """An infinity could pass for a masked score, or for a gate that is open or shut."""
    if dtype != jnp.float16 or x.dtype == dtype:
        return x
    return jnp.where(jnp.abs(x) <= LARGEST, x, jnp.nan)


def cast_activation(x: Float[Array, "*shape"], dtype: DTypeLike) -> Float[Array, "*shape"]:
    return nan_if_too_large(x, dtype).astype(dtype)

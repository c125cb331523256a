"""Checking the arguments of the ops. Each error names the argument."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels import backends, verdicts
from pallas_kernels.backends import Backend
from pallas_kernels.distribution import MAX_VOCAB

_RANGES = {"temperature": (0, np.inf), "top_k": (-1, np.inf), "top_p": (0, 1), "min_p": (0, 1)}
_OFF = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}


def choice(name: str, value: Any, choices: Sequence[Any]) -> Any:
    if not isinstance(value, type(choices[0])) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def _array(name: str, value: Any, kinds: Sequence[type], wanted: str) -> Any:
    """Leave JAX arrays alone, and make anything else a NumPy array."""
    try:
        array = value if isinstance(value, Array) else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array: {error}") from None
    if not any(jnp.issubdtype(array.dtype, kind) for kind in kinds):
        raise TypeError(f"{name} must hold {wanted}, not {array.dtype}")
    return array


def rows(name: str, value: Any, *axes: str) -> Array:
    """Return a float array with the given axes, the last of which is the vocabulary."""
    array = _array(name, value, [jnp.floating], "floats")
    if array.ndim != len(axes) or not 0 < array.shape[-1] <= MAX_VOCAB:
        raise ValueError(
            f"{name} must have shape [{', '.join(axes)}] with V from 1 to {MAX_VOCAB}, "
            f"not {array.shape}"
        )
    dtype = array.dtype if array.dtype in (jnp.bfloat16, jnp.float16) else jnp.float32
    return array if isinstance(array, Array) and array.dtype == dtype else jnp.asarray(array, dtype)


def one_or_more_rows(name: str, value: Any) -> tuple[Array, bool]:
    """Return `[B, V]` floats, and whether they were given as a single row."""
    array = _array(name, value, [jnp.floating], "floats")
    single = array.ndim == 1
    return rows(name, array[None] if single else array, "B", "V"), single


def ids(name: str, value: Any) -> Array:
    return jnp.asarray(_array(name, value, [jnp.integer], "integers"), jnp.int32)


def shaped(name: str, array: Array, shape: tuple[int, ...], source: str) -> Array:
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape} to match {source}, not {array.shape}")
    return array


def setting(name: str, value: Any, count: int) -> Any:
    """Return a scalar or one number for each row. Only values on the host can be range-checked."""
    low, high = _RANGES[name]
    value = _OFF.get(name) if value is None else value
    if type(value) in ((int,) if name == "top_k" else (int, float)) and low <= value <= high:
        return np.float32(value)  # Fast path: the checks below are slow.
    if name == "top_k":
        array = _array(name, value, [jnp.integer], "integers")
    else:
        array = _array(name, value, [jnp.integer, jnp.floating], "numbers")
    if array.shape not in ((), (count,)):
        raise ValueError(f"{name} must be a scalar or have shape ({count},), not {array.shape}")
    if isinstance(array, np.ndarray) and not np.all((low <= array) & (array <= high)):
        span = f"at least {low}" if high == np.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {span}, not {array}")
    return array.astype(np.float32)


def keys(key: Any, count: int) -> Array:
    """Return one typed key, or one for each row."""
    key = _array("key", key, [jax.dtypes.prng_key, jnp.uint32], "JAX keys")
    if key.dtype == jnp.uint32:  # from `jax.random.PRNGKey`
        try:
            key = jax.random.wrap_key_data(key)
        except TypeError:
            raise ValueError(f"key must hold JAX keys, not uint32 of shape {key.shape}") from None
    if key.shape not in ((), (count,)):
        raise ValueError(f"key must be one key or {count} keys, not shape {key.shape}")
    return key


def backend(implementation: Any, interpret: Any, values: Array) -> Backend:
    # The kernel checks pass a `Backend`, so that they can run a kernel that is faulty.
    if isinstance(implementation, Backend):
        return implementation
    name = choice("implementation", implementation, backends.IMPLEMENTATIONS)
    if not choice("interpret", interpret, (False, True)):
        name = verdicts.resolve(name)
    elif (name := backends.device_implementation() if name == "auto" else name) == "xla":
        raise ValueError('interpret=True needs implementation="gpu" or "tpu"')
    # A traced call may be compiled for a device that is not present, so it is not checked.
    runs_here = not interpret and not isinstance(values, jax.core.Tracer)
    if runs_here and name not in ("xla", backends.device_implementation()):
        raise ValueError(
            f"implementation={name!r} cannot run on {jax.devices()[0].device_kind}; use "
            '"auto", or pass interpret=True'
        )
    # A Pallas grid cannot be empty, so an empty batch uses XLA.
    return Backend(name, interpret) if len(values) else Backend("xla")

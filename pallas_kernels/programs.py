"""The compiled sampling ops, on a given back end and with arguments that have been checked."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels import rules
from pallas_kernels.backends import Backend
from pallas_kernels.distribution import Distribution
from pallas_kernels.drawing import make_noise
from pallas_kernels.filtering import MIN_TEMPERATURE, Form


def _row_keys(key: Array, rows: int) -> Array:
    return key if key.shape else jax.random.split(key, rows)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _written(backend: Backend, form: Form, values: Array, settings: dict[str, Array]) -> Array:
    return backend.write(backend.describe(values, form, **settings))


@_written.defjvp
def _written_jvp(backend: Backend, form: Form, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Return softmax's derivative over the tokens that the filters keep; 0 for a greedy row."""
    values, settings = primals
    of_values, of_settings = tangents
    result = _written(backend, form, values, settings)
    temperature, warming = (jnp.reshape(x["temperature"], (-1, 1)) for x in (settings, of_settings))
    sharpness = jnp.where(temperature > 0.0, 1.0 / jnp.maximum(temperature, MIN_TEMPERATURE), 0.0)
    # These are the logits over the temperature, less a constant.
    log_probs = jnp.log(jnp.where(result > 0.0, result, 1.0))
    change = result * (of_values.astype(jnp.float32) - log_probs * warming)
    return result, sharpness * (change - result * change.sum(axis=1, keepdims=True))


probs = jax.jit(_written, static_argnums=(0, 1))


@partial(jax.jit, static_argnums=(0, 1))
def sample(
    backend: Backend, form: Form, key: Array, values: Array, settings: dict[str, Array]
) -> Array:
    noise = make_noise(_row_keys(key, len(values)), values.shape[1])
    return backend.sample(values, form, noise, **settings)


@partial(jax.jit, static_argnums=(0, 1))
def verify(
    backend: Backend, rule: rules.Rule, key: Array, q: Array, ids: Array, p: Array
) -> tuple[Array, Array]:
    keys = jax.vmap(jax.random.split)(_row_keys(key, len(ids)))
    uniforms = jax.vmap(lambda key: jax.random.uniform(key, ids.shape[1:], jnp.float32))(keys[:, 0])
    noise = make_noise(keys[:, 1], p.shape[-1])
    return rules.verify_chain(backend, rule, uniforms, noise, q, ids, Distribution.given(p))

"""Random weights and caches, made on the device. Zeros would run faster than real numbers."""

import itertools
from dataclasses import replace
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from deployments import Deployment, build
from jax import Array

from jspec.decoding.keys import request_seed
from jspec.decoding.settings import Settings
from jspec.decoding.state import Models, State, empty_state
from jspec.drafters.formats.layouts import HeadLayout
from jspec.drafters.head import HeadDrafter
from jspec.layers.decoder import with_kernels
from jspec.layers.linear import RMSNorm
from jspec.ops.attention import consecutive_pages
from jspec.ops.kernels import Kernels
from jspec.ops.matrices import Dense, Quantized
from jspec.stores.base import is_store
from jspec.stores.pages import KVCache

HEADS = {"eagle3": HeadLayout.EAGLE3, "dspark": HeadLayout.DEEPSPEC, "mtp": HeadLayout.MTP}
_seeds = itertools.count()


@partial(jax.jit, static_argnames=("shape", "dtype", "scale"))
def _draw(seed: int, shape: tuple[int, ...], dtype: jnp.dtype, scale: float) -> Array:
    return (scale * jax.random.normal(jax.random.key(seed), shape)).astype(dtype)


def normal(shape: tuple[int, ...], dtype: jnp.dtype, scale: float = 1.0) -> Array:
    return _draw(next(_seeds), shape, dtype, scale)


@partial(jax.jit, static_argnames=("shape", "dtype", "stored"))
def _random_pages(shape: tuple[int, ...], dtype: jnp.dtype, stored: jnp.dtype) -> Array:
    """A few thousand pages repeat, since noise for all of them at once would not fit."""
    some = _draw(0, (min(shape[0], 4096), *shape[1:]), dtype, 1.0).view(stored)
    return some[jnp.arange(shape[0]) % len(some)]


def _randomised(module: Any) -> Any:
    def new(part: Any) -> Any:
        if isinstance(part, RMSNorm):
            return jax.tree.map(jnp.ones_like, part)
        if isinstance(part, Dense):
            shape = part.weight.shape
            return Dense(normal(shape, part.dtype, shape[-1] ** -0.5))
        if isinstance(part, Quantized):
            scales = jnp.full_like(part.scales, part.inputs**-0.5)
            return replace(part, codes=normal(part.codes.shape, part.codes.dtype), scales=scales)
        return part

    return jax.tree.map(new, module, is_leaf=lambda x: isinstance(x, RMSNorm | Dense | Quantized))


def random_models(
    config: dict[str, Any], fp8: bool, kernels: Kernels, head: str = "eagle3"
) -> Models:
    case = Deployment(config, jnp.float8_e4m3fn if fp8 else None, HEADS[head])
    models = build(case, kernels, fill=_randomised)
    verifier = models.verifier
    # As large as the layers' outputs, so that tokens differ, and spread over the experts.
    verifier.embedding = Dense(
        normal((config["vocab_size"], config["hidden_size"]), verifier.dtype)
    )
    cast(HeadDrafter, models.drafter).embedding = verifier.embedding
    return with_kernels(models, kernels)


def random_state(models: Models, rows: int, capacity: int, length: int) -> State:
    """Return greedy requests that hold `length` tokens, and have no end token."""
    vocab = models.verifier.config.vocab_size
    abstract = abstract_state(models, rows, capacity)

    def new(part: Any) -> Any:
        if not isinstance(part, KVCache):
            return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), part)
        return replace(
            part, pages=_random_pages(part.pages.shape, models.verifier.dtype, part.pages.dtype)
        )

    settings = Settings.of_row(vocab, seed=request_seed(0), limit=capacity, temperature=0.0)
    return jax.tree.map(new, abstract, is_leaf=is_store)._replace(
        settings=jax.tree.map(lambda x: jnp.repeat(x, rows, axis=0), settings),
        tokens=jax.random.randint(jax.random.key(0), (rows, capacity), 0, vocab),
        length=jnp.full(rows, length, jnp.int32),
        page_tables=consecutive_pages(rows, capacity)[0],
    )


def abstract_state(models: Models, rows: int, capacity: int) -> State:
    return jax.eval_shape(lambda: empty_state(models, rows, capacity))

"""Choosing JAX's fused attention, where it runs and agrees with our own."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np

from jspec.errors import first_line
from jspec.models import buffers
from jspec.models.cache import Fused, KVCache, Placement
from jspec.models.config import DecoderConfig
from jspec.models.pages import PAGE

TOLERANCE = 0.05  # for bfloat16's rounding, on values of about 1


def choose_fused(config: DecoderConfig, dtype: jnp.dtype) -> Fused:
    """cuDNN takes any mask, but only 16-bit floats. JAX has nothing for TPU that takes a tree's."""
    if jax.default_backend() != "gpu" or dtype != jnp.bfloat16:
        return None
    problem = check_fused("cudnn", config.num_heads // config.num_kv_heads, config.head_dim)
    if problem:
        warnings.warn(f"cuDNN's attention is not used ({problem}); using XLA's.", stacklevel=2)
    return None if problem else "cudnn"


@functools.cache
def check_fused(implementation: Fused, group: int, dim: int) -> str | None:
    """Try a step, a tree and a chunk, in a batch that is partly idle. Return what is wrong."""
    rng, start = np.random.default_rng(0), jnp.array([3, PAGE + 9])

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(rng.standard_normal(shape), jnp.float32)

    cache = KVCache(
        *(buffers.to_bits(normal(3, 2, 2 * PAGE, dim).astype("bfloat16")) for _ in "kv")
    )
    siblings = jnp.broadcast_to(jnp.eye(3, dtype=bool).at[:, 0].set(True), (2, 3, 3))
    attend = jax.jit(KVCache.attend, static_argnames="fused")
    for at in (
        Placement.chain(start, 1, cache.capacity),
        Placement.tree(start, siblings, cache.capacity),
        Placement.chain(start, 64, cache.capacity).within(5),
    ):
        count = at.mask.shape[1]
        q, k, v = normal(2, 2, group, count, dim) / dim**0.5, *normal(2, 2, 2, count, dim)
        try:
            ours, theirs = (attend(cache, at, q, k, v, fused=x)[0] for x in (None, implementation))
            if not (error := float(jnp.abs(ours - theirs).max())) < TOLERANCE:
                return f"it is off by {error:.2g}"
        except Exception as failure:  # Each library and card refuses in its own way.
            return first_line(failure)
    return None

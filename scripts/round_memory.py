"""What a compiled round may do with memory."""

from typing import Any

import jax
import numpy as np

from jspec.decoding.state import Plan, State


def size_of(tree: Any) -> int:
    """Return the bytes of abstract arrays on one device."""
    shapes = ((x.sharding.shard_shape(x.shape), x.dtype) for x in jax.tree.leaves(tree))
    return sum(int(np.prod(shape)) * dtype.itemsize for shape, dtype in shapes)


def cache_size(state: State) -> int:
    return size_of((state.cache, state.drafter.cache))


def check_memory(name: str, memory: Any, weights: Any, state: State, plan: Plan) -> None:
    """Exit unless the cache is updated in place, and scratch memory holds no large copy.

    Beside its logits, a round may have scratch for half of the cache or of the weights, whichever
    is smaller. `memory` is the compiler's analysis.
    """
    cache = cache_size(state)
    scratch = memory.temp_size_in_bytes
    logits = 4 * state.counts.size * (plan.shape.nodes + 1)
    limit = logits + min(cache, size_of(weights)) // 2
    if memory.alias_size_in_bytes < cache:
        raise SystemExit(f"{name}: the cache is not donated.")
    if scratch > limit:
        raise SystemExit(
            f"{name}: {scratch:,} bytes of scratch, over the limit of {limit:,}, could hold a copy "
            "of the cache or of the weights."
        )

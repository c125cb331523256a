"""The compile scripts' rules on memory, with faults planted in a step that the CPU compiles."""

import jax
import jax.numpy as jnp
import pytest
from round_memory import check_memory

from jspec.api.llm import engine_of
from jspec.decoding.state import empty_state


def check(llm, step, donate=True):
    """Its weights are 8 MB of int8, and its cache is 4 MB."""
    state, weights = empty_state(engine_of(llm).models, 2, 4096), jnp.ones((2048, 4096), jnp.int8)
    jitted = jax.jit(step, donate_argnums=[1] * donate)
    memory = jitted.lower(weights, state).compile().memory_analysis()
    check_memory("The step", memory, weights, state, engine_of(llm).plan)
    return memory


def in_place(weights, state):
    return state._replace(length=state.length + weights[0, 0])


def holding(copy, state):
    """No compiler can fuse a sort, so the copy has to exist."""
    return state._replace(length=state.length + jnp.sort(copy.ravel())[9].astype(jnp.int32))


def expands_the_weights(weights, state):
    return holding(weights.astype(jnp.float32), state)


def copies_the_cache(weights, state):
    return holding(jnp.stack(jax.tree.leaves(state.cache)), state)


def test_a_step_must_update_the_cache_in_place(llm_with):
    assert check(llm_with("eagle3"), in_place).alias_size_in_bytes > 0
    with pytest.raises(SystemExit, match="not donated"):
        check(llm_with("eagle3"), in_place, donate=False)


@pytest.mark.parametrize("fault", [expands_the_weights, copies_the_cache])
def test_a_large_copy_is_refused(llm_with, fault):
    with pytest.raises(SystemExit, match="bytes of scratch"):
        check(llm_with("eagle3"), fault)

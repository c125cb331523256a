"""Reading a prompt into the caches."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from jspec.decoding.state import Models, State
from jspec.drafters.base import Verified
from jspec.models.attention import Placement


def prefill_chunk(models: Models, state: State, start: Int[Array, " B"], size: int) -> State:
    """Run `size` positions of each row's prompt from `start`.

    The prompt's last token is left to the first round, so prefill draws nothing.
    """
    verifier, drafter = models
    at = Placement.chain(start, size, state.capacity)
    tokens, next_tokens = (
        jnp.take_along_axis(state.transcript.tokens, at.cache_indices + shift, axis=1, mode="clip")
        for shift in (0, 1)
    )
    output = verifier(verifier.embed(tokens), at, state.cache, drafter.taps)
    count = jnp.clip(state.length - 1 - start, 0, size)
    block = Verified(start, count, output.features, next_tokens)
    return state._replace(cache=output.cache, drafter=drafter.observe(state.drafter, block))

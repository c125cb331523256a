"""Drafting by copying from the context. It needs no weights, so it serves any model."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from jspec.drafters.base import Draft, Drafter, Sample
from jspec.models.buffers import span

LONGEST_MATCH = 6


class NgramDrafter(Drafter):
    """Proposes what followed the longest, then latest, earlier match of the text's ending."""

    def __init__(self, vocab_size: int, shortest_match: int = 2):
        super().__init__(vocab_size)
        self.shortest_match = shortest_match

    def propose(
        self,
        state: Any,
        tokens: Int[Array, "B S"],
        length: Int[Array, " B"],
        count: int,
        sample: Sample,
    ) -> tuple[Draft, Any]:
        capacity = tokens.shape[1]
        source = jnp.arange(capacity)  # where a copy would start
        matching = source < length[:, None]
        matched = jnp.zeros_like(tokens)
        for back in range(1, LONGEST_MATCH + 1):
            ending = jnp.take_along_axis(tokens, length[:, None] - back, axis=1, mode="clip")
            matching &= (source >= back) & (jnp.roll(tokens, back, axis=1) == ending)
            matched += matching
        start = jnp.argmax(matched * capacity + source, axis=1).astype(jnp.int32)
        # A copy that runs into the end of the text goes on with itself, as a loop would.
        period = jnp.maximum(length - start, 1)[:, None]
        indices = start[:, None] + span(jnp.zeros_like(start), count) % period
        copied = jnp.take_along_axis(tokens, indices, axis=1, mode="clip")
        drafts = jnp.where(matched.max(axis=1, keepdims=True) >= self.shortest_match, copied, -1)
        return Draft(drafts, jax.nn.one_hot(drafts, self.vocab_size, dtype=jnp.float32)), state

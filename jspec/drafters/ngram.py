"""Drafting by copying from the context. It needs no weights, so it serves any model."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from jspec.drafters.base import Context, Draft, Drafter, Rank, Sample
from jspec.drafters.tree import Shape, Tree
from jspec.ops import buffers

LONGEST_MATCH = 8
EVEN_MATCH = 3.0  # After a match of this length, the next token is as likely to match as not.


class NgramDrafter(Drafter):
    """Proposes what followed the longest earlier match of the text's suffix; the latest if tied."""

    def __init__(self, vocab_size: int, shortest_match: int = 2):
        """`shortest_match` applies to chains. In a tree, a match of one token is enough."""
        super().__init__(vocab_size)
        self.shortest_match = shortest_match

    def propose(
        self,
        state: Any,
        context: Context,
        count: int,
        sample: Sample,
    ) -> tuple[Draft, Any]:
        drafts, _ = copy(context.tokens, context.length, count, self.shortest_match)
        return Draft(drafts, jax.nn.one_hot(drafts, self.vocab_size, dtype=jnp.float32)), state

    def grow(
        self,
        state: Any,
        context: Context,
        shape: Shape,
        rank: Rank,
    ) -> tuple[Tree, Any]:
        drafts, matched = copy(
            context.tokens,
            context.length,
            shape.nodes,
            1 if shape.branches else self.shortest_match,
        )
        matches = buffers.span(matched, shape.nodes).astype(jnp.float32)
        drafts = jnp.where(jnp.arange(shape.nodes) < shape.depth, drafts, -1)
        return Tree.chain(drafts, jnp.cumprod(matches / (matches + EVEN_MATCH), axis=1)), state


def copy(
    tokens: Int[Array, "B S"], length: Int[Array, " B"], count: int, shortest: int
) -> tuple[Int[Array, "B K"], Int[Array, " B"]]:
    """Return the copied tokens (-1 if the match is under `shortest`), and each match's length."""
    capacity = tokens.shape[1]
    source = jnp.arange(capacity)  # where a copy would start
    matching = source < length[:, None]
    matched = jnp.zeros_like(tokens)
    before = jnp.pad(tokens, ((0, 0), (LONGEST_MATCH, 0)), constant_values=-1)
    ending = buffers.read(tokens, length[:, None] - 1 - jnp.arange(LONGEST_MATCH))
    for back in range(LONGEST_MATCH):
        first = LONGEST_MATCH - 1 - back
        matching &= before[:, first : first + capacity] == ending[:, back, None]
        matched += matching
    start = jnp.argmax(matched * capacity + source, axis=1).astype(jnp.int32)
    # A copy that reaches the end of the text wraps around, and so repeats the copied span.
    period = jnp.maximum(length - start, 1)[:, None]
    copied = buffers.read(tokens, start[:, None] + buffers.span(0 * start, count) % period)
    longest = matched.max(axis=1)
    return jnp.where(longest[:, None] >= shortest, copied, -1), longest

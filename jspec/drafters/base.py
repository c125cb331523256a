"""The interface between a round of speculative decoding and a drafter."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Bool, Float, Int

from jspec.drafters.tree import Shape, Tree
from jspec.ops.attention import PageTables, Positions

# (logits [B, V], the earlier draft tokens, each [B]) -> sampled ids [B], and the distribution
# [B, V] that they were sampled from.
Sample = Callable[[Array, Sequence[Array]], tuple[Array, Array]]
# (the logits [B, W, C] and ids [B, W, C] of candidates, best first, and how many drafts come before
# them) -> the chance [B, W, C] that the verifier draws each.
Rank = Callable[[Array, Array, Array], Array]


class Draft(NamedTuple):
    """A chain of sampled tokens for each row."""

    tokens: Int[Array, "B K"]  # -1 from where the row's draft ends
    probs: Float[Array, "B K V"]  # what each token was really drawn from


class Context(NamedTuple):
    """The text that each row's draft will follow."""

    tokens: Int[Array, "B S"]
    length: Int[Array, " B"]
    page_tables: PageTables
    limit: Int[Array, " B"]  # the length at which the row ends


class Verified(NamedTuple):
    """A block of tokens that the verifier has run. Each row commits its first `final` positions."""

    page_tables: PageTables
    start: Int[Array, " B"]
    final: Int[Array, " B"]
    features: Sequence[Float[Array, "B T H"]]  # one for each of the drafter's taps
    tokens: Int[Array, "B T"]
    next_tokens: Int[Array, "B T"]  # the token that follows each position
    next_positions: Positions  # that token's RoPE position; after an image, not its cache index

    def committed(self, more: int = 0) -> Bool[Array, "B T"]:
        """Return a mask of the committed positions, in a block that is longer by `more`."""
        return jnp.arange(self.tokens.shape[1] + more) < self.final[:, None] + more


class Drafter(nnx.Module):
    """The base drafter. It has no state and proposes nothing, which gives plain decoding."""

    def __init__(self, vocab_size: int, taps: Sequence[int] = ()):
        self.vocab_size = vocab_size
        self.taps = tuple(taps)

    @property
    def step_bytes(self) -> int:
        """The size of the weights that each step of a draft reads."""
        return 0

    @property
    def block_size(self) -> int:
        """The positions of the one pass that makes a draft, or 0 if it is made step by step."""
        return 0

    @property
    def most_drafts(self) -> int | None:
        """The longest draft, if there is a limit."""
        return None

    def empty_state(self, rows: int, pages: int) -> Any:
        """Return a pytree of arrays with a first axis of `rows`, and of `KVCache`s of `pages`.

        Requests share cache pages, so cache entry `t` may depend only on tokens up to `t + 1`.
        After one `observe`, a row's arrays must not depend on what they held before.
        """
        return ()

    def gave_nan(self, state: Any) -> Bool[Array, " B"] | bool:
        """Return whether the logits for a row's first draft token have ever held a NaN."""
        return False

    def observe(self, state: Any, block: Verified) -> Any:
        """Update the state with a prefill chunk, or with the tokens that a round committed."""
        return state

    def advanced(self, state: Any, context: Context, tokens: Int[Array, "B T"]) -> Any:
        """Return the state for drafting after `tokens`, which follow the context and end in -1."""
        return state

    def propose(
        self,
        state: Any,
        context: Context,
        count: int,
        sample: Sample,
    ) -> tuple[Draft, Any]:
        """Sample up to `count` tokens after each row's context, for rejection sampling."""
        shape = (len(context.tokens), count)
        probs = jnp.zeros((*shape, self.vocab_size), jnp.float32)
        return Draft(jnp.full(shape, -1, jnp.int32), probs), state

    def grow(
        self,
        state: Any,
        context: Context,
        shape: Shape,
        rank: Rank,
    ) -> tuple[Tree, Any]:
        """Choose up to `shape.nodes` tokens by rank, for the coupled rule."""
        return Tree.empty(len(context.tokens), shape.nodes), state

"""The interface between a round of speculative decoding and a drafter."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Bool, Float, Int

from jspec.drafters.learned import Learned, Recall
from jspec.drafters.tree import Shape, Tree
from jspec.ops import buffers
from jspec.ops.attention import NULL_PAGE, PageTables, Positions
from jspec.stores.base import Cache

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

    @classmethod
    def certain(cls, tokens: Int[Array, "B K"], vocab_size: int) -> "Draft":
        return cls(tokens, jax.nn.one_hot(tokens, vocab_size, dtype=jnp.float32))


class Context(NamedTuple):
    """The text that each row's draft will follow."""

    tokens: Int[Array, "B S"]
    length: Int[Array, " B"]
    page_tables: PageTables  # A row with no pages is one that the drafter's weights leave out.
    limit: Int[Array, " B"]  # the length at which the row ends
    shift: Int[Array, " B"] | None = None  # the verifier's rotary position less its cache index
    recall: Recall | None = None
    price: Float[Array, ""] | float = 0.0  # No node with a lower chance will be verified.

    @property
    def live(self) -> Bool[Array, " B"]:
        return self.page_tables[:, 0] != NULL_PAGE

    def ending(self, count: int) -> Int[Array, "B T"]:
        """Return each row's last tokens, with -1 before the start of its text."""
        indices = buffers.span(self.length - count, count)
        return jnp.where(indices < 0, -1, buffers.read(self.tokens, indices.clip(0)))

    def after(self, tokens: Int[Array, "B T"], count: Int[Array, " B"]) -> "Context":
        """Return the context with each row's first `count` of `tokens` appended."""
        indices = buffers.span(self.length, tokens.shape[1])
        written = buffers.write(self.tokens, indices, tokens)
        return self._replace(tokens=written, length=self.length + count)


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
    def follows_text(self) -> bool:
        """Whether it has cache entries of its own, and so must `observe` all of a row's text."""
        return self.step_bytes > 0

    @property
    def taps_before_deepstack(self) -> bool:
        return False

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

    def empty_memory(self, scopes: int) -> Learned | None:
        """Return what it keeps from one request to the next, if anything."""
        return None

    def borrowing(self, state: Any, cache: Cache) -> Any:
        """Return the state to draft with. It may take the verifier's cache, until `returning`."""
        return state

    def returning(self, state: Any, cache: Cache) -> tuple[Any, Cache]:
        return state, cache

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

"""Drafting by n-gram lookup where the text repeats itself, and with another drafter elsewhere."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from jspec.drafters.base import Context, Draft, Drafter, Rank, Sample, Verified
from jspec.drafters.draft_model import ModelDrafter
from jspec.drafters.head import HeadDrafter
from jspec.drafters.learned import Learned
from jspec.drafters.ngram import NgramDrafter, copied
from jspec.drafters.tree import Shape, Tree
from jspec.stores.base import Cache

SHORTEST_MATCH = 3


class CopyFirstDrafter(Drafter):
    """A tree merges both drafts. A sampled chain is the copy if there is one, else the other.

    The choice depends only on tokens already committed, so it cannot bias the output.
    """

    def __init__(self, other: Drafter):
        super().__init__(other.vocab_size, other.taps)
        self.copier = NgramDrafter(other.vocab_size, SHORTEST_MATCH)
        self.other = other

    @property
    def step_bytes(self) -> int:
        return self.other.step_bytes

    @property
    def follows_text(self) -> bool:
        return self.other.follows_text

    @property
    def taps_before_deepstack(self) -> bool:
        return self.other.taps_before_deepstack

    def empty_memory(self, scopes: int) -> Learned:
        """Successors add nothing to a head's tree, but they save a model some of its steps."""
        return Learned.empty(scopes, successors=isinstance(self.other, ModelDrafter))

    def borrowing(self, state: Any, cache: Cache) -> Any:
        return self.other.borrowing(state, cache)

    def returning(self, state: Any, cache: Cache) -> tuple[Any, Cache]:
        return self.other.returning(state, cache)

    @property
    def block_size(self) -> int:
        return self.other.block_size

    @property
    def most_drafts(self) -> int | None:
        return self.other.most_drafts

    def empty_state(self, rows: int, pages: int) -> Any:
        return self.other.empty_state(rows, pages)

    def gave_nan(self, state: Any) -> Bool[Array, " B"] | bool:
        return self.other.gave_nan(state)

    def observe(self, state: Any, block: Verified) -> Any:
        return self.other.observe(state, block)

    def advanced(self, state: Any, context: Context, tokens: Int[Array, "B T"]) -> Any:
        return self.other.advanced(state, context, tokens)

    def propose(
        self,
        state: Any,
        context: Context,
        count: int,
        sample: Sample,
    ) -> tuple[Draft, Any]:
        copy, _ = self.copier.propose((), context, count, sample)
        copying = copy.tokens[:, :1] >= 0

        def mix(state: Any) -> tuple[Draft, Any]:
            draft, state = self.other.propose(state, context, count, sample)
            drafts = jnp.where(copying, copy.tokens, draft.tokens)
            return Draft(drafts, jnp.where(copying[..., None], copy.probs, draft.probs)), state

        return lax.cond(copying.all(), lambda state: (copy, state), mix, state)

    def grow(
        self,
        state: Any,
        context: Context,
        shape: Shape,
        rank: Rank,
    ) -> tuple[Tree, Any]:
        tree, state = self.other.grow(state, context, shape, rank)
        return tree.joined(copied(context, shape.depth), shape), state


def head_of(drafter: Drafter) -> HeadDrafter | None:
    inner = drafter.other if isinstance(drafter, CopyFirstDrafter) else drafter
    return inner if isinstance(inner, HeadDrafter) else None

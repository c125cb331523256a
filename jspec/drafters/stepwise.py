"""The autoregressive drafting loop that EAGLE heads and draft models share."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int, Shaped

from jspec.drafters import growth
from jspec.drafters.base import Context, Draft, Drafter, Rank, Sample, Verified
from jspec.drafters.tree import Shape, Tree
from jspec.ops import buffers
from jspec.ops.rows import skip_padding
from jspec.ops.sampling import best_of
from jspec.stores.base import Placement

CANDIDATES = 32  # tokens that are ranked at each node of a tree


class StepState(NamedTuple):
    cache: Any  # a `KVCache`, or one for each layer
    output: Float[Array, "B 1 H"]  # at the last committed position; gives the first draft token
    shift: Int[Array, " B"]  # RoPE position minus cache index, from that position on
    gave_nan: Bool[Array, " B"]

    @classmethod
    def empty(cls, cache: Any, rows: int, width: int) -> "StepState":
        output = jnp.zeros((rows, 1, width), jnp.float32)
        return cls(cache, output, jnp.zeros(rows, jnp.int32), jnp.zeros(rows, bool))

    def after(self, block: Verified, new: "StepState") -> "StepState":
        """Return `new`, but keep the old `output` and `shift` for rows that committed nothing."""
        idle = block.final == 0
        output = jnp.where(idle[:, None, None], self.output, new.output)
        return new._replace(output=output, shift=jnp.where(idle, self.shift, new.shift))

    def noting(self, first_logits: Float[Array, "B C"]) -> "StepState":
        """Record a NaN in a draft's first logits. Later logits depend on drafts, so are ignored."""
        return self._replace(gave_nan=self.gave_nan | holds_nan(first_logits))


def holds_nan(logits: Float[Array, "B C"]) -> Bool[Array, " B"]:
    return ~(logits < jnp.inf).all(axis=1)


def at_slot(values: Shaped[Array, "B T ..."], slots: Int[Array, " B"]) -> Shaped[Array, "B 1 ..."]:
    return buffers.read(values, slots[:, None])


class StepwiseDrafter(Drafter):
    lag = 0  # a token's position in the text, minus its index in the drafter's cache

    def gave_nan(self, state: StepState) -> Bool[Array, " B"]:
        return state.gave_nan

    def logits(self, output: Float[Array, "B H"]) -> Float[Array, "B V"]:
        """Return logits over the verifier's tokens."""
        raise NotImplementedError

    def candidates(
        self, output: Float[Array, "M H"]
    ) -> tuple[Float[Array, "M C"], Int[Array, "M C"]]:
        """Return the best logits, and the verifier's ids for them."""
        return best_of(self.logits(output), CANDIDATES)

    def _candidates(
        self, outputs: Float[Array, "B W H"]
    ) -> tuple[Float[Array, "B W C"], Int[Array, "B W C"]]:
        found = self.candidates(lax.collapse(outputs, 0, 2))
        logits, ids = (x.reshape(*outputs.shape[:2], -1) for x in found)
        return logits, ids

    def step(self, state: StepState, tokens: Int[Array, "B T"], at: Placement) -> StepState:
        """Run the drafter on draft tokens. `state.output` holds the output of each one's parent."""
        raise NotImplementedError

    def advanced(self, state: StepState, context: Context, tokens: Int[Array, "B T"]) -> StepState:
        def read(slot: Array, before: StepState) -> StepState:
            ids = lax.dynamic_slice_in_dim(tokens, slot, 1, axis=1)
            at = Placement.chain(context.page_tables, context.length - self.lag + slot, 1)
            new = self.step(before, ids, at.shifted(state.shift)._replace(live=ids >= 0))
            return new._replace(output=jnp.where(ids[..., None] >= 0, new.output, before.output))

        return lax.fori_loop(0, (tokens >= 0).sum(axis=1).max(), read, state)

    def propose(
        self,
        state: StepState,
        context: Context,
        count: int,
        sample: Sample,
    ) -> tuple[Draft, StepState]:
        drafts: list[Array] = []
        distributions = []
        ahead = state
        for slot in range(count):
            logits = self.logits(ahead.output[:, 0])
            state = state if slot else state.noting(logits)
            ids, probs = sample(logits, tuple(drafts))
            drafts.append(ids)
            distributions.append(probs)
            if slot + 1 < count:
                at = Placement.chain(context.page_tables, context.length - self.lag + slot, 1)
                ahead = self.step(ahead, ids[:, None], at.shifted(state.shift))
        draft = Draft(jnp.stack(drafts, axis=1), jnp.stack(distributions, axis=1))
        return draft, state._replace(cache=ahead.cache)

    def grow(
        self,
        state: StepState,
        context: Context,
        shape: Shape,
        rank: Rank,
    ) -> tuple[Tree, StepState]:
        def guess(outputs: Array, level: Array) -> growth.Guesses:
            logits, ids = self._candidates(outputs)
            return growth.Guesses(ids, logits, rank(logits, ids, level))

        def expand(cache: Any, outputs: Array, ids: Array, lineage: Array, first: Array) -> Any:
            start = context.length - self.lag
            if shape.branches:
                at = Placement.tree(context.page_tables, start, lineage).part(first, shape.width)
            else:  # With no mask, a TPU's kernel takes it.
                at = Placement.chain(context.page_tables, start + first, 1)
            at = at.shifted(state.shift)._replace(live=ids >= 0)
            before = state._replace(cache=cache, output=at.without_padding(outputs))
            ahead = self.step(before, ids, at)
            return ahead.output, ahead.cache

        first = guess(skip_padding(state.output, context.live[:, None]), jnp.int32(0))
        limits = growth.Limits(context.price, context.live)
        tree, cache = growth.grow(shape, state.output, first, state.cache, guess, expand, limits)
        return tree, state.noting(first.logits[:, 0])._replace(cache=cache)

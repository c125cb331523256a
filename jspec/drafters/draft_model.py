"""Drafting with a smaller model that has the same tokenizer, or with a copy of the model."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jspec.drafters import cascade
from jspec.drafters.base import Context, Draft, Rank, Sample, Verified
from jspec.drafters.stepwise import StepState, StepwiseDrafter, at_slot
from jspec.drafters.tree import Shape, Tree
from jspec.layers.decoder import Decoder
from jspec.ops.rows import skip_padding
from jspec.stores.base import Cache, Placement


class ModelDrafter(StepwiseDrafter):
    # The verifier agrees with a good model's first choice more often than its probability says.
    sharpness = 1.5

    def __init__(self, model: Decoder, vocab_size: int):
        """`vocab_size` is the verifier's. Models of one family may pad theirs differently."""
        super().__init__(vocab_size)
        self.model = model

    @property
    def step_bytes(self) -> int:
        return self.model.step_bytes

    def empty_state(self, rows: int, pages: int) -> StepState:
        return StepState.empty(self.model.empty_cache(pages), rows, self.model.config.hidden_size)

    def observe(self, state: StepState, block: Verified) -> StepState:
        # The draft model runs one token ahead of the verifier, so this pass also yields the hidden
        # state for the first draft token.
        tokens = jnp.concatenate([block.tokens[:, :1], block.next_tokens], axis=1)
        at = Placement.chain(block.page_tables, block.start, tokens.shape[1])
        live = block.committed(more=1) & (at.visible.context_lengths[:, None] >= 0)
        new = self.step(state, tokens, at._replace(live=live))
        return state.after(block, new._replace(output=at_slot(new.output, block.final)))

    def advanced(self, state: StepState, context: Context, tokens: Int[Array, "B T"]) -> StepState:
        """Unlike a head, a model reads them all in one pass."""
        at = Placement.chain(context.page_tables, context.length, tokens.shape[1])
        new = self.step(state, tokens, at.shifted(state.shift)._replace(live=tokens >= 0))
        outputs = jnp.concatenate([state.output, new.output], axis=1)
        return new._replace(output=at_slot(outputs, (tokens >= 0).sum(axis=1)))

    def grow(
        self, state: StepState, context: Context, shape: Shape, rank: Rank
    ) -> tuple[Tree, StepState]:
        if not _cascades(context, shape):
            return super().grow(state, context, shape, self._sharpened(rank))
        first = self._candidates(skip_padding(state.output, context.live[:, None]))
        tree, state = self._cascade(state, context, shape, rank, first)
        return tree, state.noting(first[0][:, 0])

    def _cascade(
        self,
        state: StepState,
        context: Context,
        shape: Shape,
        rank: Rank,
        first: cascade.Candidates | None,
    ) -> tuple[Tree, StepState]:
        def run(cache: Any, tokens: Array, start: Array) -> tuple[cascade.Candidates, Any]:
            at = Placement.chain(context.page_tables, start, tokens.shape[1])
            at = at.shifted(state.shift)._replace(live=tokens >= 0)
            new = self.step(state._replace(cache=cache), tokens, at)
            return self._candidates(new.output), new.cache

        tree, cache = cascade.grow(shape, context, first, state.cache, run, self._sharpened(rank))
        return tree, state._replace(cache=cache)

    def _sharpened(self, rank: Rank) -> Rank:
        def sharpened(*given: Array) -> Float[Array, "B W C"]:
            chances = rank(*given)
            return chances.sum(2, keepdims=True) * jax.nn.softmax(self.sharpness * jnp.log(chances))

        return sharpened

    def step(self, state: StepState, tokens: Int[Array, "B T"], at: Placement) -> StepState:
        output = self.model(self.model.embed(tokens), at, state.cache, ())
        return state._replace(cache=output.cache, output=output.hidden)

    def logits(self, output: Float[Array, "B H"]) -> Float[Array, "B V"]:
        logits = self.model.logits(output)[:, : self.vocab_size]
        lacking = self.vocab_size - logits.shape[1]
        return jnp.pad(logits, ((0, 0), (0, lacking)), constant_values=-jnp.inf)


class SelfDrafter(ModelDrafter):
    """A quantized copy of the verifier. It reads the verifier's own cache, so it needs no prefill.

    It writes only from the text's last token on, which the verifier then writes again.
    """

    sharpness = 2.5

    @property
    def follows_text(self) -> bool:
        return False

    def empty_state(self, rows: int, pages: int) -> StepState:
        return StepState.empty((), rows, self.model.config.hidden_size)

    def borrowing(self, state: StepState, cache: Cache) -> StepState:
        return state._replace(cache=cache)

    def returning(self, state: StepState, cache: Cache) -> tuple[StepState, Cache]:
        return state._replace(cache=()), state.cache

    def observe(self, state: StepState, block: Verified) -> StepState:
        return state

    def advanced(self, state: StepState, context: Context, tokens: Int[Array, "B T"]) -> StepState:
        return super().advanced(self._started(state, context), context, tokens)

    def propose(
        self, state: StepState, context: Context, count: int, sample: Sample
    ) -> tuple[Draft, StepState]:
        return super().propose(self._started(state, context), context, count, sample)

    def grow(
        self, state: StepState, context: Context, shape: Shape, rank: Rank
    ) -> tuple[Tree, StepState]:
        if not _cascades(context, shape):
            return super().grow(self._started(state, context), context, shape, rank)
        return self._cascade(_shifted(state, context), context, shape, rank, None)

    def _started(self, state: StepState, context: Context) -> StepState:
        """Read the text's last token, which no cache holds yet."""
        state = _shifted(state, context)
        at = Placement.chain(context.page_tables, context.length - 1, 1).shifted(state.shift)
        return self.step(state, context.ending(1), at._replace(live=context.live[:, None]))


def _shifted(state: StepState, context: Context) -> StepState:
    assert context.shift is not None
    return state._replace(shift=context.shift)


def _cascades(context: Context, shape: Shape) -> bool:
    """A wide tree gains more from its branches than from guesses along one path."""
    return context.recall is not None and shape.width <= 2

"""Drafting with a smaller language model that has the same tokenizer."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jspec.drafters.base import Context, Verified
from jspec.drafters.stepwise import StepState, StepwiseDrafter, at_slot
from jspec.layers.decoder import Decoder
from jspec.stores.base import Placement


class ModelDrafter(StepwiseDrafter):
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
        new = self.step(state, tokens, at._replace(live=block.committed(more=1)))
        return state.after(block, new._replace(output=at_slot(new.output, block.final)))

    def advanced(self, state: StepState, context: Context, tokens: Int[Array, "B T"]) -> StepState:
        """Unlike a head, a model reads them all in one pass."""
        at = Placement.chain(context.page_tables, context.length, tokens.shape[1])
        new = self.step(state, tokens, at.shifted(state.shift)._replace(live=tokens >= 0))
        outputs = jnp.concatenate([state.output, new.output], axis=1)
        return new._replace(output=at_slot(outputs, (tokens >= 0).sum(axis=1)))

    def step(self, state: StepState, tokens: Int[Array, "B T"], at: Placement) -> StepState:
        output = self.model(self.model.embed(tokens), at, state.cache, ())
        return state._replace(cache=output.cache, output=output.hidden)

    def logits(self, output: Float[Array, "B H"]) -> Float[Array, "B V"]:
        logits = self.model.logits(output)[:, : self.vocab_size]
        lacking = self.vocab_size - logits.shape[1]
        return jnp.pad(logits, ((0, 0), (0, lacking)), constant_values=-jnp.inf)

"""EAGLE and MTP heads, and drafting with them.

EAGLE-1 is from Li et al. 2024 (arXiv 2401.15077), and EAGLE-3 from Li et al. 2025 (2503.01840).
MTP is from the DeepSeek-V3 report (2412.19437).
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from jspec.drafters.base import Verified
from jspec.drafters.config import HeadConfig
from jspec.drafters.head import HeadDrafter
from jspec.drafters.stepwise import StepState, StepwiseDrafter, at_slot
from jspec.layers.attention import Attend, Attention
from jspec.layers.decoder import DecoderLayer
from jspec.layers.experts import Experts
from jspec.layers.linear import FeedForward, Linear, RMSNorm
from jspec.ops.attention import Memory, Positions, Rotary
from jspec.stores.base import Placement
from jspec.stores.pages import KVCache

States = Float[Array, "B T H"]


class Head(nnx.Module):
    """Slot `t` pairs a state for position `t` with token `t + 1`, and predicts token `t + 2`."""

    def __init__(
        self,
        config: HeadConfig,
        attention: Attention,
        feed_forward: FeedForward | Experts,
        later_layers: Sequence[DecoderLayer],
    ):
        self.config = config
        self.attention = attention
        self.feed_forward = feed_forward
        self.later_layers = nnx.List(later_layers)

    def fuse(self, features: Sequence[Float[Array, "B T F"]]) -> States:
        """Turn the verifier's tapped features into a state."""
        raise NotImplementedError

    def enter(self, state: States, embeddings: States) -> tuple[Float[Array, "B T I"], States]:
        """Return the first attention layer's input, and the residual to add to its output."""
        raise NotImplementedError

    def readout(self, output: States) -> States:
        """Return what `lm_head` reads."""
        return output

    def feedback(self, output: States) -> States:
        """Turn the head's own output into the state for the next slot."""
        return self.readout(output) if self.config.norm_output else output

    def __call__(
        self,
        state: States,
        embeddings: States,
        positions: Positions,
        attends: Sequence[Attend[Memory]],
        select: Callable[[States], States] = lambda x: x,
    ) -> tuple[States, tuple[Memory, ...]]:
        """Take an attention function per layer. Return the output and each layer's KV store.

        `select` picks the slots whose output is wanted. A head of one layer runs its MLP on those.
        """
        rotary = Rotary.at(positions, self.attention.config.rope)
        inputs, skip = self.enter(state, embeddings)
        output, memory = self.attention(inputs, rotary, attends[0], residual=skip)
        if not self.later_layers:
            return self.feed_forward(select(output)), (memory,)
        output = self.feed_forward(output)
        memories = [memory]
        for layer, attend in zip(self.later_layers, attends[1:], strict=True):
            output, memory = layer(output, rotary, attend)
            memories.append(memory)
        return select(output), tuple(memories)


Body = tuple[HeadConfig, Attention, FeedForward | Experts, Sequence[DecoderLayer]]


class Eagle1Head(Head):
    """It predicts the verifier's normed final state, so it has no norm at either end."""

    def __init__(self, body: Body, *, verifier_norm: RMSNorm, fc: Linear):
        super().__init__(*body)
        self.verifier_norm = verifier_norm
        self.fc = fc

    def fuse(self, features: Sequence[States]) -> States:
        return self.verifier_norm(features[0])

    def enter(self, state: States, embeddings: States) -> tuple[States, States]:
        joined = self.fc(jnp.concatenate([embeddings, state], axis=-1))
        return joined, joined


class MtpHead(Eagle1Head):
    """EAGLE-1 with a norm on each input, before the layer, and on the output."""

    def __init__(
        self,
        body: Body,
        *,
        verifier_norm: RMSNorm,
        embedding_norm: RMSNorm,
        hidden_norm: RMSNorm,
        fc: Linear,
        input_norm: RMSNorm,
        norm: RMSNorm,
    ):
        super().__init__(body, verifier_norm=verifier_norm, fc=fc)
        self.embedding_norm = embedding_norm
        self.hidden_norm = hidden_norm
        self.input_norm = input_norm
        self.norm = norm

    def enter(self, state: States, embeddings: States) -> tuple[States, States]:
        joined, _ = super().enter(self.hidden_norm(state), self.embedding_norm(embeddings))
        return self.input_norm(joined), joined

    def readout(self, output: States) -> States:
        return self.norm(output)


class Eagle3Head(Head):
    def __init__(
        self,
        body: Body,
        *,
        feature_norms: Sequence[RMSNorm],
        fc: Linear | None,
        embedding_norm: RMSNorm,
        hidden_norm: RMSNorm,
        norm: RMSNorm,
    ):
        super().__init__(*body)
        # One for each tap (`fc_norm`), one for all together (`norm_before_fc`), or none.
        self.feature_norms = nnx.List(feature_norms)
        self.fc = fc
        self.embedding_norm = embedding_norm
        self.hidden_norm = hidden_norm
        self.norm = norm

    def fuse(self, features: Sequence[Float[Array, "B T F"]]) -> States:
        if self.config.norm_before_fc:
            features = [jnp.concatenate(features, axis=-1)]
        if len(self.feature_norms):
            features = [norm(x) for norm, x in zip(self.feature_norms, features, strict=True)]
        joined = jnp.concatenate(features, axis=-1)
        return joined if self.fc is None else self.fc(joined)

    def enter(self, state: States, embeddings: States) -> tuple[Float[Array, "B T 2*H"], States]:
        normed = self.hidden_norm(state)
        inputs = jnp.concatenate([self.embedding_norm(embeddings), normed], axis=-1)
        return inputs, normed if self.config.norm_before_residual else state

    def readout(self, output: States) -> States:
        return self.norm(output)


class EagleDrafter(HeadDrafter, StepwiseDrafter):
    head: Head
    lag = 1

    def empty_state(self, rows: int, pages: int) -> StepState:
        config = self.head.config.layer
        dtype = self.embedding.dtype
        heads = self.head.attention.config.heads
        caches = tuple(KVCache.empty(heads, 1, pages, dtype) for _ in range(config.num_layers))
        return StepState.empty(caches, rows, config.hidden_size)

    def observe(self, state: StepState, block: Verified) -> StepState:
        # This also overwrites the cache entries of accepted drafts, which were computed from the
        # head's own hidden states rather than the verifier's.
        at = Placement.chain(block.page_tables, block.start, block.next_tokens.shape[1])
        at = at._replace(live=block.committed())
        last = jnp.maximum(block.final - 1, 0)
        shift = state.shift
        if self.head.attention.config.rope.sections:  # Without M-RoPE, it learned on indices.
            at = at._replace(positions=block.next_positions - 1)
            shift = at_slot(at.positions, last).reshape(len(last), -1)[:, 0] - (block.start + last)
        states = self._fuse([at.without_padding(x) for x in block.features])
        select = partial(at_slot, slots=last)
        output, cache = self._run(state.cache, states, block.next_tokens, at, select)
        new = state._replace(cache=cache, output=output, shift=shift)
        return state.after(block, new)

    def step(self, state: StepState, tokens: Int[Array, "B T"], at: Placement) -> StepState:
        output, cache = self._run(state.cache, self.head.feedback(state.output), tokens, at)
        return state._replace(cache=cache, output=output)

    def logits(self, output: Float[Array, "B H"]) -> Float[Array, "B V"]:
        return self._over_all_tokens(self.lm_head.project(self.head.readout(output)))

    def candidates(
        self, output: Float[Array, "M H"]
    ) -> tuple[Float[Array, "M C"], Int[Array, "M C"]]:
        return self._best(self.lm_head.project(self.head.readout(output)))

    def _run(
        self,
        caches: tuple[KVCache, ...],
        states: Float[Array, "B T H"],
        tokens: Int[Array, "B T"],
        at: Placement,
        *select: Callable[[Array], Array],
    ) -> tuple[Float[Array, "B T H"], tuple[KVCache, ...]]:
        layers = zip(caches, self.head.config.layer.windows, strict=True)
        attends = [partial(cache.attend_heads, 0, at, window) for cache, window in layers]
        embeddings = at.without_padding(self.embedding.rows(tokens))
        return self.head(states, embeddings, at.positions, attends, *select)

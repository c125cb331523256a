"""Heads that draft a whole block in one pass, and drafting with them.

The backbone is DFlash (arXiv 2602.06036). DSpark adds the Markov and confidence heads.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Bool, Float, Int

from jspec.drafters import growth
from jspec.drafters.base import Context, Draft, Rank, Sample, Verified
from jspec.drafters.config import BlockConfig, HeadConfig
from jspec.drafters.head import HeadDrafter
from jspec.drafters.stepwise import at_slot, holds_nan
from jspec.drafters.tree import Shape, Tree
from jspec.layers.attention import Attend
from jspec.layers.decoder import DecoderLayer
from jspec.layers.linear import Linear, RMSNorm
from jspec.ops.attention import Positions, Rotary
from jspec.ops.buffers import size_in_bytes
from jspec.ops.matrices import Matrix
from jspec.ops.rows import softcapped
from jspec.stores.base import Placement
from jspec.stores.pages import KVCache

States = Float[Array, "*batch H"]
Latent = Float[Array, "*batch R"]


class Markov(nnx.Module):
    """A low-rank bias on a slot's logits, from the token before it."""

    def __init__(self, kind: str, table: Matrix, rows: Matrix, mixer: Linear | None):
        self.kind = kind
        self.table = nnx.data(table)  # W1, by the verifier's ids
        self.rows = nnx.data(rows)  # W2, by draft ids
        self.mixer = mixer

    def __call__(self, memory: Latent, previous: Latent, hidden: States) -> tuple[Latent, Latent]:
        """Return what `rows` multiplies, and the next slot's `memory`, which only "rnn" uses."""
        if self.mixer is None:
            return previous, memory
        if self.kind == "gated":
            gate = jax.nn.sigmoid(self.mixer(jnp.concatenate([hidden, previous], axis=-1)))
            return gate * previous, memory
        mixed = self.mixer(jnp.concatenate([memory, previous, hidden], axis=-1))
        gate, candidate, output = jnp.split(mixed, 3, axis=-1)
        kept = jax.nn.sigmoid(gate)
        return jnp.tanh(output), kept * memory + (1 - kept) * jnp.tanh(candidate)


class BlockHead(nnx.Module):
    """A block is the text's last token, the anchor, and then mask tokens.

    In every layer it attends to itself, and to keys and values made from the verifier's features.
    """

    def __init__(
        self,
        config: HeadConfig,
        *,
        fc: Linear,
        hidden_norm: RMSNorm,
        layers: Sequence[DecoderLayer],
        norm: RMSNorm,
        markov: Markov | None,
        confidence: Linear | None,
    ):
        self.config = config
        self.fc = fc
        self.hidden_norm = hidden_norm
        self.layers = nnx.List(layers)
        self.norm = norm
        self.markov = markov
        self.confidence = confidence

    @property
    def block(self) -> BlockConfig:
        assert self.config.block is not None
        return self.config.block

    def fuse(self, features: Sequence[Float[Array, "B T F"]]) -> Float[Array, "B T H"]:
        """Return the context, which each layer projects as it is, without its input norm."""
        return self.hidden_norm(self.fc(jnp.concatenate(features, axis=-1)))

    def tokens(self, anchors: Int[Array, "*batch"]) -> Int[Array, "*batch S"]:
        first = jnp.arange(self.block.size) == 0
        return jnp.where(first, anchors[..., None], self.block.mask_token_id)

    def mask(self, layer: int) -> Bool[np.ndarray, "S S"]:
        """Return which slots each slot sees."""
        distance = np.arange(self.block.size)[:, None] - np.arange(self.block.size)
        near = abs(distance) < (self.config.layer.windows[layer] or self.block.size)
        return near & ((distance >= 0) | (not self.block.causal[layer]))

    def rotary(self, positions: Positions) -> Rotary:
        return Rotary.at(positions, self.config.layer.attention.rope)

    def run_layer(
        self, index: int, x: Float[Array, "B T H"], positions: Positions, attend: Attend[Any]
    ) -> tuple[Float[Array, "B T H"], Any]:
        x = x if index else x * self.block.embedding_scale
        return self.layers[index](x, self.rotary(positions), attend)

    def readout(self, outputs: Float[Array, "*batch S H"]) -> Float[Array, "*batch K H"]:
        """Return the states of the slots that draft."""
        return self.norm(outputs[..., self.block.size - self.block.drafts :, :])

    def scaled(self, logits: Float[Array, "*batch W"]) -> Float[Array, "*batch W"]:
        return softcapped(logits * self.block.output_multiplier, self.block.softcap or None)

    def step(
        self, hidden: States, before: Int[Array, "*batch"], memory: Latent
    ) -> tuple[Latent, Float[Array, "*batch"] | None, Latent]:
        """Take one slot, after the token `before`. Without a Markov head, R is 0.

        Return its Markov latent, the logit of the chance that its draft is accepted if the earlier
        ones are, and the next slot's `memory`, which starts as zeros.
        """
        previous = latent = memory
        if self.markov is not None:
            previous = self.markov.table.rows(before)
            latent, memory = self.markov(memory, previous, hidden)
        if self.confidence is None:
            return latent, None, memory
        inputs = [hidden, previous] if self.block.confidence == "with markov" else [hidden]
        return latent, self.confidence(jnp.concatenate(inputs, axis=-1))[..., 0], memory

    def biased(self, logits: Float[Array, "*batch W"], latent: Latent) -> Float[Array, "*batch W"]:
        return logits if self.markov is None else logits + self.markov.rows.project(latent)


class BlockState(NamedTuple):
    cache: KVCache  # of the context. A block's own entries are overwritten, so nothing rolls back.
    forced: Int[Array, " B"]  # tokens after the anchor that are already known
    gave_nan: Bool[Array, " B"]


class _Slots(NamedTuple):
    """One pass over a block, for each of its K drafts."""

    hidden: Float[Array, "B K H"]
    logits: Float[Array, "B K W"]


class BlockDrafter(HeadDrafter):
    head: BlockHead

    @property
    def block_size(self) -> int:
        return self.head.block.size

    @property
    def most_drafts(self) -> int:
        return self.head.block.drafts

    @property
    def step_bytes(self) -> int:
        """A Markov head's table is only looked up, and its rows are read at each depth."""
        if (markov := self.head.markov) is None:
            return super().step_bytes
        again = (growth.USUAL_LEVELS - 1) * size_in_bytes(markov.rows)
        return super().step_bytes - size_in_bytes(markov.table) + again

    def empty_state(self, rows: int, pages: int) -> BlockState:
        config = self.head.config.layer
        heads = self.head.layers[0].mixer.config.heads
        cache = KVCache.empty(heads, config.num_layers, pages, self.embedding.dtype)
        return BlockState(cache, jnp.zeros(rows, jnp.int32), jnp.zeros(rows, bool))

    def gave_nan(self, state: BlockState) -> Bool[Array, " B"]:
        return state.gave_nan

    def observe(self, state: BlockState, block: Verified) -> BlockState:
        at = Placement.chain(block.page_tables, block.start, block.tokens.shape[1])
        at = at._replace(live=block.committed())
        cache = state.cache
        context = self._fuse([at.without_padding(x) for x in block.features])
        rotary = self.head.rotary(at.positions)
        for index, layer in enumerate(self.head.layers):
            cache = cache.stored(index, at, layer.mixer.heads(context, rotary))
        return state._replace(cache=cache, forced=0 * state.forced)

    def advanced(self, state: BlockState, context: Context, tokens: Int[Array, "B T"]) -> Any:
        """Forced tokens have no features yet, so the draft starts that far into the block."""
        return state._replace(forced=(tokens >= 0).sum(axis=1, dtype=jnp.int32))

    def propose(
        self, state: BlockState, context: Context, count: int, sample: Sample
    ) -> tuple[Draft, BlockState]:
        slots, state = self._run(state, context)
        before = at_slot(context.tokens, context.length - 1)
        memory = self._no_memory(slots)
        drafts: list[Array] = []
        distributions = []
        for depth in range(count):
            logits, _, memory = self._slot(slots, state.forced + depth, before, memory)
            ids, probs = sample(self._over_all_tokens(logits[:, 0]), tuple(drafts))
            drafts.append(jnp.where(state.forced + depth < self.most_drafts, ids, -1))
            distributions.append(probs)
            before = ids[:, None]
        return Draft(jnp.stack(drafts, axis=1), jnp.stack(distributions, axis=1)), state

    def grow(
        self, state: BlockState, context: Context, shape: Shape, rank: Rank
    ) -> tuple[Tree, BlockState]:
        slots, state = self._run(state, context)

        # A node's output is what its children's slot needs: its token, and the Markov memory.
        def guess(nodes: tuple[Array, Array], depth: Array) -> growth.Guesses:
            logits, confidence, _ = self._slot(slots, state.forced + depth, *nodes)
            logits, ids = self._best(logits)
            chances = rank(logits, ids, depth)
            chances = chances if confidence is None else _corrected(chances, confidence)
            inside = (state.forced + depth < self.most_drafts)[:, None, None]
            return growth.Guesses(jnp.where(inside, ids, -1), logits, inside * chances)

        def expand(cache: None, parents: Any, ids: Array, lineage: Array, first: Array) -> Any:
            *_, memory = self._slot(slots, state.forced + first // shape.width, *parents)
            return (ids, memory), cache

        root = (at_slot(context.tokens, context.length - 1), self._no_memory(slots))
        shape = replace(shape, depth=min(shape.depth, self.most_drafts))
        first_level = guess(root, jnp.int32(0))
        limits = growth.Limits(context.price, context.live, self.most_drafts)
        tree, _ = growth.grow(shape, root, first_level, None, guess, expand, limits)
        return tree, state

    def _run(self, state: BlockState, context: Context) -> tuple[_Slots, BlockState]:
        head = self.head
        start = context.length - 1 - state.forced
        cache = state.cache
        at = Placement.chain(context.page_tables, start, self.block_size)
        at = at._replace(
            live=jnp.broadcast_to(at.visible.context_lengths[:, None] >= 0, at.positions.shape)
        )
        x = at.without_padding(
            self.embedding.rows(head.tokens(at_slot(context.tokens, start)[:, 0]))
        )
        # No slot sees past the row's end, so that a seed's text is the same in any size of cache.
        inside = at.cache_indices < context.limit[:, None]
        for index, window in enumerate(head.config.layer.windows):
            mask = head.mask(index) & inside[:, None]
            masked = at._replace(visible=at.visible._replace(mask=mask))
            attend = partial(cache.attend_heads, index, masked, window)
            x, cache = head.run_layer(index, x, at.positions, attend)
        hidden = head.readout(x)
        logits = head.scaled(self.lm_head.project(hidden))
        gave_nan = state.gave_nan | holds_nan(logits[:, 0])
        return _Slots(hidden, logits), state._replace(cache=cache, gave_nan=gave_nan)

    def _no_memory(self, slots: _Slots) -> Float[Array, "B 1 R"]:
        return jnp.zeros((len(slots.hidden), 1, self.head.block.markov_rank), jnp.float32)

    def _slot(
        self,
        slots: _Slots,
        index: Int[Array, " B"],
        before: Int[Array, "B N"],
        memory: Float[Array, "B N R"],
    ) -> tuple[Float[Array, "B N W"], Float[Array, "B N"] | None, Float[Array, "B N R"]]:
        """Return the logits, confidence and memory of a slot, after each of N tokens."""
        hidden, logits = (jnp.repeat(at_slot(x, index), before.shape[1], axis=1) for x in slots)
        latent, confidence, memory = self.head.step(hidden, before, memory)
        return self.head.biased(logits, latent), confidence, memory


def _corrected(chances: Float[Array, "B N C"], confidence: Float[Array, "B N"]) -> Array:
    """Move the likeliest candidate's chance halfway to the confidence head's. The rest follow."""
    best = chances.max(axis=2, keepdims=True)
    new = (best + jax.nn.sigmoid(confidence)[..., None]) / 2
    others = jnp.minimum(chances * (1 - new) / jnp.maximum(1 - best, 1e-6), new)
    return jnp.where(chances == best, new, others)

"""Gemma 4's assistant: a narrow model that has only queries, and reads the verifier's cache.

A step takes a token and the state before it. Drafts store nothing, and all have one position.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Float, Int

from jspec.drafters.base import Context, Draft, Rank, Sample, Verified
from jspec.drafters.config import HeadConfig
from jspec.drafters.stepwise import CANDIDATES, StepState, StepwiseDrafter, at_slot
from jspec.drafters.tree import Shape, Tree
from jspec.layers.decoder import Decoder, scaled_rows
from jspec.layers.linear import Linear
from jspec.ops.attention import Rotary
from jspec.ops.buffers import size_in_bytes
from jspec.ops.matrices import Matrix
from jspec.ops.sampling import best_of
from jspec.stores.base import Cache, Placement


class Clusters(nnx.Module):
    """Only the tokens of the best few clusters are scored."""

    def __init__(self, centroids: Matrix, tokens: Int[Array, "C V/C"], chosen: int):
        self.centroids = nnx.data(centroids)
        self.tokens = nnx.data(tokens)
        self.chosen = chosen

    def __call__(self, x: Float[Array, "M H"], table: Matrix) -> tuple[Array, Array]:
        """Return logits, and their ids."""
        ids = lax.collapse(self.tokens[best_of(self.centroids.project(x), self.chosen)[1]], 1)
        return (table.rows(ids) * x[:, None]).sum(-1), ids


class AssistantDrafter(StepwiseDrafter):
    """A state's `output` holds what is scored, and then the next step's state.

    Its `shift` is the count of tokens in the verifier's cache.
    """

    def __init__(
        self,
        config: HeadConfig,
        verifier: Decoder,
        model: Decoder,
        projections: Sequence[Linear],
        clusters: Clusters | None,
    ):
        super().__init__(verifier.config.vocab_size, config.taps)
        self.config = config
        self.embedding = nnx.data(verifier.embedding)
        self.embedding_scale = verifier.config.embedding_scale
        self.verifier_norm = verifier.norm
        self.model = model
        self.before, self.after = projections
        self.clusters = nnx.data(clusters)
        stores = enumerate(verifier.stored_layers.items())
        last = {layout.slides: (index, count - 1) for index, (layout, count) in stores}
        self.sources = tuple(last[x.mixer.config.layout.slides] for x in model.layers)

    @property
    def step_bytes(self) -> int:
        scored = self.model.lm_head if self.clusters is None else self.clusters
        return size_in_bytes((self.model.layers, self.before, self.after, scored))

    def empty_state(self, rows: int, pages: int) -> StepState:
        return StepState.empty((), rows, self._width + self.config.verifier_hidden_size)

    def borrowing(self, state: StepState, cache: Cache) -> StepState:
        return state._replace(cache=cache)

    def returning(self, state: StepState, cache: Cache) -> tuple[StepState, Cache]:
        return state._replace(cache=()), state.cache

    def observe(self, state: StepState, block: Verified) -> StepState:
        last = at_slot(block.features[0], jnp.maximum(block.final - 1, 0))
        new = state._replace(output=self.entered(last), shift=block.start + block.final)
        return state.after(block, new)

    def entered(self, final: Float[Array, "B T F"]) -> Float[Array, "B T O"]:
        """Return the output that stands for the verifier's last states."""
        return jnp.pad(self.verifier_norm(final), ((0, 0), (0, 0), (self._width, 0)))

    def advanced(self, state: StepState, context: Context, tokens: Int[Array, "B T"]) -> StepState:
        """The last of them is left to the draft, as the text's last token otherwise is."""
        earlier = jnp.concatenate([context.ending(1), tokens[:, :-1]], axis=1)
        return super().advanced(state, context, jnp.where(tokens < 0, -1, earlier))

    def propose(
        self, state: StepState, context: Context, count: int, sample: Sample
    ) -> tuple[Draft, StepState]:
        draft, after = super().propose(self._started(state, context), context, count, sample)
        return draft, after._replace(output=state.output)

    def grow(
        self, state: StepState, context: Context, shape: Shape, rank: Rank
    ) -> tuple[Tree, StepState]:
        tree, after = super().grow(self._started(state, context), context, shape, rank)
        return tree, after._replace(output=state.output)

    def step(self, state: StepState, tokens: Int[Array, "B T"], at: Placement) -> StepState:
        """Each token sees what the last cached one saw, and that one too."""
        rows, count = tokens.shape
        seen = Placement.chain(at.visible.page_tables, state.shift - 1, 1)
        places = jnp.broadcast_to(seen.positions, tokens.shape)
        mask = None if count == 1 else jnp.ones((rows, count, 1), bool)
        visible = seen.visible._replace(positions=places, mask=mask)
        placed = Placement(places, places, visible, live=at.live)
        output, cache = self.run(state.cache, state.output, tokens, placed)
        return state._replace(cache=cache, output=output)

    def run(
        self, cache: Cache, earlier: Float[Array, "B T O"], tokens: Int[Array, "B T"], at: Placement
    ) -> tuple[Float[Array, "B T O"], Cache]:
        """`at` places each token on the last cached one that it follows."""
        embeddings = scaled_rows(self.embedding, tokens, self.embedding_scale)
        joined = jnp.concatenate([embeddings, earlier[..., self._width :]], axis=-1)
        x = self.before(at.without_padding(joined))
        positions = at.positions + 1 + self.config.position_offset
        layers: Any = self.model.layers
        ropes = dict.fromkeys(layer.mixer.config.rope for layer in layers)
        rotaries = {rope: Rotary.at(positions, rope) for rope in ropes}
        stores = list(cache)
        for layer, (store, index) in zip(layers, self.sources, strict=True):
            rotary = rotaries[layer.mixer.config.rope]
            x, stores[store], _ = layer.cached(x, rotary, at, stores[store], index)
        normed = self.model.norm(x)
        return jnp.concatenate([normed, self.after(normed)], axis=-1), tuple(stores)

    def logits(self, output: Float[Array, "B O"]) -> Float[Array, "B V"]:
        if self.clusters is None:
            return self.model.lm_head.project(output[:, : self._width])
        logits, ids = self.clusters(output[:, : self._width], self.model.lm_head)
        never = jnp.full((len(output), self.vocab_size), -jnp.inf)
        return jnp.put_along_axis(never, ids, logits, axis=1, inplace=False)

    def candidates(self, output: Float[Array, "M O"]) -> tuple[Array, Array]:
        if self.clusters is None:
            return super().candidates(output)
        logits, ids = self.clusters(output[:, : self._width], self.model.lm_head)
        best, places = best_of(logits, CANDIDATES)
        return best, jnp.take_along_axis(ids, places, axis=1)

    @property
    def _width(self) -> int:
        return self.config.layer.hidden_size

    def _started(self, state: StepState, context: Context) -> StepState:
        at = Placement.chain(context.page_tables, context.length, 1)
        return self.step(state, context.ending(1), at._replace(live=context.live[:, None]))

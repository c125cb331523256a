"""The decoder of every model family, which a config drives."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.sharding import Mesh
from jaxtyping import Float, Int

from jspec.errors import JspecError
from jspec.models import kernels, layer_loop
from jspec.models.attention import Attend, Attention, Memory, Rotary
from jspec.models.buffers import size_in_bytes
from jspec.models.cache import KVCache, Placement
from jspec.models.config import DecoderConfig
from jspec.models.delta_net import RecurrentLayer
from jspec.models.experts import Experts
from jspec.models.kernels import Kernels
from jspec.models.layers import FeedForward, RMSNorm
from jspec.models.matrices import Matrix
from jspec.models.packed import Tree, pack_all
from jspec.models.recurrent import RowStates, StatePool, Update
from jspec.models.vision import VisionTower


class DecoderLayer(nnx.Module):
    def __init__(self, norm: RMSNorm, attention: Attention, feed_forward: FeedForward | Experts):
        self.norm = norm
        self.attention = attention
        self.feed_forward = feed_forward

    def __call__(
        self, x: Float[Array, "B T H"], rotary: Rotary, attend: Attend[Memory]
    ) -> tuple[Float[Array, "B T H"], Memory]:
        x, memory = self.attention(x, rotary, attend, residual=x, norm=self.norm)
        return self.feed_forward(x), memory

    def cached(
        self,
        x: Float[Array, "B T H"],
        rotary: Rotary,
        at: Placement,
        cache: KVCache,
        index: Int[Array, ""] | int,
        window: int | None,
    ) -> tuple[Float[Array, "B T H"], KVCache]:
        return self(x, rotary, partial(cache.attend_heads, index, at, window))


_shared_trace = jax.jit(DecoderLayer.cached, static_argnames="window")


class DecoderOutput(NamedTuple):
    hidden: Float[Array, "B T H"]  # before the final norm
    features: tuple[Float[Array, "B T H"], ...]  # one for each tap
    cache: KVCache
    states: RowStates | None = None
    updates: tuple[Update, ...] = ()  # of each recurrent layer, unless `states` had writes


class Decoder(nnx.Module):
    def __init__(
        self,
        config: DecoderConfig,
        embedding: Matrix,
        layers: Sequence[DecoderLayer | RecurrentLayer],
        norm: RMSNorm,
        head: Matrix | None,
    ):
        self.config = config
        self.embedding = nnx.data(embedding)
        self.layers = nnx.List(layers)
        self.norm = norm
        self.head = nnx.data(head)
        self.kernels = Kernels(jax.default_backend())
        self.mesh: Mesh | None = None
        self.vision: VisionTower | None = nnx.data(None)
        # For a QuaRot model: its residual stream is the original model's times this matrix.
        self.rotation: Float[Array, "H H"] | None = nnx.data(None)

    @property
    def dtype(self) -> jnp.dtype:
        """The type that products take, and that the cache holds."""
        return self.embedding.dtype

    @property
    def lm_head(self) -> Matrix:
        return self.embedding if self.head is None else self.head

    @property
    def step_bytes(self) -> int:
        """The size of the weights that a pass reads."""
        return size_in_bytes((self.layers, self.lm_head))

    def digest(self) -> str:
        return model_digest(self.norm)

    def empty_cache(self, pages: int) -> KVCache:
        return KVCache.empty(self.config.heads, len(self._attending), pages, self.dtype)

    @property
    def _attending(self) -> list[DecoderLayer]:
        return [layer for layer in self.layers if isinstance(layer, DecoderLayer)]

    def embed(self, ids: Int[Array, "B T"]) -> Float[Array, "B T H"]:
        return self.embedding.rows(ids)

    def __call__(
        self,
        embeddings: Float[Array, "B T H"],
        at: Placement,
        cache: KVCache,
        taps: Sequence[int],
        states: RowStates | None = None,
    ) -> DecoderOutput:
        """Run a block of tokens. Tap `b` is the residual stream that enters layer `b`, from 0.

        Without `states`, recurrent layers take the block as the start of a text.
        """
        if recurrent := self.config.recurrent:
            if at.visible.mask is not None:
                raise JspecError("Gated DeltaNet layers can verify a chain of drafts, not a tree.")
            if states is None:
                states = RowStates(StatePool.empty(recurrent, 1), jnp.zeros(len(embeddings), int))
        rotary = Rotary.at(at.positions, self.config)
        embeddings = at.without_padding(embeddings)
        output = DecoderOutput(embeddings, (embeddings,) * len(taps), cache, states)
        for indices in self._loops():
            output = self._run(indices, rotary, at, taps, output)
        return output

    def _loops(self) -> list[list[int]]:
        """Group the layers that run as one loop.

        A GPU would wait for the host at every branch of such a loop, so accelerators take none.
        Nor do the native CPU kernels, since a call of one leaves XLA nothing to compile. Nor does
        a hybrid model, whose kinds of layer alternate.
        """
        indices = range(len(self.layers))
        if kernels.current().platform != "cpu" or self.kernels.native or self.config.recurrent:
            return [[index] for index in indices]
        windows, structures = self.config.windows, list(map(layer_loop.structure, self.layers))
        return [list(run) for _, run in groupby(indices, lambda i: (windows[i], structures[i]))]

    def _run(
        self,
        indices: Sequence[int],
        rotary: Rotary,
        at: Placement,
        taps: Sequence[int],
        inputs: DecoderOutput,
    ) -> DecoderOutput:
        first, window = indices[0], self.config.windows[indices[0]]
        own = self.layers[first]
        # Each kind of layer has its own store, which holds no room for the other kind.
        others = sum(type(layer) is not type(own) for layer in self.layers[:first])

        def with_hidden(before: DecoderOutput, index: Any, x: Array) -> DecoderOutput:
            pairs = zip(taps, before.features, strict=True)
            features = tuple(_chosen(index + 1 == tap, x, old) for tap, old in pairs)
            return before._replace(hidden=x, features=features)

        def step(layer: Callable[..., Any], index: Any, before: DecoderOutput) -> DecoderOutput:
            x, cache = layer(before.hidden, rotary, at, before.cache, index - others, window)
            return with_hidden(before, index, x)._replace(cache=cache)

        if isinstance(own, RecurrentLayer):
            assert inputs.states is not None
            x, pool, update = own(inputs.hidden, inputs.states, first - others)
            updates = inputs.updates if update is None else (*inputs.updates, update)
            states = inputs.states._replace(pool=pool)
            return with_hidden(inputs, first, x)._replace(states=states, updates=updates)
        if len(indices) == 1:
            return step(partial(_shared_trace, own), first, inputs)
        layer = layer_loop.by_index([self._attending[index] for index in indices])
        return lax.fori_loop(
            first, first + len(indices), lambda i, x: step(layer(i - first).cached, i, x), inputs
        )

    def logits(self, hidden: Float[Array, "B T H"]) -> Float[Array, "B T V"]:
        return self.lm_head.project(self.norm(hidden))


def with_kernels(models: Tree, chosen: Kernels) -> Tree:
    """Return a pytree of models, ready for these kernels. The argument may then be unusable."""
    if chosen.native:
        models = pack_all(models, skip=VisionTower)  # It runs outside `shard_map`, on XLA.
    for _, node in nnx.iter_graph(models):
        if isinstance(node, Decoder):
            node.kernels = chosen
    return models


def _chosen(first: Array | bool, x: Array, other: Array) -> Array:
    return (x if first else other) if isinstance(first, bool) else jnp.where(first, x, other)


def model_digest(final_norm: RMSNorm) -> str:
    """Identify a model by hashing its final norm, which neither dtype nor quantization changes."""
    return digest([final_norm.scale[...]])


def digest(arrays: Iterable[Array]) -> str:
    data = b"".join(np.asarray(array).astype(jnp.bfloat16).tobytes() for array in arrays)
    return hashlib.sha256(data).hexdigest()[:16]

"""The Llama decoder."""

import hashlib
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from jspec.models.attention import Attention, KVCache, Placement, Rotary
from jspec.models.config import DecoderConfig
from jspec.models.layers import FeedForward, RMSNorm, embed, project


class DecoderLayer(nnx.Module):
    def __init__(self, norm: RMSNorm, attention: Attention, feed_forward: FeedForward):
        self.norm = norm
        self.attention = attention
        self.feed_forward = feed_forward

    @jax.jit  # All layers then share one trace.
    def __call__(
        self, x: Float[Array, "B T H"], rotary: Rotary, at: Placement, cache: KVCache
    ) -> tuple[Float[Array, "B T H"], KVCache]:
        mixed, cache = self.attention(self.norm(x), rotary, partial(cache.attend, at))
        return self.feed_forward(x + mixed), cache


class DecoderOutput(NamedTuple):
    hidden: Float[Array, "B T H"]  # before the final norm
    features: tuple[Float[Array, "B T H"], ...]  # one for each tap
    cache: tuple[KVCache, ...]


class Decoder(nnx.Module):
    def __init__(
        self,
        config: DecoderConfig,
        embedding: Float[Array, "V H"],
        layers: Sequence[DecoderLayer],
        norm: RMSNorm,
        head: Float[Array, "V H"] | None,
    ):
        self.config = config
        self.embedding = nnx.Param(embedding)
        self.layers = nnx.List(layers)
        self.norm = norm
        self.head = None if head is None else nnx.Param(head)

    @property
    def dtype(self) -> jnp.dtype:
        return self.embedding.dtype

    @property
    def head_weight(self) -> Float[Array, "V H"]:
        return (self.embedding if self.head is None else self.head).get_value()

    def digest(self) -> str:
        """Hash a sample of the weights: enough to tell fine-tunes apart, and alike in any dtype."""
        layers = (self.layers[0], self.layers[-1])
        weights = [w for x in layers for w in (x.attention.qkv.weight, x.feed_forward.down.weight)]
        sample = (np.asarray(weight[...])[0].astype(jnp.bfloat16).tobytes() for weight in weights)
        return hashlib.sha256(b"".join(sample)).hexdigest()[:16]

    def empty_cache(self, rows: int, capacity: int) -> tuple[KVCache, ...]:
        return tuple(KVCache.empty(self.config, rows, capacity, self.dtype) for _ in self.layers)

    def embed(self, ids: Int[Array, "B T"]) -> Float[Array, "B T H"]:
        return embed(self.embedding[...], ids)

    def __call__(
        self,
        embeddings: Float[Array, "B T H"],
        at: Placement,
        cache: Sequence[KVCache],
        taps: Sequence[int],
    ) -> DecoderOutput:
        """Run a block of tokens. Tap `b` is the residual stream that enters layer `b`, from 0."""
        rotary = Rotary.at(at.positions, self.config)
        stream, updated = [embeddings], []
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x, layer_cache = layer(stream[-1], rotary, at, layer_cache)
            stream.append(x)
            updated.append(layer_cache)
        return DecoderOutput(stream[-1], tuple(stream[tap] for tap in taps), tuple(updated))

    def logits(self, hidden: Float[Array, "B T H"]) -> Float[Array, "B T V"]:
        return project(self.norm(hidden), self.head_weight)

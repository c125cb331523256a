"""The decoder of every model family, which a config drives."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Float, Int

from jspec.models.attention import Attend, Attention, Memory, Rotary
from jspec.models.buffers import size_in_bytes
from jspec.models.cache import Fused, KVCache, Placement
from jspec.models.config import DecoderConfig
from jspec.models.experts import Experts
from jspec.models.layers import FeedForward, RMSNorm
from jspec.models.matrices import Matrix
from jspec.models.vision import VisionTower


class DecoderLayer(nnx.Module):
    def __init__(self, norm: RMSNorm, attention: Attention, feed_forward: FeedForward | Experts):
        self.norm = norm
        self.attention = attention
        self.feed_forward = feed_forward

    def __call__(
        self, x: Float[Array, "B T H"], rotary: Rotary, attend: Attend[Memory]
    ) -> tuple[Float[Array, "B T H"], Memory]:
        mixed, memory = self.attention(self.norm(x), rotary, attend)
        return self.feed_forward(x + mixed), memory

    @partial(jax.jit, static_argnames="fused")  # All layers then share one trace.
    def cached(
        self, x: Float[Array, "B T H"], rotary: Rotary, at: Placement, cache: KVCache, fused: Fused
    ) -> tuple[Float[Array, "B T H"], KVCache]:
        return self(x, rotary, partial(cache.attend, at, fused=fused))


class DecoderOutput(NamedTuple):
    hidden: Float[Array, "B T H"]  # before the final norm
    features: tuple[Float[Array, "B T H"], ...]  # one for each tap
    cache: tuple[KVCache, ...]


class Decoder(nnx.Module):
    def __init__(
        self,
        config: DecoderConfig,
        embedding: Matrix,
        layers: Sequence[DecoderLayer],
        norm: RMSNorm,
        head: Matrix | None,
    ):
        self.config = config
        self.embedding = nnx.data(embedding)
        self.layers = nnx.List(layers)
        self.norm = norm
        self.head = nnx.data(head)
        self.fused: Fused = None
        self.mesh: Mesh | None = None
        self.vision: VisionTower | None = nnx.data(None)
        # QuaRot's, if the residual stream is that of the plain model times this.
        self.rotation: Float[Array, "H H"] | None = nnx.data(None)

    @property
    def dtype(self) -> jnp.dtype:
        """The type that products take, and that the cache holds."""
        return self.embedding.dtype

    @property
    def output_rows(self) -> Matrix:
        return self.embedding if self.head is None else self.head

    @property
    def step_bytes(self) -> int:
        """The size of the weights that a pass reads."""
        return size_in_bytes((self.layers, self.output_rows))

    def digest(self) -> str:
        return model_digest(self.norm)

    def weights_digest(self) -> str:
        """Hash a few rows, which also tells apart fine-tunes that froze the norms."""
        ends = (self.layers[0].attention, self.layers[-1].attention)
        linears = [x for attention in ends for x in (attention.qkv, attention.out)]
        return digest(linear.matrices[0].rows(jnp.zeros(1, int)) for linear in linears)

    def empty_cache(self, rows: int, capacity: int) -> tuple[KVCache, ...]:
        return tuple(KVCache.empty(self.config, rows, capacity, self.dtype) for _ in self.layers)

    def embed(self, ids: Int[Array, "B T"]) -> Float[Array, "B T H"]:
        return self.embedding.rows(ids)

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
        for layer, window, layer_cache in zip(self.layers, self.config.windows, cache, strict=True):
            x, layer_cache = layer.cached(
                stream[-1], rotary, at.within(window), layer_cache, self.fused
            )
            stream.append(x)
            updated.append(layer_cache)
        return DecoderOutput(stream[-1], tuple(stream[tap] for tap in taps), tuple(updated))

    def logits(self, hidden: Float[Array, "B T H"]) -> Float[Array, "B T V"]:
        return self.output_rows.project(self.norm(hidden))


def model_digest(final_norm: RMSNorm) -> str:
    """The final norm names a model in any dtype, and quantized or not."""
    return digest([final_norm.scale[...]])


def digest(arrays: Iterable[Array]) -> str:
    data = b"".join(np.asarray(array).astype(jnp.bfloat16).tobytes() for array in arrays)
    return hashlib.sha256(data).hexdigest()[:16]

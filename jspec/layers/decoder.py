"""The loop over a model's layers, which every family shares."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.sharding import Mesh
from jaxtyping import Bool, Float, Int

from jspec.layers.attention import Attend
from jspec.layers.config import DecoderConfig
from jspec.layers.linear import RMSNorm
from jspec.layers.vision import Tile, Tower
from jspec.ops import layer_loop
from jspec.ops.attention import Memory, Rotary
from jspec.ops.buffers import size_in_bytes
from jspec.ops.kernels import Kernels
from jspec.ops.matrices import Matrix
from jspec.ops.packed import Tree, pack_all
from jspec.ops.rows import softcapped
from jspec.stores.base import Accepted, Cache, Layout, Placement, Store


class DecoderLayer(nnx.Module):
    """`mixer` has a `MixerConfig` as its `config`, and a method like `Attention.cached`."""

    def __init__(self, norm: RMSNorm, mixer: Any, feed_forward: Any):
        self.norm = norm
        self.mixer = mixer
        self.feed_forward = feed_forward

    def __call__(
        self, x: Float[Array, "B T H"], rotary: Rotary, attend: Attend[Memory]
    ) -> tuple[Float[Array, "B T H"], Memory]:
        """Run with the caller's attention, as heads do."""
        x, memory = self.mixer(x, rotary, attend, residual=x, norm=self.norm)
        return self.feed_forward(x), memory

    def cached(
        self,
        x: Float[Array, "B T H"],
        rotary: Rotary,
        at: Placement,
        store: Store,
        index: Any,
        side: Float[Array, "B T H"] | None = None,
    ) -> tuple[Float[Array, "B T H"], Store, Any]:
        """Run as layer `index` of `store`. Also return what a commit needs, if anything."""
        x, store, pending = self.mixer.cached(x, self.norm, rotary, at, store, index)
        x = self.feed_forward(x)
        return x if side is None else x + side, store, pending


@jax.jit  # Layers of one structure then share a trace.
def _run_layer(layer: DecoderLayer, *inputs: Any) -> tuple[Array, Store, Any]:
    return layer_loop.run_layer(type(layer).cached, layer, *inputs)


class DecoderOutput(NamedTuple):
    hidden: Float[Array, "B T H"]  # before the final norm
    features: tuple[Float[Array, "B T H"], ...]  # one for each tap
    cache: Cache
    pending: Sequence[Sequence[Any]]  # by store and layer

    def committed(self, at: Placement, accepted: Accepted) -> Cache:
        pairs = zip(self.cache, self.pending, strict=True)
        return tuple(store.committed(at, pending, accepted) for store, pending in pairs)


class Decoder(nnx.Module):
    """Embeddings may be wider than the residual stream. The rest is cut into side inputs, one for
    each of the first layers: Gemma's per-layer embeddings, or an image's deepstack features.
    """

    def __init__(
        self,
        config: DecoderConfig,
        embedding: Matrix,
        layers: Sequence[DecoderLayer],
        norm: RMSNorm,
        head: Matrix | None,
        side_embedding: Any = None,
    ):
        self.config = config
        self.embedding = nnx.data(embedding)
        self.layers = nnx.List(layers)
        self.norm = norm
        self.head = nnx.data(head)
        self.side_embedding = nnx.data(side_embedding)
        self.kernels = Kernels(jax.default_backend())
        self.mesh: Mesh | None = None
        self.vision: Tower | None = nnx.data(None)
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

    @property
    def image_width(self) -> int:
        """Of the embeddings of an image's tokens, with their side inputs."""
        return self.config.hidden_size * (1 + (self.vision.side_inputs if self.vision else 0))

    def encode_image(self, tile: Tile) -> Float[np.ndarray, "T E"]:
        assert self.vision is not None
        with self.kernels.outside_shard_map().in_use():
            return self.vision.encode(tile)

    def digest(self) -> str:
        return model_digest(self.norm)

    @property
    def stored_layers(self) -> Counter[Layout]:
        """How many layers each store of the cache has, in its order."""
        mixers = (layer.mixer.config for layer in self.layers)
        return Counter(mixer.layout for mixer in mixers if not mixer.borrows)

    def empty_cache(self, pages: int, slots: int = 1, window_pages: int | None = None) -> Cache:
        """With `window_pages`, sliding layers have that many, and need page tables of their own."""
        return tuple(
            layout.empty(count, (layout.slides and window_pages) or pages, slots, self.dtype)
            for layout, count in self.stored_layers.items()
        )

    def embed(self, ids: Int[Array, "B T"]) -> Float[Array, "B T E"]:
        x = scaled_rows(self.embedding, ids, self.config.embedding_scale)
        if self.side_embedding is None:
            return x
        return jnp.concatenate([x, self.side_embedding(ids, x)], axis=-1)

    def split(self, embeddings: Float[Array, "B T E"]) -> list[Float[Array, "B T *"]]:
        """Return the residual stream, and then the side inputs."""
        cuts = range(self.config.hidden_size, embeddings.shape[-1], self.config.side_width or 1)
        return jnp.split(embeddings, list(cuts), axis=-1)

    def __call__(
        self, embeddings: Float[Array, "B T E"], at: Placement, cache: Cache, taps: Sequence[int]
    ) -> DecoderOutput:
        """Run a block of tokens. Tap `b` is the residual stream that enters layer `b`, from 0."""
        layers = list(self.layers)
        ropes = [layer.mixer.config.rope for layer in layers]
        rotaries = {rope: Rotary.at(at.positions, rope) for rope in dict.fromkeys(ropes)}
        layouts = [layer.mixer.config.layout for layer in layers]
        stores = dict(zip(dict.fromkeys(layouts), cache, strict=True))
        pending: dict[Layout, list[Any]] = {layout: [] for layout in stores}
        stored = [(x.mixer.config.layout, x.mixer.config.borrows) for x in layers]
        x, *sides = self.split(at.without_padding(embeddings))
        features = (x,) * len(taps)

        def tapped(index: Any, x: Array, features: tuple[Array, ...]) -> tuple[Array, ...]:
            pairs = zip(taps, features, strict=True)
            return tuple(_chosen(index + 1 == tap, x, old) for tap, old in pairs)

        def loop(run: range, slot: int, start: Any) -> Any:
            layer = layer_loop.by_index(layers[run.start : run.stop])
            _, borrows = stored[run.start]
            rotary = rotaries[ropes[run.start]]
            own = sides[run.start : run.stop]
            stack = jnp.stack(own) if own else None

            def step(i: Array, carry: Any) -> Any:
                x, store, features = carry
                side = None if stack is None else stack.at[i].get(mode="fill", fill_value=0)
                x, store, _ = layer(i).cached(
                    x, rotary, at, store, slot + (0 if borrows else i), side
                )
                return x, store, tapped(run.start + i, x, features)

            return lax.fori_loop(0, len(run), step, start)

        # A loop cannot hand out what each of its layers leaves for the commit.
        loops = layer_loop.loops if self.config.paged else layer_loop.loops.xla
        for run in loops(layers):
            first = run.start
            layout = layouts[first]
            slot = stored[: first + 1].count((layout, False)) - 1
            if len(run) > 1:
                x, stores[layout], features = loop(run, slot, (x, stores[layout], features))
                continue
            inputs = (
                x,
                rotaries[ropes[first]],
                at,
                stores[layout],
                slot,
                *sides[first : first + 1],
            )
            x, stores[layout], left = _run_layer(layers[first], *inputs)
            pending[layout].append(left)
            features = tapped(first, x, features)
        return DecoderOutput(x, features, tuple(stores.values()), list(pending.values()))

    def uncached(self, ids: Int[Array, "B T"], live: Bool[Array, "B T"]) -> Float[Array, "B T H"]:
        """Run whole rows that are padded on the right, and return the final norm's input."""
        zeros = jnp.zeros(len(ids), jnp.int32)
        at = Placement.chain(zeros[:, None], zeros, ids.shape[1])
        stores = tuple(layout.unstored(self.dtype) for layout in self.stored_layers)
        return self(jnp.where(live[..., None], self.embed(ids), 0), at, stores, ()).hidden

    def logits(self, hidden: Float[Array, "B T H"]) -> Float[Array, "B T V"]:
        return softcapped(self.lm_head.project(self.norm(hidden)), self.config.softcap)


def scaled_rows(table: Matrix, ids: Int[Array, "B T"], scale: float) -> Float[Array, "B T H"]:
    """The scale is rounded to the model's type, as in transformers."""
    rows = table.rows(ids)
    return rows if scale == 1 else rows * float(np.asarray(scale, table.dtype))


def with_kernels(models: Tree, chosen: Kernels) -> Tree:
    """Return a pytree of models, ready for these kernels. The argument may then be unusable."""
    if chosen.cpp:
        models = pack_all(models)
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

"""Building a decoder, and its layers with or without experts."""

import jax
import jax.numpy as jnp
import numpy as np

from jspec.checkpoints.builder import Builder
from jspec.checkpoints.shards import Shards, check_alike
from jspec.errors import JspecError
from jspec.models.config import DecoderConfig, ExpertsConfig
from jspec.models.decoder import Decoder, DecoderLayer
from jspec.models.experts import Experts
from jspec.models.layers import Mlp


def has_own_head(config: DecoderConfig, builder: Builder) -> bool:
    """A stored `lm_head` is used even where the config ties it to the embedding."""
    return not config.tied_head or builder.has_matrix("lm_head")


def build_decoder(config: DecoderConfig, builder: Builder) -> Decoder:
    # The two largest matrices come first, while there is room for their passing copies.
    shape = (config.vocab_size, config.hidden_size)
    own_head = has_own_head(config, builder)
    embedding = builder.table("model.embed_tokens", *shape, multiplied=not own_head)
    head = builder.table("lm_head", *shape) if own_head else None
    layers = [build_layer("model.layers", i, config, builder) for i in range(config.num_layers)]
    norm = builder.norm("model.norm", config.hidden_size, config.norm_eps)
    return Decoder(builder.local(config), embedding, layers, norm, head)


def build_layer(prefix: str, index: int, config: DecoderConfig, builder: Builder) -> DecoderLayer:
    name, experts = f"{prefix}.{index}", config.experts
    return DecoderLayer(
        builder.norm(f"{name}.input_layernorm", config.hidden_size, config.norm_eps),
        builder.attention(name, config, config.hidden_size),
        _experts(name, config, experts, builder)
        if experts and index in experts.layers
        else builder.feed_forward(name, config),
    )


class _OnHost(Shards):
    def place(self, tree: object, axis: int | None = None, rank: int = 2) -> object:
        return tree


def _experts(layer: str, config: DecoderConfig, own: ExpertsConfig, builder: Builder) -> Experts:
    """Each shard gets some of the experts, whole."""
    tensors, shards, hidden, name = (
        builder.tensors,
        builder.shards,
        config.hidden_size,
        f"{layer}.mlp",
    )
    if own.count % shards.count:
        raise JspecError(f"{own.count} experts cannot be shared evenly by {shards.count} devices.")
    on_host = Builder(tensors, builder.dtype, builder.scheme, _OnHost())

    def read(numbers: range) -> Mlp:
        each = [on_host.mlp(f"{name}.experts.{i}", hidden, own.width, False) for i in numbers]
        return jax.tree.map(lambda *x: np.stack(x), *check_alike(each))

    # Rounding decides which experts run, so the router is never given less than it was stored with.
    router = builder.scheme.read(tensors, f"{name}.gate", own.count, hidden, jnp.dtype("float32"))
    bias = None
    if own.sigmoid:
        bias = tensors.read(f"{name}.e_score_correction_bias", own.count).astype(np.float32)
    stacked = shards.stack(own.count, read)
    if jax.process_count() > 1:  # Other processes read the rest.
        tensors.discard(*(x for x in tensors if x.startswith(f"{name}.experts.")))
    norm = builder.norm(f"{layer}.post_attention_layernorm", hidden, config.norm_eps)
    return Experts(own, norm, shards.place(router), shards.place(bias), stacked, shards.count > 1)

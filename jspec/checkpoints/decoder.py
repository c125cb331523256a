"""Building a decoder, and its layers with or without experts."""

from itertools import product

import jax
import numpy as np

from jspec.checkpoints.builder import Builder
from jspec.checkpoints.delta_net import build_delta_net
from jspec.checkpoints.locations import Locations, by_leaf
from jspec.checkpoints.shards import Shards, check_alike
from jspec.errors import JspecError
from jspec.models.config import DecoderConfig, ExpertsConfig
from jspec.models.decoder import Decoder, DecoderLayer
from jspec.models.delta_net import RecurrentLayer
from jspec.models.experts import Experts, SharedExpert
from jspec.models.layers import FeedForward, Mlp


def has_own_head(config: DecoderConfig, builder: Builder) -> bool:
    """A stored `lm_head` is used even where the config ties it to the embedding."""
    return not config.tied_head or builder.has_matrix("lm_head")


def build_decoder(config: DecoderConfig, builder: Builder) -> Decoder:
    # The two largest matrices come first, while there is room for their passing copies.
    shape = (config.vocab_size, config.hidden_size)
    own_head = has_own_head(config, builder)
    embedding = builder.table("model.embed_tokens", *shape, multiplied=config.tied_head)
    head = builder.table("lm_head", *shape) if own_head else None
    recurrent = config.recurrent.layers if config.recurrent else ()
    layers = [
        (_recurrent_layer if i in recurrent else build_layer)("model.layers", i, config, builder)
        for i in range(config.num_layers)
    ]
    norm = builder.stream_norm("model.norm", config)
    return Decoder(builder.local(config), embedding, layers, norm, head)


def build_layer(prefix: str, index: int, config: DecoderConfig, builder: Builder) -> DecoderLayer:
    name = f"{prefix}.{index}"
    return DecoderLayer(
        builder.stream_norm(f"{name}.input_layernorm", config),
        builder.attention(name, config, config.hidden_size),
        _feed_forward(name, index, config, builder),
    )


def _recurrent_layer(
    prefix: str, index: int, config: DecoderConfig, builder: Builder
) -> RecurrentLayer:
    name = f"{prefix}.{index}"
    return RecurrentLayer(
        builder.stream_norm(f"{name}.input_layernorm", config),
        build_delta_net(name, config, builder),
        _feed_forward(name, index, config, builder),
    )


def _feed_forward(
    layer: str, index: int, config: DecoderConfig, builder: Builder
) -> FeedForward | Experts:
    if config.experts and index in config.experts.layers:
        return _experts(layer, config, config.experts, builder)
    return builder.feed_forward(layer, config)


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
    # Of one expert's tensors, by the end of their names. All experts are stored alike.
    inside: Locations = {}

    def read_one(number: int) -> Mlp:
        on_host, prefix = (
            Builder(tensors, builder.dtype, builder.scheme, _OnHost()),
            f"{name}.experts.{number}",
        )
        expert = on_host.mlp(prefix, hidden, own.width, False)
        inside.update(
            {k.removeprefix(prefix): x for k, x in by_leaf(on_host.locations, expert).items()}
        )
        return expert

    def read(numbers: range) -> Mlp:
        return jax.tree.map(lambda *x: np.stack(x), *check_alike(list(map(read_one, numbers))))

    router = builder.router(f"{name}.gate", own.count, hidden)
    bias = builder.vectors({f"{name}.e_score_correction_bias": own.count}) if own.sigmoid else None
    stacks = jax.tree.leaves(stacked := shards.stack(own.count, read))
    for number, (ending, location) in product(range(own.count), inside.items()):
        builder.locations[f"{name}.experts.{number}{ending}"] = location._replace(
            target=[stacks[index] for index in location.target], expert=number
        )
    if jax.process_count() > 1:  # Other processes read the rest.
        tensors.discard_under(f"{name}.experts.")
    norm, shared = builder.stream_norm(f"{layer}.post_attention_layernorm", config), None
    if own.shared_width:
        shared = SharedExpert(
            builder.router(f"{name}.shared_expert_gate", 1, hidden),
            builder.mlp(f"{name}.shared_expert", hidden, own.shared_width, False),
        )
    return Experts(own, norm, router, bias, stacked, shards.count > 1, shared)

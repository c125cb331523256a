"""Building a decoder from its config, and from tensors that have Llama's names.

A family with a kind of layer of its own registers that layer's config with `build_part`.
"""

from dataclasses import replace
from functools import singledispatch
from typing import Any

from jspec.checkpoints.builder import Builder
from jspec.checkpoints.shards import channels
from jspec.layers.attention import Attention, HeadNorms, WholeNorms
from jspec.layers.config import (
    AttentionConfig,
    DecoderConfig,
    ExpertsConfig,
    LayerConfig,
    MlpConfig,
)
from jspec.layers.decoder import Decoder, DecoderLayer
from jspec.layers.experts import Experts, SharedExpert
from jspec.layers.linear import FeedForward, RMSNorm
from jspec.ops.attention import HeadShape


def has_own_head(config: DecoderConfig, builder: Builder) -> bool:
    """A stored `lm_head` is used even where the config ties it to the embedding."""
    return not config.tied_head or builder.has_matrix("lm_head")


def build_decoder(config: DecoderConfig, builder: Builder) -> Decoder:
    # The two largest matrices come first, while there is room for their passing copies.
    shape = (config.vocab_size, config.hidden_size)
    own_head = has_own_head(config, builder)
    embedding = builder.table("model.embed_tokens", *shape, multiplied=config.tied_head)
    head = builder.table("lm_head", *shape) if own_head else None
    sides = config.side_embedding and build_part(config.side_embedding, builder, "model", config)
    layers = build_layers(config, builder, "model.layers")
    norm = stream_norm(builder, "model.norm", config)
    return Decoder(config, embedding, layers, norm, head, sides)


def build_layers(config: DecoderConfig, builder: Builder, prefix: str, first: int = 0) -> list[Any]:
    layers = list(enumerate(config.layers))[first:]
    return [build_part(layer, builder, f"{prefix}.{index}", config) for index, layer in layers]


def stream_norm(builder: Builder, name: str, model: DecoderConfig) -> RMSNorm:
    """Read a norm of the residual stream."""
    return builder.norm(name, model.hidden_size, model.norm_eps, model.norm_offset)


@singledispatch
def build_part(config: object, builder: Builder, layer: str, model: DecoderConfig) -> Any:
    """Build a layer or a part of one, by the type of its config. `layer` starts its names."""
    raise TypeError(f"Nothing builds a {type(config).__name__}.")


@build_part.register
def _(config: LayerConfig, builder: Builder, layer: str, model: DecoderConfig) -> DecoderLayer:
    return DecoderLayer(
        stream_norm(builder, f"{layer}.input_layernorm", model),
        build_part(config.mixer, builder, layer, model),
        build_part(config.feed_forward, builder, layer, model),
    )


@build_part.register(AttentionConfig)
def build_attention(
    config: AttentionConfig, builder: Builder, layer: str, model: DecoderConfig, inputs: int = 0
) -> Attention:
    """Each shard gets some of the heads. `inputs` is by default the model's width."""
    name = f"{layer}.self_attn"
    queries, keys, dim = config.heads
    query_heads, key_heads = builder.shards.heads(queries, keys)
    of_q = channels(query_heads, dim)
    of_k = channels(key_heads, dim)
    query_dim = 2 * dim if config.gated else dim
    sizes = {f"{name}.q_proj": queries * query_dim}
    sizes |= {f"{name}.{x}_proj": keys * dim for x in "kv"}
    picks = dict(zip(sizes, (channels(query_heads, query_dim), of_k, of_k), strict=True))
    width = model.hidden_size
    qkv = builder.linear(sizes, inputs or width, config.qkv_bias, picks)
    out = builder.row_parallel(f"{name}.o_proj", width, queries * dim, config.out_bias, of_q, dim)
    norms: HeadNorms | WholeNorms | None = None
    of_norms = {f"{name}.q_norm": of_q, f"{name}.k_norm": of_k}
    if config.qk_norms == "head":
        norms = HeadNorms(
            *(builder.norm(x, dim, model.norm_eps, model.norm_offset) for x in of_norms)
        )
    elif config.qk_norms == "whole":
        scales = [
            builder.vectors({f"{x}.weight": int(y.max()) + 1}, [y]) for x, y in of_norms.items()
        ]
        counts = tuple(int((x >= 0).sum()) for x in of_norms.values())
        norms = WholeNorms(scales, counts, model.norm_eps, sharded=builder.shards.count > 1)
    local = HeadShape(query_heads.shape[1], key_heads.shape[1], dim)
    sinks = builder.vectors({f"{name}.sinks": queries}, [query_heads]) if config.sinks else None
    return Attention(replace(config, heads=local), qkv, out, norms, sinks)


@build_part.register
def _(config: MlpConfig, builder: Builder, layer: str, model: DecoderConfig) -> FeedForward:
    return FeedForward(
        stream_norm(builder, f"{layer}.post_attention_layernorm", model),
        builder.mlp(f"{layer}.mlp", model.hidden_size, config.width, config.bias),
    )


@build_part.register
def _(config: ExpertsConfig, builder: Builder, layer: str, model: DecoderConfig) -> Experts:
    name = f"{layer}.mlp"
    count = config.count
    shards = builder.shards
    width = model.hidden_size
    router = builder.router(f"{name}.gate", count, width)
    bias = builder.vectors({f"{name}.e_score_correction_bias": count}) if config.sigmoid else None
    stacks = builder.experts(f"{name}.experts", count, width, config.width)
    norm = stream_norm(builder, f"{layer}.post_attention_layernorm", model)
    shared = None
    if config.shared_width:
        shared = SharedExpert(
            builder.router(f"{name}.shared_expert_gate", 1, width),
            builder.mlp(f"{name}.shared_expert", width, config.shared_width, False),
        )
    return Experts(config, norm, router, bias, stacks, shards.count > 1, shared)

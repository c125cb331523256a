"""Gemma 4's text model. Its sliding and its full layers differ in their heads and their RoPE.

The small models add an embedding in each layer, and their last layers borrow keys and values.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Float, Int

from jspec.checkpoints.builder import Builder
from jspec.checkpoints.names import Naming
from jspec.checkpoints.shards import channels
from jspec.errors import JspecError, check_choice, check_number, check_object
from jspec.families.common.assembly import build_part, stream_norm
from jspec.families.common.config import Family, Keys
from jspec.layers.attention import Attention
from jspec.layers.config import (
    AttentionConfig,
    DecoderConfig,
    ExpertsConfig,
    LayerConfig,
    MlpConfig,
)
from jspec.layers.decoder import DecoderLayer
from jspec.layers.experts import Experts
from jspec.layers.linear import Linear, Mlp, RMSNorm
from jspec.ops.attention import Heads, HeadShape, Rotary
from jspec.ops.matrices import Matrix
from jspec.ops.rows import rms_norm
from jspec.stores.base import Placement

FULL = "full_attention"
SLIDING = "sliding_attention"
ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
OTHER_INPUTS = ("vision_tower", "audio_tower", "embed_vision", "embed_audio", "vision_embedder")

States = Float[Array, "B T H"]


@dataclass(frozen=True)
class GemmaAttentionConfig(AttentionConfig):
    values_from_keys: bool = False  # whether `k_proj` gives both


@dataclass(frozen=True)
class GemmaLayerConfig(LayerConfig):
    dense_width: int  # of the MLP, which runs beside any experts


@dataclass(frozen=True)
class PerLayerConfig:
    vocab_size: int
    layers: int


def read(keys: Keys) -> DecoderConfig:
    check_choice("hidden_activation", keys["hidden_activation"], ["gelu_pytorch_tanh"])
    depth = keys.depth
    if keys.get("layer_types") is None:
        keys["layer_types"] = [SLIDING if (index + 1) % 6 else FULL for index in range(depth)]
    kinds = [*keys.layer_types(SLIDING)[:-1], FULL]
    storing = depth - keys.size("num_kv_shared_layers", 0, least=0)
    if storing < 0 or (storing and set(kinds[:storing]) != set(kinds)):
        raise JspecError("num_kv_shared_layers must leave a layer of each type to store keys.")
    each = [_of_layer(keys, index, kind) for index, kind in enumerate(kinds)]
    layers = [_layer(x, kinds[index], index >= storing) for index, x in enumerate(each)]
    side_width = keys.size("hidden_size_per_layer_input", 0, least=0)
    vocab = side_width and keys.size("vocab_size_per_layer_input", least=keys.size("vocab_size"))
    softcap = keys.get("final_logit_softcapping") or 0
    return replace(
        each[-1].decoder(layers),
        embedding_scale=keys.size("hidden_size") ** 0.5,
        softcap=check_number("final_logit_softcapping", softcap, 0) or None,
        side_width=side_width,
        side_embedding=PerLayerConfig(vocab, depth) if side_width else None,
    )


def _of_layer(keys: Keys, index: int, kind: str) -> Keys:
    """transformers now writes the full layers' sizes as `per_layer_config`."""
    ropes = check_object("rope_parameters", keys.get("rope_parameters"))
    rope = ropes if "rope_theta" in ropes else ropes.get(kind, ROPES[kind])
    own: dict[str, Any] = {"rope_parameters": rope}
    if "per_layer_config" in keys:
        listed = check_object("per_layer_config", keys["per_layer_config"]).items()
        found = (x for key, x in listed if str(key).isdecimal() and int(key) == index)
        own |= check_object("Each of per_layer_config", next(found, None))
    elif kind == FULL:
        own["head_dim"] = keys.size("global_head_dim", 512)
        if keys.flag("attention_k_eq_v") and keys.flag("num_global_key_value_heads"):
            own["num_key_value_heads"] = keys["num_global_key_value_heads"]
    return keys.changed(own)


def _layer(keys: Keys, kind: str, borrows: bool) -> GemmaLayerConfig:
    window = keys.size("sliding_window") if kind == SLIDING else None
    usual = keys.attention(keys.flag("attention_bias"), window=window, borrows=borrows)
    both = kind == FULL and keys.flag("attention_k_eq_v")
    attention = GemmaAttentionConfig(**vars(usual), values_from_keys=both)
    width = keys.size("intermediate_size") * (1 + (borrows and keys.flag("use_double_wide_mlp")))
    if not keys.flag("enable_moe_block"):
        return GemmaLayerConfig(attention, MlpConfig(width), width)
    keys["num_experts_per_tok"] = keys.size("top_k_experts")
    experts = keys.experts("moe_intermediate_size", sigmoid=False, normed=True)
    return GemmaLayerConfig(attention, experts, width)


def geglu(x: Float[Array, "*batch 2*I"]) -> Float[Array, "*batch I"]:
    gate, up = jnp.split(x, 2, axis=-1)
    return _gelu(gate) * up


def _gelu(x: Float[Array, "*N X"]) -> Float[Array, "*N X"]:
    """The tanh form, as a sigmoid: `1 + tanh` loses small values, which a norm then magnifies."""
    return x * jax.nn.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


class GemmaAttention(Attention):
    """Each head is normed, and scores are not scaled."""

    config: GemmaAttentionConfig
    q_norm: RMSNorm
    k_norm: RMSNorm | None

    def normed(self, qkv: Float[Array, "B T X"], rotary: Rotary) -> Heads:
        """All heads are normed at once, each by its own scale."""
        queries, keys, dim = self.config.heads
        heads = qkv.reshape(*qkv.shape[:2], -1, dim)
        if self.config.values_from_keys and self.k_norm is not None:
            heads = jnp.concatenate([heads, heads[:, :, queries:]], axis=2)
        scales = [jnp.tile(self.q_norm.scale[...] * dim**0.5, queries)]  # `Heads` divides by that.
        if self.k_norm is not None:
            scales += [jnp.tile(self.k_norm.scale[...], keys), jnp.ones(keys * dim)]
        normed = lax.collapse(rms_norm(heads, jnp.ones(dim), self.q_norm.eps), 2)
        return Heads(normed * jnp.concatenate(scales), rotary, self.config.heads)


class GemmaExperts(Experts):
    """It takes the residual stream, and returns only the mixture."""

    router_scale: Float[Array, " H"]
    expert_scales: Float[Array, " E"]

    def activation(self, x: Float[Array, "M 2*I"]) -> Float[Array, "M I"]:
        return geglu(x)

    def __call__(self, x: States) -> States:
        tokens = x.reshape(-1, width := x.shape[-1])
        routed = rms_norm(tokens, self.router_scale * width**-0.5, self.norm.eps)
        chosen, weights = self.route(self.router_logits(routed))
        weights *= self.expert_scales[chosen]
        return self.mix(self.norm(tokens), chosen, weights).reshape(x.shape)


class GemmaFeedForward(nnx.Module):
    def __init__(self, norms: list[RMSNorm], mlp: Mlp, experts: GemmaExperts | None):
        """The norms come before and after it all, and then after the MLP and after the experts."""
        self.norms = nnx.List(norms)
        self.mlp = mlp
        self.experts = nnx.data(experts)

    def __call__(self, x: States) -> States:
        before, after, *of_parts = self.norms
        y = self.mlp.down(geglu(self.mlp.gate_up(x, norm=before)))
        if self.experts is not None:
            y = of_parts[0](y) + of_parts[1](self.experts(x))
        return x + after(y)


class PerLayerInput(nnx.Module):
    def __init__(self, gate: Linear, projection: Linear, norm: RMSNorm):
        self.gate = gate
        self.projection = projection
        self.norm = norm

    def __call__(self, x: States, side: Float[Array, "B T P"]) -> States:
        return x + self.norm(self.projection(_gelu(self.gate(x)) * side))


class GemmaLayer(DecoderLayer):
    attention_norm: RMSNorm
    per_layer: PerLayerInput | None
    scalar: Float[Array, " 1"]

    def cached(
        self,
        x: States,
        rotary: Rotary,
        at: Placement,
        store: Any,
        index: Any,
        side: Float[Array, "B T P"] | None = None,
    ) -> tuple[States, Any, None]:
        mixer = self.mixer
        heads = mixer.normed(mixer.qkv(x, norm=self.norm), rotary)
        mixed, store = store.attend_heads(index, at, mixer.config.window, heads)
        x = self.feed_forward(x + self.attention_norm(mixer.out(mixed)))
        if self.per_layer is not None:
            assert side is not None
            x = self.per_layer(x, side)
        return x * self.scalar, store, None


class PerLayerEmbedding(nnx.Module):
    def __init__(self, table: Matrix, projection: Linear, norm: RMSNorm):
        self.table = nnx.data(table)
        self.projection = projection
        self.norm = norm

    def __call__(self, ids: Int[Array, "B T"], x: States) -> Float[Array, "B T L*P"]:
        width = len(self.norm.scale[...])
        projected = (self.projection(x) * x.shape[-1] ** -0.5).reshape(*ids.shape, -1, width)
        return (
            lax.collapse(self.norm(projected), 2) + self.table.rows(ids) * width**0.5
        ) * 0.5**0.5


@build_part.register
def _(config: PerLayerConfig, builder: Builder, name: str, model: DecoderConfig) -> Any:
    width = config.layers * model.side_width
    return PerLayerEmbedding(
        builder.table(f"{name}.embed_tokens_per_layer", config.vocab_size, width, multiplied=False),
        builder.linear({f"{name}.per_layer_model_projection": width}, model.hidden_size),
        builder.norm(f"{name}.per_layer_projection_norm", model.side_width, model.norm_eps),
    )


@build_part.register
def _(config: GemmaAttentionConfig, builder: Builder, layer: str, model: DecoderConfig) -> Any:
    name = f"{layer}.self_attn"
    queries, keys, dim = config.heads
    query_heads, key_heads = builder.shards.heads(queries, keys)
    own = "" if config.borrows else "k" if config.values_from_keys else "kv"
    sizes = {f"{name}.q_proj": queries * dim} | {f"{name}.{x}_proj": keys * dim for x in own}
    picks = dict.fromkeys(sizes, channels(key_heads, dim))
    of_q = picks[f"{name}.q_proj"] = channels(query_heads, dim)
    width = model.hidden_size
    attention = GemmaAttention(
        replace(config, heads=HeadShape(query_heads.shape[1], key_heads.shape[1], dim)),
        builder.linear(sizes, width, config.qkv_bias, picks),
        builder.row_parallel(f"{name}.o_proj", width, queries * dim, config.out_bias, of_q, dim),
        None,
    )
    attention.q_norm = builder.norm(f"{name}.q_norm", dim, model.norm_eps)
    attention.k_norm = builder.norm(f"{name}.k_norm", dim, model.norm_eps) if own else None
    return attention


@build_part.register
def _(config: GemmaLayerConfig, builder: Builder, layer: str, model: DecoderConfig) -> GemmaLayer:
    width = model.hidden_size

    def norm(name: str) -> RMSNorm:
        return stream_norm(builder, f"{layer}.{name}", model)

    norms = [norm(f"{x}_feedforward_layernorm") for x in ("pre", "post")]
    experts = None
    if isinstance(shape := config.feed_forward, ExpertsConfig):
        norms += [norm(f"post_feedforward_layernorm_{x}") for x in (1, 2)]
        experts = GemmaExperts(
            shape,
            norm("pre_feedforward_layernorm_2"),
            builder.router(f"{layer}.router.proj", shape.count, width),
            None,
            builder.experts(f"{layer}.experts", shape.count, width, shape.width),
            builder.shards.count > 1,
        )
        experts.router_scale = nnx.data(builder.vectors({f"{layer}.router.scale": width}))
        scales = builder.vectors({f"{layer}.router.per_expert_scale": shape.count})
        experts.expert_scales = nnx.data(scales)
    mlp = builder.mlp(f"{layer}.mlp", width, config.dense_width, False)
    mixer = build_part(config.mixer, builder, layer, model)
    built = GemmaLayer(norm("input_layernorm"), mixer, GemmaFeedForward(norms, mlp, experts))
    built.attention_norm = norm("post_attention_layernorm")
    built.scalar = nnx.data(builder.vectors({f"{layer}.layer_scalar": 1}))
    built.per_layer = nnx.data(None)
    if model.side_width:
        built.per_layer = PerLayerInput(
            builder.linear({f"{layer}.per_layer_input_gate": model.side_width}, width),
            builder.linear({f"{layer}.per_layer_projection": width}, model.side_width),
            norm("post_per_layer_input_norm"),
        )
    return built


FAMILY = Family(
    read,
    defaults={
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 2**17,
        "tie_word_embeddings": True,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 2**18,
    },
    naming=Naming(unused=tuple(f"model.{name}." for name in OTHER_INPUTS)),
)

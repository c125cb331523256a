"""Qwen3.5: Gated DeltaNet layers, with gated attention in every fourth.

Its norms scale by 1 + w. Its tower is Qwen3-VL's, without deepstack features.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jspec.checkpoints.builder import Builder
from jspec.checkpoints.shards import Picks, channels
from jspec.errors import JspecError
from jspec.families import qwen3_vl
from jspec.families.common.assembly import build_part
from jspec.families.common.config import Family, Keys
from jspec.layers.config import DecoderConfig, ExpertsConfig, LayerConfig, MlpConfig
from jspec.layers.delta_net import DeltaNet, DeltaNetConfig


def read(keys: Keys) -> DecoderConfig:
    return hybrid(keys, [keys.mlp()] * keys.depth)


def hybrid(
    keys: Keys, feed_forwards: Sequence[MlpConfig | ExpertsConfig], interleaved: bool = False
) -> DecoderConfig:
    if not interleaved:  # Qwen3-Next reads no images.
        keys = qwen3_vl.interleave(keys, (11, 11, 10))
    attention = keys.attention(bias=keys.flag("attention_bias"), qk_norms="head", gated=True)
    if keys.get("layer_types") is None:
        step = keys.size("full_attention_interval")
        attends = [(index + 1) % step == 0 for index in range(keys.depth)]
    else:
        attends = [x == "full_attention" for x in keys.layer_types("linear_attention")]
    if not any(attends):
        raise JspecError("A model with no full_attention layer is not supported.")
    delta_net = _delta_net(keys, interleaved)
    pairs = zip(attends, feed_forwards, strict=True)
    return keys.decoder([LayerConfig(attention if x else delta_net, y) for x, y in pairs], 1.0)


def _delta_net(keys: Keys, interleaved: bool) -> DeltaNetConfig:
    key_heads = keys.size("linear_num_key_heads")
    value_heads = keys.size("linear_num_value_heads")
    if value_heads % key_heads:
        raise JspecError(
            f"linear_num_key_heads ({key_heads}) must divide the {value_heads} value heads."
        )
    return DeltaNetConfig(
        key_heads,
        value_heads,
        key_dim=keys.size("linear_key_head_dim"),
        value_dim=keys.size("linear_value_head_dim"),
        kernel_size=keys.size("linear_conv_kernel_dim", least=2),
        interleaved=interleaved,
    )


@build_part.register
def _(config: DeltaNetConfig, builder: Builder, layer: str, model: DecoderConfig) -> DeltaNet:
    """Each shard gets some key heads, with their value heads."""
    name = f"{layer}.linear_attn"
    heads = builder.shards.even(config.key_heads)
    keys = config.key_heads * config.key_dim
    values = config.value_heads * config.value_dim
    of_heads = channels(heads, config.value_heads // config.key_heads)
    of_keys = channels(heads, config.key_dim)
    of_values = channels(of_heads, config.value_dim)
    of_qkv = np.hstack([of_keys, _after(keys, of_keys), _after(2 * keys, of_values)])
    if config.interleaved:
        whole = {"qkvz": config.channels + values, "ba": 2 * config.value_heads}
        parts = {x: (size, channels(heads, size // config.key_heads)) for x, size in whole.items()}
    else:
        parts = {"qkv": (config.channels, of_qkv), "z": (values, of_values)}
        parts |= dict.fromkeys("ba", (config.value_heads, of_heads))
    sizes = {f"{name}.in_proj_{x}": size for x, (size, _) in parts.items()}
    picks = {f"{name}.in_proj_{x}": rows for x, (_, rows) in parts.items()}
    width = model.hidden_size
    return DeltaNet(
        replace(config, key_heads=heads.shape[1], value_heads=of_heads.shape[1]),
        builder.linear(sizes, width, picks=picks),
        builder.filters(f"{name}.conv1d.weight", config.channels, config.kernel_size, of_qkv),
        builder.vectors({f"{name}.A_log": config.value_heads}, [of_heads]),
        builder.vectors({f"{name}.dt_bias": config.value_heads}, [of_heads]),
        # Of all the model's norms, only this one scales by w and not by 1 + w.
        builder.norm(f"{name}.norm", config.value_dim, model.norm_eps),
        builder.row_parallel(f"{name}.out_proj", width, values, False, of_values, config.value_dim),
    )


def _after(first: int, picks: Picks) -> Picks:
    return np.where(picks < 0, -1, first + picks)


def vision(written: Mapping[str, Any]) -> qwen3_vl.VisionConfig | None:
    if not written.get("vision_config"):
        return None
    return qwen3_vl.VisionConfig.read(written, token=248056, deepstack=False)


FAMILY = Family(
    read,
    defaults={
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    },
    partial_rope=True,
    vision=vision,
    tokenizer="Qwen3_5Tokenizer",
    overrules_tokenizer=("qwen3_5",),
)

"""Qwen3 with a mixture of experts in some or all of its layers."""

from jspec.errors import JspecError
from jspec.families import qwen2, qwen3
from jspec.families.common.config import Family, Keys
from jspec.layers.config import DecoderConfig, ExpertsConfig, LayerConfig, MlpConfig


def read(keys: Keys) -> DecoderConfig:
    attention = keys.attention(bias=keys.flag("attention_bias"), qk_norms="head")
    config = keys.decoder([LayerConfig(attention, x) for x in feed_forwards(keys)])
    keys["max_window_layers"] = 0  # This family has no such key.
    return qwen2.with_windows(config, keys)


def feed_forwards(keys: Keys, shared_width: int = 0) -> list[MlpConfig | ExpertsConfig]:
    normed = keys.flag("norm_topk_prob")
    experts = keys.experts(
        "moe_intermediate_size", sigmoid=False, normed=normed, shared_width=shared_width
    )
    step = keys.size("decoder_sparse_step", 1)
    dense = keys.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        raise JspecError(f"mlp_only_layers must be a list, not {dense!r}.")
    return [keys.mlp() if (i + 1) % step or i in dense else experts for i in range(keys.depth)]


FAMILY = Family(
    read,
    defaults={
        **qwen2.DEFAULTS,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    tokenizer=qwen2.TOKENIZER,
    published_heads={
        "qwen3-30b-a3b": "AngelSlim/Qwen3-a3B_eagle3",  # in AngelSlim's README
        "qwen3-235b-a22b": "lmsys/Qwen3-235B-A22B-EAGLE3",  # by the SGLang team
    },
    small_models=qwen3.FAMILY.small_models,
)

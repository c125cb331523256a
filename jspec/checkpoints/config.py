"""Reading transformers' `config.json`.

transformers' own config classes import torch wherever it is installed, which would add seconds to
every start. The defaults here are those of its classes.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from jspec.checkpoints.rope import read_rope, rope_settings
from jspec.errors import JspecError, check_choice, check_int, check_number, check_object
from jspec.models.config import DecoderConfig, ExpertsConfig, RecurrentConfig

_QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_HYBRID = {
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
}
_HYBRID_MOE = _HYBRID | {
    "num_key_value_heads": 2,
    "intermediate_size": 5632,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "norm_topk_prob": True,
}
DUAL_CHUNKS = "dual_chunk_attention_config"
HYBRIDS = ("qwen3_5", "qwen3_5_moe", "qwen3_next")
TEXT_ONLY = {"qwen3_5_text": "qwen3_5", "qwen3_5_moe_text": "qwen3_5_moe"}
# model_type -> the values of absent keys
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 2**17, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "qwen3_moe": {
        **_QWEN,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    "qwen3_5": _HYBRID,
    "qwen3_5_moe": _HYBRID_MOE | {"num_experts": 256, "num_experts_per_tok": 8},
    "qwen3_next": _HYBRID_MOE | {"num_experts": 512, "num_experts_per_tok": 10},
    "minimax_m2": {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 196608,
        "rope_theta": 5e6,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    },
    "qwen2_5_vl": {
        **_QWEN,
        "num_key_value_heads": 8,
        "max_window_layers": 80,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    },
}
QK_NORMS: dict[str, Literal["head", "whole"]] = {
    **dict.fromkeys(("qwen3", "qwen3_moe", *HYBRIDS), "head"),
    "minimax_m2": "whole",
}


def model_config(written: Mapping[str, Any], length: int | None = None) -> DecoderConfig:
    """Read a whole model's config. Any head may use partial RoPE, but only some models do.

    `length` is the context that the user asked for.
    """
    if "transformer_layer_config" in written or "draft_vocab_size" in written:
        raise JspecError("This is a draft head, not a model; pass it as the drafter.")
    classes = str(written.get("architectures"))
    if name := re.search(r"\w*(Classification|QuestionAnswering|Reward)\w*", classes):
        raise JspecError(f"A {name[0]} scores text, and has no LM head to generate with.")
    if text := check_object("text_config", written.get("text_config")):
        rope = rope_settings(text, written)
        tied = written.get("tie_word_embeddings") or text.get("tie_word_embeddings")
        written = {**text, "model_type": written.get("model_type"), "tie_word_embeddings": tied}
        written |= {"rope_parameters": rope, "rope_scaling": None}
    if written.get("is_causal") is False or written.get("use_bidirectional_attention"):
        raise JspecError("Bidirectional attention (is_causal: false) is not supported.")
    if written.get("logit_scale") not in (None, 1):  # vLLM applies it, and transformers does not.
        raise JspecError("A logit_scale other than 1 is not supported.")
    config = decoder_config(written, length)
    if chunks := check_object(DUAL_CHUNKS, written.get(DUAL_CHUNKS)):  # It is plain within a chunk.
        plain = _size(chunks, "chunk_size") - _size(chunks, "local_size", 0, least=0)
        config = replace(config, max_positions=min(config.max_positions, plain))
    whole = 2 * len(config.rope_frequencies) == config.head_dim
    if not whole and config.family not in ("minimax_m2", *HYBRIDS):
        raise JspecError("A partial_rotary_factor other than 1 is not supported.")
    return config


def decoder_config(written: Mapping[str, Any], length: int | None = None) -> DecoderConfig:
    family = written.get("model_type")
    family = TEXT_ONLY.get(str(family), family)
    if not isinstance(family, str) or family not in DEFAULTS:
        known = ", ".join(DEFAULTS)
        raise JspecError(
            f"The architecture (model_type) {family!r} is not supported, only {known}."
        )
    raw = DEFAULTS[family] | dict(written)
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        raise JspecError(f"hidden_act {raw['hidden_act']!r} is not supported, only 'silu'.")
    hidden, heads = _size(raw, "hidden_size"), _size(raw, "num_attention_heads")
    kv_heads = _size(raw, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise JspecError(f"num_key_value_heads ({kv_heads}) must divide the {heads} query heads.")
    head_dim, layers = _size(raw, "head_dim", hidden // heads), _size(raw, "num_hidden_layers")
    if family == "minimax_m2" and raw.get("rotary_dim"):
        raw.setdefault("partial_rotary_factor", _size(raw, "rotary_dim") / head_dim)
    if family == "qwen2_5_vl":
        raw["rope_parameters"] = {"mrope_section": [16, 24, 24]} | rope_settings(raw)
        raw["rope_scaling"] = None
    if hybrid := family in HYBRIDS:  # In text, all the axes of M-RoPE have the same position.
        raw |= {"rope_parameters": rope_settings(raw) | {"mrope_section": None}}
        raw |= {"rope_scaling": None, "use_sliding_window": False}
    rope = read_rope(raw, head_dim, _size(raw, "max_position_embeddings"), length)
    attention_bias = family in ("llama", "qwen3", "qwen3_moe", *HYBRIDS) and bool(
        raw.get("attention_bias")
    )
    return DecoderConfig(
        family=family,
        vocab_size=_size(raw, "vocab_size"),
        hidden_size=hidden,
        intermediate_size=_size(raw, "intermediate_size"),
        num_layers=layers,
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=check_number("rms_norm_eps", raw.get("rms_norm_eps", 1e-6), 0),
        max_positions=rope.max_positions,
        rope_frequencies=rope.frequencies,
        rope_scale=rope.scale,
        rope_sections=rope.sections,
        windows=_windows(raw, family, layers),
        qkv_bias=attention_bias or family in ("qwen2", "qwen2_5_vl"),
        out_bias=attention_bias,
        mlp_bias=family == "llama" and bool(raw.get("mlp_bias")),
        qk_norms=QK_NORMS.get(family),
        tied_head=bool(raw.get("tie_word_embeddings")),
        experts=_experts(raw, family, layers) if "num_experts" in DEFAULTS[family] else None,
        recurrent=_recurrent(raw, family, layers) if hybrid else None,
        gated_attention=hybrid,
        norm_offset=float(hybrid),
    )


def _recurrent(raw: Mapping[str, Any], family: str, layers: int) -> RecurrentConfig | None:
    if raw.get("layer_types") is None:
        step = _size(raw, "full_attention_interval")
        own = tuple(i for i in range(layers) if (i + 1) % step)
    else:
        kinds = _layer_types(raw, layers, "linear_attention")
        own = tuple(i for i, kind in enumerate(kinds) if kind == "linear_attention")
    if len(own) == layers:
        raise JspecError("A model with no full_attention layer is not supported.")
    keys, values = (_size(raw, f"linear_num_{x}_heads") for x in ("key", "value"))
    if values % keys:
        raise JspecError(f"linear_num_key_heads ({keys}) must divide the {values} value heads.")
    key_dim, value_dim = (_size(raw, f"linear_{x}_head_dim") for x in ("key", "value"))
    kernel, interleaved = _size(raw, "linear_conv_kernel_dim", least=2), family == "qwen3_next"
    config = RecurrentConfig(own, keys, values, key_dim, value_dim, kernel, interleaved)
    return config if own else None


def _experts(raw: Mapping[str, Any], family: str, layers: int) -> ExpertsConfig:
    count = _size(raw, "num_local_experts" if raw.get("num_local_experts") else "num_experts")
    active = check_int("num_experts_per_tok", raw["num_experts_per_tok"], 1, count)
    if family == "minimax_m2":
        width = _size(raw, "intermediate_size")
        return ExpertsConfig(count, active, width, tuple(range(layers)), sigmoid=True, normed=True)
    step, plain = _size(raw, "decoder_sparse_step", 1), raw.get("mlp_only_layers") or []
    if not isinstance(plain, list):
        raise JspecError(f"mlp_only_layers must be a list, not {plain!r}.")
    sparse = tuple(i for i in range(step - 1, layers, step) if i not in plain)
    width, normed = _size(raw, "moe_intermediate_size"), bool(raw.get("norm_topk_prob"))
    shared = _size(raw, "shared_expert_intermediate_size") if family in HYBRIDS else 0
    normed = normed or family == "qwen3_5_moe"  # It has no such setting.
    return ExpertsConfig(count, active, width, sparse, False, normed, shared)


def or_assumed(raw: Mapping[str, Any], assumed: list[str], key: str, default: Any) -> Any:
    """Return a key's value, or else the default, which is then noted in `assumed`."""
    if raw.get(key) is None:
        assumed.append(f"{key} is absent: {str(default).lower()}")
    return default if raw.get(key) is None else raw[key]


def _size(raw: Mapping[str, Any], key: str, default: int | None = None, least: int = 1) -> int:
    return check_int(key, default if raw.get(key) is None else raw[key], least)


def _windows(raw: Mapping[str, Any], family: str, layers: int) -> tuple[int | None, ...]:
    """Qwen's configs name a window even when they do not use it."""
    used = family == "mistral" or (family.startswith("qwen") and raw.get("use_sliding_window"))
    if not used or raw["sliding_window"] is None:
        return (None,) * layers
    if raw.get("layer_types") is not None:
        return listed_windows(raw, layers)
    first = 0 if family in ("mistral", "qwen3_moe") else _size(raw, "max_window_layers", least=0)
    return tuple(_size(raw, "sliding_window") if i >= first else None for i in range(layers))


def listed_windows(raw: Mapping[str, Any], layers: int) -> tuple[int | None, ...]:
    kinds = _layer_types(raw, layers, "sliding_attention")
    return tuple(None if x == "full_attention" else _size(raw, "sliding_window") for x in kinds)


def _layer_types(raw: Mapping[str, Any], layers: int, other: str) -> list[str]:
    kinds = raw["layer_types"]
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise JspecError(f"layer_types must list {layers} layers, not {kinds!r}.")
    return [check_choice("Each of layer_types", x, ("full_attention", other)) for x in kinds]

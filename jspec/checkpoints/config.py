"""Reading transformers' `config.json`.

transformers' own config classes import torch wherever it is installed, which would add seconds to
every start. The defaults here are those of its `LlamaConfig`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jspec.errors import JspecError, check_int, check_number
from jspec.models.config import DecoderConfig


def decoder_config(raw: Mapping[str, Any]) -> DecoderConfig:
    if raw.get("model_type") != "llama":
        raise JspecError(f"model_type {raw.get('model_type')!r} is not supported, only 'llama'.")
    if raw.get("hidden_act", "silu") != "silu":
        raise JspecError(f"hidden_act {raw['hidden_act']!r} is not supported, only 'silu'.")
    refuse_quantized(raw)

    def size(key: str, default: int | None = None) -> int:
        return check_int(f"{key} in config.json", default if raw.get(key) is None else raw[key], 1)

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    head_dim = size("head_dim", hidden // heads)
    return DecoderConfig(
        vocab_size=size("vocab_size"),
        hidden_size=hidden,
        intermediate_size=size("intermediate_size"),
        num_layers=size("num_hidden_layers"),
        num_heads=heads,
        num_kv_heads=size("num_key_value_heads", heads),
        head_dim=head_dim,
        norm_eps=check_number("rms_norm_eps in config.json", raw.get("rms_norm_eps", 1e-6), 0),
        max_positions=size("max_position_embeddings", 2048),
        rope_frequencies=rope_frequencies(raw, head_dim),
        attention_bias=bool(raw.get("attention_bias")),
        mlp_bias=bool(raw.get("mlp_bias")),
        tied_head=bool(raw.get("tie_word_embeddings")),
    )


def refuse_quantized(raw: Mapping[str, Any]) -> None:
    if raw.get("quantization_config"):
        raise JspecError("Quantized checkpoints are not supported; use the unquantized one.")


def rope_frequencies(raw: Mapping[str, Any], head_dim: int) -> tuple[float, ...]:
    """Read rotary settings, flat (`rope_theta`, `rope_scaling`) or under `rope_parameters`."""
    rope = {key: raw[key] for key in ("rope_theta", "partial_rotary_factor") if raw.get(key)}
    for key in ("rope_parameters", "rope_scaling"):
        if not isinstance(nested := raw.get(key) or {}, dict):
            raise JspecError(f"{key} in config.json must be an object, not {nested!r}.")
        rope |= nested

    def number(key: str, default: float | None = None) -> float:
        return check_number(f"{key} in config.json", rope.get(key, default), 0, above=True)

    if number("partial_rotary_factor", 1.0) != 1.0:
        raise JspecError("A partial_rotary_factor other than 1 is not supported.")
    frequencies = number("rope_theta", 10000.0) ** -(np.arange(0, head_dim, 2) / head_dim)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "linear":
        frequencies /= number("factor")
    elif kind == "llama3":
        # Channels that turn often within the original context stay; slow ones are stretched.
        turns = number("original_max_position_embeddings") * frequencies / (2 * np.pi)
        band = [number("low_freq_factor"), number("high_freq_factor")]
        frequencies *= np.interp(turns, band, [1 / number("factor"), 1.0])
    elif kind != "default":
        raise JspecError(f"RoPE type {kind!r} is not supported, only default, linear and llama3.")
    return tuple(frequencies.tolist())

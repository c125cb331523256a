"""Reading a head's config.

A misread config raises no error and only lowers acceptance, so each assumed default is recorded.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jspec.drafters.config import HeadConfig
from jspec.drafters.formats.block import block_config
from jspec.drafters.formats.keys import (
    MODEL_DEPTH,
    or_assumed,
    refuse_unsupported,
    with_common_keys,
)
from jspec.drafters.formats.layouts import HeadLayout
from jspec.drafters.formats.overrides import with_rope
from jspec.drafters.formats.taps import TAPS, TARGET_LAYERS, read_taps
from jspec.errors import JspecError, check_choice, check_flag, check_int, check_object
from jspec.families import decoder_config
from jspec.families.common.config import Keys
from jspec.families.common.rope import DEFAULT_THETA
from jspec.layers.config import DecoderConfig, LayerConfig, MlpConfig

FORMAT_VERSION = 1
LAYER = "layers.0"


def head_config(
    written: Mapping[str, Any],
    layout: HeadLayout,
    verifier: DecoderConfig,
    tensors: Container[str] = (),
    overrides: Mapping[str, Any] | None = None,
) -> tuple[HeadConfig, list[str]]:
    """Return the config, and the assumptions made. `tensors` has names from `common_name`."""
    if (
        check_int("jspec_format_version", written.get("jspec_format_version", 1), 1)
        > FORMAT_VERSION
    ):
        raise JspecError("The drafter was saved by a later jspec; upgrade jspec.")
    written = with_common_keys(written)
    raw = {**written, **(overrides or {})}
    assumed: list[str] = []
    value = partial(or_assumed, raw, assumed)

    def shown_by(tensor: str, *keys: str) -> bool:
        """Return whether the config enables a feature, or the checkpoint has its tensor."""
        asked = any(raw.get(key) for key in keys)
        if tensor in tensors and not asked:
            assumed.append(f"{keys[0]} is not set, but {tensor} exists: true")
        return asked or tensor in tensors

    layer = _layer_config(written, layout, verifier, tensors, overrides or {}, assumed)
    width = raw.get("target_hidden_size") or layer.hidden_size
    if (width, layer.vocab_size) != (verifier.hidden_size, verifier.vocab_size):
        raise JspecError(
            f"This head is for another model, of width {width} with {layer.vocab_size} tokens; "
            f"this one has {verifier.hidden_size} and {verifier.vocab_size}. Use its own head, or "
            "the ngram drafter."
        )
    _check_depth(raw, verifier.num_layers)
    if layout.block:
        return block_config(raw, layout, layer, verifier, tensors, assumed), assumed
    final = (verifier.num_layers,)
    if not layout.eagle3:
        bias = shown_by("fc.bias", "fusion_bias" if layout.nested else "bias")
        return HeadConfig("eagle1", layer, final, True, width, layer.vocab_size, bias), assumed

    if "layers.1.hidden_norm.weight" in tensors:
        raise JspecError(
            "An EAGLE-3 head whose later layers read the embedding too is not supported; use one "
            "of a single layer."
        )
    uses_taps = check_object("eagle_config", raw.get("eagle_config")).get("use_aux_hidden_state")
    size = value("draft_vocab_size", layer.vocab_size)
    config = HeadConfig(
        "eagle3",
        layer,
        taps=final if uses_taps is False else read_taps(raw, verifier.num_layers, assumed),
        reads_final_state=uses_taps is False,
        verifier_hidden_size=width,
        draft_vocab_size=check_int("draft_vocab_size", size, 1, layer.vocab_size),
        fc_bias="fc.bias" in tensors,
        # If a speculators config lacks this key, vLLM assumes true, and speculators itself false.
        norm_before_residual=check_flag(
            "norm_before_residual", value("norm_before_residual", layout.nested)
        ),
        norm_before_fc=shown_by("input_norm.weight", "norm_before_fc"),
        fc_norm=shown_by("fc_norm.0.weight", "fc_norm", "use_aux_norm"),
        norm_output=check_flag("norm_output", value("norm_output", False)),
    )
    if config.fc_norm and config.norm_before_fc:
        raise JspecError("A head has fc_norm or norm_before_fc, but this one has both.")
    if config.reads_final_state and TAPS in (overrides or {}):
        raise JspecError(f"This head reads the model's final state, so it takes no {TAPS}.")
    return config, assumed


def _check_depth(raw: Mapping[str, Any], depth: int) -> None:
    ids = raw.get(TARGET_LAYERS)
    taps = len(ids) if isinstance(ids, list) else None  # Some makers count these under that key.
    if (made_for := raw.get(MODEL_DEPTH)) not in (None, depth, taps):
        raise JspecError(
            f"This head is for another model, of {made_for!r:.20} layers; this one has {depth}."
        )


def _layer_config(
    written: Mapping[str, Any],
    layout: HeadLayout,
    verifier: DecoderConfig,
    tensors: Container[str],
    overrides: Mapping[str, Any],
    assumed: list[str],
) -> DecoderConfig:
    if layout.nested:
        nested = check_object("transformer_layer_config", written.get("transformer_layer_config"))
        raw = {"model_type": "qwen3" if layout.block else "llama", **nested}
        check_choice("The layer's model_type", raw["model_type"], ["llama", "qwen3"])
    elif layout.block:  # Its layers are Qwen3's, whatever the verifier's are.
        raw = {**written, "model_type": "qwen3"}
    else:  # The layer is a plain Llama one, whatever the config copied from the verifier's.
        raw = {**written, "model_type": "llama", "attention_bias": False, "mlp_bias": False}
        if layout.eagle3 and "layers.1.post_attention_layernorm.weight" not in tensors:
            raw["num_hidden_layers"] = 1
    refuse_unsupported({**written, **raw})
    raw = _without_copied_rope(with_rope(raw, overrides), layout, verifier, assumed)
    layer = decoder_config(raw | {"use_sliding_window": False})

    if raw["rope_parameters"].get("rope_theta") is None:
        assumed.append(f"rope_theta is absent: {DEFAULT_THETA:g}")
    defaults = {
        "num_key_value_heads": layer.attention.heads.keys,
        "head_dim": layer.attention.heads.dim,
        "rms_norm_eps": layer.norm_eps,
    }
    assumed += [f"{key} is absent: {x:g}" for key, x in defaults.items() if raw.get(key) is None]
    # Some configs list the types of all the verifier's layers. A plain Llama layer ignores those.
    kinds = raw.get("layer_types")
    windows: Sequence[int | None] = layer.windows
    if isinstance(kinds, list) and (
        layout.nested or layout.block or len(kinds) == layer.num_layers
    ):
        listed = raw | {"layer_types": kinds[: layer.num_layers]}
        listed["sliding_window"] = written.get("swa_window_size") or raw.get("sliding_window")
        windows = Keys(listed | {"num_hidden_layers": layer.num_layers}, layer.family).windows()
    neox = {**written, **raw}.get("is_neox_style")

    def has(tensor: str) -> bool:
        return f"{LAYER}.{tensor}" in tensors

    read = layer.attention
    attention = replace(
        read,
        qkv_bias=read.qkv_bias or bool(raw.get("qkv_bias")) or has("self_attn.q_proj.bias"),
        out_bias=read.out_bias or has("self_attn.o_proj.bias"),
        qk_norms="head" if has("self_attn.q_norm.weight") else read.qk_norms,
        rope_interleaved=neox is not None and not check_flag("is_neox_style", neox),
    )
    mlp = layer.feed_forward
    mlp = MlpConfig(mlp.width, bias=True) if has("mlp.down_proj.bias") else mlp
    layers = (LayerConfig(replace(attention, window=window), mlp) for window in windows)
    return replace(layer, layers=tuple(layers))


def _without_copied_rope(
    raw: Mapping[str, Any], layout: HeadLayout, verifier: DecoderConfig, assumed: list[str]
) -> dict[str, Any]:
    """Drop the RoPE settings that a head's config copies from its model's, to no effect."""
    rope = dict(raw["rope_parameters"])
    if (
        layout.block or not verifier.attention.rope.sections
    ):  # Every axis of M-RoPE has the same position.
        rope.pop("mrope_section", None)
        rope.pop("mrope_interleaved", None)
    elif verifier.attention.rope.interleaved:  # transformers interleaves without being told.
        rope.setdefault("mrope_interleaved", True)
    if not layout.block and layout is not HeadLayout.EAGLE3_DEEPSPEC:
        return {**raw, "rope_parameters": rope}
    if rope.pop("partial_rotary_factor", None) not in (None, 1):
        assumed.append("partial_rotary_factor is ignored, as in the makers' code")
    return {**raw, "rope_parameters": rope, "partial_rotary_factor": None}

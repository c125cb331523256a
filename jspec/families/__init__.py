"""Model families. One file holds a family's config keys, tensor names and assembly."""

import importlib
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jspec.errors import JspecError, check_object
from jspec.families.common.config import Family, Keys
from jspec.families.common.rope import rope_settings
from jspec.layers.config import DecoderConfig

# transformers' `model_type` -> the file whose `FAMILY` describes it
FAMILIES = {
    "gemma4": "gemma4",
    "gemma4_text": "gemma4",
    "gemma4_unified": "gemma4_unified",
    "gemma4_unified_text": "gemma4_unified",
    "gpt_oss": "gpt_oss",
    "idefics3": "idefics3",
    "llama": "llama",
    "minimax_m2": "minimax_m2",
    "mistral": "mistral",
    "qwen2": "qwen2",
    "qwen2_5_vl": "qwen2_5_vl",
    "qwen3": "qwen3",
    "qwen3_5": "qwen3_5",
    "qwen3_5_text": "qwen3_5",
    "qwen3_5_moe": "qwen3_5_moe",
    "qwen3_5_moe_text": "qwen3_5_moe",
    "qwen3_moe": "qwen3_moe",
    "qwen3_next": "qwen3_next",
    "qwen3_vl": "qwen3_vl",
    "qwen3_vl_moe": "qwen3_vl_moe",
    "smollm3": "smollm3",
}
TIED = "tie_word_embeddings"
DUAL_CHUNKS = "dual_chunk_attention_config"


def family_of(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        known = ", ".join(dict.fromkeys(FAMILIES.values()))
        raise JspecError(
            f"The architecture (model_type) {model_type!r} is not supported, only {known}."
        )
    return importlib.import_module(f"{__name__}.{FAMILIES[model_type]}").FAMILY


def decoder_config(written: Mapping[str, Any], length: int | None = None) -> DecoderConfig:
    family = family_of(written.get("model_type"))
    return family.read(
        Keys({**family.defaults, **written}, FAMILIES[written["model_type"]], length)
    )


def model_config(written: Mapping[str, Any], length: int | None = None) -> DecoderConfig:
    """Read a whole model's config. `length` is the context that the user asked for."""
    if (
        "transformer_layer_config" in written
        or "draft_vocab_size" in written
        or "backbone_hidden_size" in written
    ):
        raise JspecError("This is a draft head, not a model; pass it as the drafter.")
    classes = str(written.get("architectures"))
    if name := re.search(r"\w*(Classification|QuestionAnswering|Reward)\w*", classes):
        raise JspecError(f"A {name[0]} scores text, and has no LM head to generate with.")
    if text := check_object("text_config", written.get("text_config")):
        rope = rope_settings(text, written)
        stated = [x[TIED] for x in (written, text) if x.get(TIED) is not None]
        written = {**text, "model_type": written.get("model_type")}
        written |= {TIED: any(stated)} if stated else {}
        written |= {"rope_parameters": rope, "rope_scaling": None}
    bidirectional = written.get("use_bidirectional_attention") not in (None, False, "vision")
    if written.get("is_causal") is False or bidirectional:
        raise JspecError("Bidirectional attention (is_causal: false) is not supported.")
    if written.get("logit_scale") not in (None, 1):  # vLLM applies it, and transformers does not.
        raise JspecError("A logit_scale other than 1 is not supported.")
    config = decoder_config(written, length)
    if chunks := Keys(check_object(DUAL_CHUNKS, written.get(DUAL_CHUNKS)), config.family):
        plain = chunks.size("chunk_size") - chunks.size("local_size", 0, least=0)
        config = replace(config, max_positions=min(config.max_positions, plain))  # within a chunk
    layers = config.attention_layers.values()
    partial = any(0 < 2 * len(x.rope.frequencies) < x.heads.dim for x in layers)
    if partial and not family_of(config.family).partial_rope:
        raise JspecError("A partial_rotary_factor other than 1 is not supported.")
    return config

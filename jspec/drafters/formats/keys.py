"""The makers' spellings of a head's config, rewritten with one key for each setting."""

from collections.abc import Mapping
from typing import Any

from jspec.errors import JspecError, check_flag, check_int, check_object

FROM_ANCHOR = "sample_from_anchor"
BLOCK_SIZE = "block_size"
MODEL_DEPTH = "num_target_layers"
TAP_COUNT = "num_taps"
SYNONYMS = {
    "causal": "is_causal",
    "shift_label": FROM_ANCHOR,
    "use_confidence_head": "enable_confidence_head",
}
# Settings that vLLM applies to a head and jspec does not, with the value that changes nothing.
UNSUPPORTED = {
    "attention_sink_bias": False,
    "add_swa_attention_sink_bias": False,
    "attention_value_scale": 1,
    "logit_scale": 1,
}


def with_common_keys(written: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config with `dflash_config` merged into its top level."""
    raw = {**written, **check_object("dflash_config", written.get("dflash_config"))}
    raw |= {key: written[key] for key in SYNONYMS.values() if written.get(key) is not None}
    for synonym, key in SYNONYMS.items():
        if raw.get(key) is None and raw.get(synonym) is not None:
            raw[key] = check_flag(synonym, raw[synonym])
    if raw.get(FROM_ANCHOR) is None and (bonus := raw.get("dspark_bonus_anchor")) is not None:
        raw[FROM_ANCHOR] = not check_flag("dspark_bonus_anchor", bonus)
    if "use_confidence_head" in raw:  # ModelOpt's always reads the Markov head's embedding.
        raw.setdefault("confidence_head_with_markov", True)
    if "target_num_hidden_layers" in raw or raw.get("model_type") in ("dflash", "qwen3_dspark"):
        raw |= _of_torchspec(raw)
    return raw


def _of_torchspec(raw: Mapping[str, Any]) -> dict[str, Any]:
    """There `num_target_layers` counts the taps, and the heads divide the width by default."""
    width = check_int("hidden_size", raw.get("hidden_size"), 1)
    heads = check_int("num_attention_heads", raw.get("num_attention_heads"), 1)
    return {
        TAP_COUNT: raw.get(MODEL_DEPTH),
        MODEL_DEPTH: raw.get("target_num_hidden_layers"),
        "head_dim": raw.get("head_dim") or width // heads,
    }


def refuse_unsupported(raw: Mapping[str, Any]) -> None:
    for key, neutral in UNSUPPORTED.items():
        if raw.get(key) not in (None, neutral):
            raise JspecError(f"A head with {key} = {raw[key]!r:.20} is not supported.")


def or_assumed(raw: Mapping[str, Any], assumed: list[str], key: str, default: Any) -> Any:
    """Return a key's value, or else the default, which is then noted in `assumed`."""
    if raw.get(key) is None:
        assumed.append(f"{key} is absent: {str(default).lower()}")
    return default if raw.get(key) is None else raw[key]

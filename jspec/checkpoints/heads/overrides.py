"""`drafter_overrides`: corrections to head settings that cannot be inferred from the tensors."""

from collections.abc import Mapping
from typing import Any

from jspec.checkpoints.heads.keys import BLOCK_SIZE, FROM_ANCHOR
from jspec.checkpoints.heads.layouts import HeadLayout
from jspec.checkpoints.heads.taps import BLOCK_TAPS, TAPS, check_taps
from jspec.checkpoints.rope import read_rope, rope_settings
from jspec.errors import JspecError, check_choice, check_flag, located

ROPE_KEYS = ("rope_theta", "rope_scaling")
NORM_KEYS = ("norm_before_residual", "norm_output")

Overrides = dict[str, Any]


def check_overrides(overrides: Mapping[str, Any], layout: HeadLayout, depth: int) -> None:
    if overrides and layout is HeadLayout.MODEL:
        raise JspecError("drafter_overrides apply to a head, not to a whole model.")
    allowed: tuple[str, ...] = (TAPS, *NORM_KEYS, *ROPE_KEYS) if layout.eagle3 else ROPE_KEYS
    allowed = (BLOCK_TAPS, FROM_ANCHOR, BLOCK_SIZE, *ROPE_KEYS) if layout.block else allowed
    with located("drafter_overrides"):
        for key, value in overrides.items():
            check_choice("For this head, each key", key, allowed)
            if key in (*NORM_KEYS, FROM_ANCHOR):
                check_flag(key, value)
            elif key in (TAPS, BLOCK_TAPS):
                check_taps(value, depth, key)
        rope = with_rope({}, overrides)
        rope["rope_parameters"].pop("mrope_section", None)  # Its validity depends on `head_dim`.
        read_rope(rope, 128, 2048)


def with_rope(layer: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply RoPE overrides to a layer's config, and move all RoPE settings to `rope_parameters`."""
    rope = rope_settings(layer)
    if "rope_scaling" in overrides:
        rope = rope_settings(
            {key: rope.get(key) for key in ("rope_theta", "partial_rotary_factor")}
        )
        rope |= rope_settings({"rope_scaling": overrides["rope_scaling"]})
    if "rope_theta" in overrides:
        rope["rope_theta"] = overrides["rope_theta"]
    return {**layer, "rope_theta": None, "rope_scaling": None, "rope_parameters": rope}

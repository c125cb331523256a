"""`drafter_overrides`: corrections to head settings that cannot be inferred from the tensors."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from jspec.drafters.config import HeadConfig
from jspec.drafters.formats.keys import BLOCK_SIZE, FROM_ANCHOR, with_common_keys
from jspec.drafters.formats.layouts import HeadLayout
from jspec.drafters.formats.taps import (
    BLOCK_TAPS,
    TAPS,
    TARGET_LAYERS,
    check_taps,
    default_taps,
    names_taps,
    taps_under_unknown_keys,
)
from jspec.errors import JspecError, check_choice, check_flag, located
from jspec.families.common.rope import read_rope, rope_settings

ROPE_KEYS = ("rope_theta", "rope_scaling")
NORM_KEYS = ("norm_before_residual", "norm_output")
BEFORE_DEEPSTACK = "taps_before_deepstack"
DEEPSTACK_LAYERS = 3

Overrides = dict[str, Any]


def check_overrides(overrides: Mapping[str, Any], layout: HeadLayout, depth: int) -> None:
    if overrides and layout is HeadLayout.MODEL:
        raise JspecError("drafter_overrides apply to a head, not to a whole model.")
    allowed: tuple[str, ...] = (TAPS, *NORM_KEYS, *ROPE_KEYS) if layout.eagle3 else ROPE_KEYS
    allowed = (BLOCK_TAPS, FROM_ANCHOR, BLOCK_SIZE, *ROPE_KEYS) if layout.block else allowed
    with located("drafter_overrides"):
        for key, value in overrides.items():
            check_choice("For this head, each key", key, (*allowed, BEFORE_DEEPSTACK))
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


USUAL_BLOCK_SIZES = (7, 8, 16)

Readings = list[Overrides]  # of one setting, or of settings that must be tried together


def open_readings(
    written: Mapping[str, Any],
    layout: HeadLayout,
    config: HeadConfig,
    depth: int,
    overrides: Mapping[str, Any],
) -> list[Readings]:
    """Return the readings of each setting that neither the config nor `overrides` settles."""
    raw = with_common_keys(written)
    groups = []
    if not config.reads_final_state and _taps_key(config) not in overrides:
        groups.append(_open_taps(raw, layout, config, depth))
    unstated = [
        key
        for key in (*NORM_KEYS, FROM_ANCHOR, BLOCK_SIZE)
        if raw.get(key) is None and key not in overrides
    ]
    if layout.eagle3 and layout is not HeadLayout.EAGLE3_DEEPSPEC:
        # SpecForge 0.2.0 fed back the state before the norm, even where it wrote `norm_output`.
        doubted = not layout.nested and config.norm_output and "norm_output" not in overrides
        keys = [key for key in NORM_KEYS if key in unstated or (doubted and key == "norm_output")]
        groups.append(flag_readings(keys))
    if config.block:
        # The other layouts' code has only one way, and plain DFlash never drafts from the anchor.
        either_way = layout in (HeadLayout.BLOCK_SPECULATORS, HeadLayout.DFLASH)
        if FROM_ANCHOR in unstated and either_way and config.method == "dspark":
            groups.append(flag_readings([FROM_ANCHOR]))
        if BLOCK_SIZE in unstated:  # TorchSpec keeps it among the settings of a training run.
            groups.append([{BLOCK_SIZE: size} for size in USUAL_BLOCK_SIZES])
    return [group for group in groups if len(group) > 1]


def deepstack_readings(stated: Mapping[str, Any], config: HeadConfig) -> list[Readings]:
    """Engines differ on whether the first taps hold an image's features. jspec's own heads do."""
    early = any(0 < tap <= DEEPSTACK_LAYERS for tap in config.taps)
    settled = BEFORE_DEEPSTACK in stated or "jspec_format_version" in stated
    return [flag_readings([BEFORE_DEEPSTACK])] if early and not settled else []


def flag_readings(keys: Sequence[str]) -> Readings:
    """Return every combination, because one flag can partly make up for another."""
    return [dict(zip(keys, x, strict=True)) for x in product([False, True], repeat=len(keys))]


def tap_readings(config: HeadConfig, depth: int, others: Sequence[Sequence[int]] = ()) -> Readings:
    """Return the head's taps, those beside them, and any `others` that fit the head."""
    shifted = [tuple(tap + shift for tap in config.taps) for shift in (0, -1, 1)]
    return [
        {_taps_key(config): list(taps)}
        for taps in dict.fromkeys([*shifted, *map(tuple, others)])
        if len(taps) == len(config.taps) and min(taps) >= 0 and max(taps) <= depth
    ]


def _taps_key(config: HeadConfig) -> str:
    return BLOCK_TAPS if config.block else TAPS


def _open_taps(
    raw: Mapping[str, Any], layout: HeadLayout, config: HeadConfig, depth: int
) -> Readings:
    """Ids may name layers' inputs or outputs, unless they come out as the usual taps.

    In `target_layer_ids`, all the makers who write that key mean outputs.
    """
    usual = config.taps == default_taps(depth)
    if config.block:
        certain = usual if raw.get(BLOCK_TAPS) else bool(raw.get(TARGET_LAYERS))
        return [] if certain else tap_readings(config, depth)
    unknown = taps_under_unknown_keys(raw)
    certain = usual or (layout is HeadLayout.EAGLE3_DEEPSPEC and not raw.get(TAPS))
    if certain and names_taps(raw) and not unknown:
        return []
    return tap_readings(config, depth, unknown)

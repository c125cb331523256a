"""The other ways to read a head's config, where it is silent or its makers' habits differ."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from jspec.checkpoints.heads.keys import BLOCK_SIZE, FROM_ANCHOR, with_common_keys
from jspec.checkpoints.heads.layouts import HeadLayout
from jspec.checkpoints.heads.overrides import NORM_KEYS, Overrides
from jspec.checkpoints.heads.taps import (
    BLOCK_TAPS,
    TAPS,
    TARGET_LAYERS,
    default_taps,
    names_taps,
    taps_under_unknown_keys,
)
from jspec.models.config import HeadConfig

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
        settled = usual if raw.get(BLOCK_TAPS) else bool(raw.get(TARGET_LAYERS))
        return [] if settled else tap_readings(config, depth)
    unknown = taps_under_unknown_keys(raw)
    settled = usual or (layout is HeadLayout.EAGLE3_DEEPSPEC and not raw.get(TAPS))
    if settled and names_taps(raw) and not unknown:
        return []
    return tap_readings(config, depth, unknown)

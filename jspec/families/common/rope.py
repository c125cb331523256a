"""Reading rotary settings, flat (`rope_theta`, `rope_scaling`) or under `rope_parameters`."""

import math
from collections.abc import Callable, Mapping
from itertools import product
from numbers import Integral
from typing import Any

import numpy as np

from jspec.errors import JspecError, check_int, check_number, check_object
from jspec.ops.attention import Rope

UNSCALED = ("default", "mrope")
KINDS = ("default", "linear", "llama3", "yarn", "dynamic", "mrope", "proportional")
KIND_KEYS = ("rope_type", "type")
DEFAULT_THETA = 10000.0
ORIGINAL_LENGTH = "original_max_position_embeddings"
FLAT_KEYS = ("rope_theta", "partial_rotary_factor", ORIGINAL_LENGTH)
BASE_KEYS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
SCALING_KEYS = (
    *("factor", ORIGINAL_LENGTH, "low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow"),
    *("attention_factor", "attn_factor", "mscale", "mscale_all_dim", "truncate"),
)
# Other engines' keys, with the values that change nothing
IDLE = {"finetuned": (True, False), "extrapolation_factor": (1,), "apply_yarn_scaling": (True,)}


def rope_settings(raw: Mapping[str, Any], *outer: Mapping[str, Any]) -> dict[str, Any]:
    """Join every spelling, in `raw` and in the configs around it, with the kind as `rope_type`.

    A scaling that is typed into a config takes the place of the saved one, and keeps its base.
    """
    rope = {key: raw[key] for key in FLAT_KEYS if raw.get(key)} | {"rope_type": "default"}
    for config, key in product((raw, *outer), ("rope_parameters", "rope_scaling")):
        section = _section(key, config.get(key))
        if section["rope_type"] == "default":
            del section["rope_type"]
        elif rope["rope_type"] not in ("default", section["rope_type"]):
            rope = {name: rope[name] for name in BASE_KEYS if name in rope}
        rope |= section
    return rope


def _section(key: str, given: object) -> dict[str, Any]:
    section = {name: x for name, x in check_object(key, given).items() if x is not None}
    first = next(iter(section.values()), None)
    if isinstance(first, Mapping) and all(x == first for x in section.values()):  # by layer type
        return _section(key, first)
    kinds = {str(section.pop(name)).lower() for name in KIND_KEYS if name in section}
    if len(scaled := sorted(kinds.difference(UNSCALED))) > 1:
        raise JspecError(f"{key} names two types of scaling, {' and '.join(scaled)}; keep one.")
    return section | {"rope_type": scaled[0] if scaled else "default"}


def read_rope(
    raw: Mapping[str, Any], head_dim: int, max_positions: int, length: int | None = None
) -> tuple[Rope, int]:
    """Also return the context that it allows. `length` is the one that the user asked for."""
    rope = rope_settings(raw)

    def number(key: str, default: float | None = None) -> float:
        value = default if rope.get(key) is None else rope[key]
        return check_number(f"{key}", value, 0, above=True)

    kind = rope["rope_type"]
    turned = int(head_dim * min(number("partial_rotary_factor", 1.0), 1.0))
    head_dim = head_dim if kind == "proportional" else turned  # the rotary dim
    if head_dim % 2 or not head_dim:
        raise JspecError(f"RoPE turns pairs of channels, so it cannot turn {head_dim} of a head.")
    if kind not in KINDS:
        raise JspecError(f"RoPE type {kind!r} is not supported, only {', '.join(KINDS)}.")
    others = sorted(rope.keys() - {"rope_type", *BASE_KEYS, *SCALING_KEYS})
    if unknown := [key for key in others if rope[key] not in IDLE.get(key, ())]:
        raise JspecError(f"The RoPE setting {unknown[0]!r} is not supported.")
    if kind == "default" and rope.get("factor", 1) != 1:
        raise JspecError(
            'RoPE has a factor but no type of scaling; add "rope_type", such as "yarn".'
        )
    theta = number("rope_theta", DEFAULT_THETA)
    # transformers changes the base as a text grows, which would outdate the cache. For a context
    # beyond the original one, every position gets the base of the context's end.
    if kind == "dynamic" and isinstance(length, Integral) and int(length) > max_positions:
        factor = number("factor")
        growth = factor * int(length) / max_positions - factor + 1
        theta *= growth ** (head_dim / max(head_dim - 2, 1))
        max_positions = max(max_positions, int(max_positions * factor))
    frequencies = theta ** -(np.arange(0, head_dim, 2) / head_dim)
    scale = 1.0
    if kind == "linear":
        frequencies /= number("factor")
        max_positions = max(max_positions, int(max_positions * number("factor")))
    elif kind == "proportional":  # The slowest pairs stand still.
        frequencies *= (np.arange(len(frequencies)) < turned // 2) / number("factor", 1.0)
    elif kind == "llama3":
        # Channels with many rotations within the original context keep their frequency, and slow
        # ones are divided by `factor`.
        turns = number(ORIGINAL_LENGTH, max_positions) * frequencies / (2 * np.pi)
        band = [number("low_freq_factor"), number("high_freq_factor")]
        frequencies *= np.interp(turns, band, [1 / number("factor"), 1.0])
    elif kind == "yarn":
        original = number(ORIGINAL_LENGTH, max_positions)
        factor = number("factor", max_positions / original)
        band = _yarn_band(number, head_dim, original, bool(rope.get("truncate", True)))
        frequencies *= np.interp(np.arange(len(frequencies)), band, [1.0, 1 / factor])
        scale = number("attention_factor", _yarn_scale(rope, number, factor))
        scale *= number("attn_factor", 1.0)  # vLLM's key
        # Qwen's instructions for YaRN leave max_position_embeddings at the original length.
        max_positions = max(max_positions, int(original * factor))
    sections = rope.get("mrope_section") or []
    sizes = [check_int("Each of mrope_section", x, 0) for x in np.array(sections, object).ravel()]
    interleaved = bool(sizes and rope.get("mrope_interleaved"))
    if interleaved and len(sizes) != 3:
        raise JspecError("An interleaved mrope_section must have three sizes.")
    if sizes and not interleaved and sum(sizes) != len(frequencies):
        raise JspecError(f"mrope_section must cut the {len(frequencies)} frequencies into runs.")
    return Rope(tuple(frequencies.tolist()), scale, tuple(sizes), interleaved), max_positions


def _yarn_band(
    number: Callable[..., float], head_dim: int, original: float, whole: bool
) -> list[float]:
    """Return the range of channel pairs over which YaRN ramps from original to scaled frequency."""
    per_pair = 2 * math.log(number("rope_theta", DEFAULT_THETA)) / head_dim
    first, last = (
        math.log(original / (2 * math.pi * turns)) / per_pair
        for turns in (number("beta_fast", 32), number("beta_slow", 1))
    )
    if whole:
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, head_dim - 1)
    return [first, max(last, first + 1e-3)]


def _yarn_scale(rope: Mapping[str, Any], number: Callable[..., float], factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1.0))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * number("mscale")) / (1 + growth * number("mscale_all_dim"))
    return 1 + growth

"""Reading rotary settings, flat (`rope_theta`, `rope_scaling`) or under `rope_parameters`."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jspec.errors import JspecError, check_int, check_number, check_object

# "mrope" has the frequencies of "default". So does "dynamic", within the unscaled context length.
KINDS = ("default", "linear", "llama3", "yarn", "dynamic", "mrope")
DEFAULT_THETA = 10000.0
ORIGINAL_LENGTH = "original_max_position_embeddings"


class Rope(NamedTuple):
    frequencies: tuple[float, ...]
    scale: float  # multiplies the rotated queries and keys
    max_positions: int
    sections: tuple[int, ...]


def rope_settings(raw: Mapping[str, Any]) -> dict[str, Any]:
    rope = {key: raw[key] for key in ("rope_theta", "partial_rotary_factor") if raw.get(key)}
    for key in ("rope_parameters", "rope_scaling"):
        rope |= check_object(key, raw.get(key))
    return rope


def read_rope(raw: Mapping[str, Any], head_dim: int, max_positions: int) -> Rope:
    rope = rope_settings(raw)

    def number(key: str, default: float | None = None) -> float:
        value = default if rope.get(key) is None else rope[key]
        return check_number(f"{key}", value, 0, above=True)

    head_dim = int(head_dim * min(number("partial_rotary_factor", 1.0), 1.0))  # the rotary dim
    if head_dim % 2 or not head_dim:
        raise JspecError(f"RoPE turns pairs of channels, so it cannot turn {head_dim} of a head.")
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in KINDS:
        raise JspecError(f"RoPE type {kind!r} is not supported, only {', '.join(KINDS)}.")
    frequencies = number("rope_theta", DEFAULT_THETA) ** -(np.arange(0, head_dim, 2) / head_dim)
    scale = 1.0
    if kind == "linear":
        frequencies /= number("factor")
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
        # Qwen's instructions for YaRN leave max_position_embeddings at the original length.
        max_positions = max(max_positions, int(original * factor))
    sections = rope.get("mrope_section") or []
    sizes = [check_int("Each of mrope_section", x, 0) for x in np.array(sections, object).ravel()]
    if sizes and (sum(sizes) != len(frequencies) or rope.get("mrope_interleaved")):
        raise JspecError(
            f"mrope_section must cut the {len(frequencies)} frequencies into runs, not interleaved."
        )
    return Rope(tuple(frequencies.tolist()), scale, max_positions, tuple(sizes))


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
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return [first, max(last, first + 1e-3)]


def _yarn_scale(rope: Mapping[str, Any], number: Callable[..., float], factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1.0))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * number("mscale")) / (1 + growth * number("mscale_all_dim"))
    return 1 + growth

"""The taps of an EAGLE-3 head: which of the verifier's auxiliary hidden states it reads.

Tap `b` is the input of layer `b`.
"""

import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from jspec.errors import JspecError, check_int, check_object

TAPS = "eagle_aux_hidden_state_layer_ids"
BLOCK_TAPS = "aux_hidden_state_layer_ids"  # speculators' key for a block head
OUTPUT_TAPS = "aux_hidden_states_layer_ids"  # AngelSlim's key, whose ids name layers' outputs
TARGET_LAYERS = "target_layer_ids"  # DeepSpec's and z-lab's, whose ids do too
KNOWN_LISTS = (TAPS, OUTPUT_TAPS, TARGET_LAYERS, f"eagle_config.{TAPS}")
SUGGESTS_TAPS = re.compile(
    "layer|aux|tap|hidden|feature|capture|extract|idx|indices", re.IGNORECASE
)
SUGGESTS_ONE_TAP = re.compile("(low|mid|middle|high)_layer|layer_(id|idx|index)$", re.IGNORECASE)
NUMBERS = re.compile(r"""[-\d\s,'"\[\]]*\d[\s'"\]]*""")
OTHER_LISTS = ("mlp_only_layers", "moe_layers", "no_rope_layers", "moe_layer_freq")


def default_taps(depth: int) -> tuple[int, int, int]:
    """Return the default taps of all EAGLE-3 implementations, adjusted for very shallow models."""
    return (2, depth // 2, depth - 3) if depth >= 7 else (0, depth // 2, depth - 1)


def read_taps(config: Mapping[str, Any], depth: int, assumed: list[str]) -> tuple[int, ...]:
    taps = _named_taps(config, depth, assumed)
    for key, ids in _lists_of_layers(config):
        if key in KNOWN_LISTS:
            continue
        assumed.append(f"{key} is {ids}, and is not a key that jspec reads")
        if not _is_list_of_ids(ids) or len(ids) != len(taps):  # Else a load tries it.
            warnings.warn(
                f"The drafter's config has {key}: {ids}, which looks like tapped layers, but jspec "
                f"does not read that key and taps the inputs of layers {list(taps)}. To change "
                f"them, set {TAPS} in drafter_overrides; `jspec doctor` can check the choice.",
                stacklevel=2,
            )
    return taps


def names_taps(config: Mapping[str, Any]) -> bool:
    return any(key in KNOWN_LISTS for key, _ in _lists_of_layers(config))


def taps_under_unknown_keys(config: Mapping[str, Any]) -> list[list[int]]:
    """Return each such list of layers twice: as their inputs, and as their outputs."""
    lists = [ids for key, ids in _lists_of_layers(config) if key not in KNOWN_LISTS]
    return [[i + shift for i in ids] for ids in lists if _is_list_of_ids(ids) for shift in (0, 1)]


def _is_list_of_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(x) is int for x in value)


def _lists_of_layers(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each setting that looks like a choice of layers, with its dotted path."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from ((f"{key}.{inner}", ids) for inner, ids in _lists_of_layers(value))
        numbers = isinstance(value, list | str) and NUMBERS.fullmatch(str(value))
        one = type(value) is int and SUGGESTS_ONE_TAP.search(key)
        if one or (numbers and SUGGESTS_TAPS.search(key) and key not in OTHER_LISTS):
            yield key, value


def _named_taps(config: Mapping[str, Any], depth: int, assumed: list[str]) -> tuple[int, ...]:
    nested = check_object("eagle_config", config.get("eagle_config")).get(TAPS)
    if config.get(TAPS):
        return check_taps(config[TAPS], depth)
    for key in (OUTPUT_TAPS, TARGET_LAYERS):
        if config.get(key):
            return taps_after(config[key], depth, key)
    if not nested:
        assumed.append(f"{TAPS} is absent: the usual {list(default_taps(depth))}")
        return default_taps(depth)
    # Some trainers' ids here name layer outputs, and others' name layer inputs. The usual first tap
    # tells them apart: it is 1 as an output, and 2 as an input.
    ids = check_taps(nested, depth)
    inputs = ids[0] != 1 and (ids[0] == 2 or depth in ids)
    taps = ids if inputs else check_taps([i + 1 for i in ids], depth)
    reading = f"eagle_config lists {list(ids)}, read as layers' {'inputs' if inputs else 'outputs'}"
    assumed.append(reading)
    return taps


def check_taps(ids: object, depth: int, key: str = TAPS) -> tuple[int, ...]:
    return _checked(ids, depth, key, 0, depth)


def taps_after(ids: object, depth: int, key: str) -> tuple[int, ...]:
    """Return the taps at the outputs of these layers. For DeepSpec, layer -1 is the embedding."""
    return tuple(i + 1 for i in _checked(ids, depth, key, -(key == TARGET_LAYERS), depth - 1))


def _checked(ids: object, depth: int, key: str, first: int, last: int) -> tuple[int, ...]:
    if not isinstance(ids, list | tuple) or not ids:
        raise JspecError(f"{key} must be a list of layers, not {ids!r}.")
    name = f"For a model of {depth} layers, each of {key}"
    return tuple(check_int(name, i, first, last) for i in ids)

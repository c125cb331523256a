"""Reading what a checkpoint's makers advise in `generation_config.json`."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jspec.checkpoints.hub import read_json
from jspec.errors import check_int

# `SamplingParams` has the same names.
SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
# transformers' other settings that change the choice of a token, with the values that do not
NOT_APPLIED = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("top_h", "min_length", "min_new_tokens", "stop_strings", "sequence_bias"), 0),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids"), 0),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "watermarking_config"), 0),
    "exponential_decay_length_penalty": 0,
}


def sampling_settings(path: Path) -> dict[str, Any]:
    """As in vLLM, the values hold without `do_sample`. If that is false, decoding is greedy."""
    raw = read_json(path) if path.exists() else {}
    if others := [key for key, usual in NOT_APPLIED.items() if raw.get(key) and raw[key] != usual]:
        warnings.warn(f"{path} sets {', '.join(others)}, which jspec does not apply.", stacklevel=2)
    settings = {key: raw[key] for key in SAMPLING if raw.get(key) is not None}
    if isinstance(top_k := settings.get("top_k"), float) and top_k.is_integer():
        settings["top_k"] = int(top_k)
    return settings | {"temperature": 0.0} if raw.get("do_sample") is False else settings


def end_token_ids(paths: Sequence[Path], vocab: int) -> frozenset[int]:
    """Read the first file that names any. The model can never produce one outside `vocab`."""
    for path in paths:
        raw = read_json(path) if path.exists() else {}
        for section in (raw, raw.get("text_config") or {}):
            if (ends := section.get("eos_token_id")) is not None:
                ids = ends if isinstance(ends, list) else [ends]
                checked = (check_int(f"eos_token_id in {path}", i, -1) for i in ids)
                return frozenset(i for i in checked if 0 <= i < vocab)
    return frozenset()

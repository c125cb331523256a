"""The drafters that "auto" may choose among for a model, and what to suggest beyond them."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax

from jspec.checkpoints.hub import SAVED_HEAD
from jspec.checkpoints.weight_files import WEIGHTS_FILE
from jspec.drafters.formats import self_copy
from jspec.drafters.formats.checkpoint import DrafterCheckpoint
from jspec.drafters.formats.mtp import MtpCheckpoint, has_mtp
from jspec.errors import JspecError
from jspec.families import family_of
from jspec.families.checkpoint import Checkpoint
from jspec.families.known_models import sized_like
from jspec.layers.config import DecoderConfig
from jspec.layers.decoder import Decoder
from jspec.loading.limits import spare_bytes
from jspec.loading.own_heads import fitting_heads
from jspec.text.tokenizer import Tokenizer

# These only spare a trial that would be lost, or stand in where none is run.
SIBLING_BYTES = 135e6  # of SmolLM2-135M in int8
SMALLEST_COPIED_BYTES = 2**28  # A smaller model's step is mostly not the reading of its weights.
COPY_BITS = 5.25  # of a 4-bit weight, with its share of a scale and a zero
SMALLER_BY = 5  # A model a third of the size, in the same type, hardly speeds another up.
OTHER_WEIGHTS = "-(base|instruct|thinking)"  # After a listed name, these mark another model.


class Candidate(NamedTuple):
    label: str  # for the load message
    open: Callable[[], DrafterCheckpoint]
    likely: bool  # whether to take it where nothing is measured
    version: float = 0.0  # of files that may change
    certain: bool = False  # It was made for these very weights, so it needs no trial alone.


def candidates(
    model: Checkpoint,
    verifier: Decoder,
    tokenizer: Callable[[], Tokenizer],
    quantization: str | None,
    overrides: Mapping[str, Any],
) -> list[Candidate]:
    """Return the drafters with weights that fit, the likeliest first."""
    config = model.config
    # A CPU reads the head at every level of a tree, and int8 halves that.
    on_cpu = jax.default_backend() == "cpu" and verifier.dtype == "bfloat16"
    kind = quantization or ("int8" if on_cpu else None)
    if not model.adapter and (model.source.folder / SAVED_HEAD / "config.json").exists():

        def open_saved() -> DrafterCheckpoint:
            model.source.has([f"{SAVED_HEAD}/{WEIGHTS_FILE}"])
            return DrafterCheckpoint(model.source.folder / SAVED_HEAD, config, kind, overrides)

        return [Candidate("saved with the model", open_saved, likely=True, certain=True)]
    found = []
    for head in fitting_heads(model, verifier, tokenizer):
        label = ("bundled" if head.bundled else "from jspec train") + ", a relative's" * (
            not head.exact
        )
        version = 0.0 if head.bundled else (head.folder / "config.json").stat().st_mtime
        opened = partial(DrafterCheckpoint, head.folder, config, kind, overrides)
        found.append(Candidate(label, opened, head.exact, version, head.exact and head.bundled))
    if has_mtp(model):
        opened_mtp = partial(open_without_overrides, MtpCheckpoint, model, quantization, overrides)
        found.append(Candidate("the model's own", opened_mtp, likely=True, certain=True))
    known = sized_like(config)
    related = known and known.draft_model and known.vocabulary == tokenizer().vocabulary_digest
    if known and known.draft_model and related and verifier.step_bytes >= 2 * SIBLING_BYTES:
        opened = partial(
            DrafterCheckpoint, known.draft_model, config, quantization or "int8", overrides
        )
        found.append(Candidate(known.draft_model, opened, verifier.step_bytes >= 4 * SIBLING_BYTES))
    if not any(x.certain for x in found) and _has_room_for_a_copy(model, verifier):
        found.append(Candidate("self", partial(self_copy.SelfCheckpoint, model), likely=False))
    return found


def open_without_overrides(
    kind: Callable[[Checkpoint, str | None], DrafterCheckpoint],
    model: Checkpoint,
    quantization: str | None,
    overrides: Mapping[str, Any],
) -> DrafterCheckpoint:
    if overrides:
        raise JspecError("drafter_overrides changes a head's config, and this drafter has none.")
    return kind(model, quantization)


def _has_room_for_a_copy(model: Checkpoint, verifier: Decoder) -> bool:
    """The copy may take a third of the free memory, so that most is left for the cache."""
    if self_copy.refusal(model) or verifier.step_bytes < SMALLEST_COPIED_BYTES:
        return False
    bits = 8 if model.scheme.label else 8 * verifier.dtype.itemsize
    shards = 1 if verifier.mesh is None else verifier.mesh.shape["model"]
    return 3 * verifier.step_bytes * COPY_BITS / bits / shards <= spare_bytes(
        verifier, verifier.mesh
    )


def faster_drafter(name: str, config: DecoderConfig, drafting_with: str) -> str:
    """Return a line on what would draft better. `name` is the model's hub id or folder."""
    family = family_of(config.family)
    listed = family.published_heads.items()
    heads = [head for key, head in listed if re.search(f"{key}(?!{OTHER_WEIGHTS})", name.lower())]
    small = family.small_models.get(config.vocab_size)
    size = config.hidden_size**2 * config.num_layers
    other = ""
    if heads:
        other = f'the published head drafter="{heads[0]}", or '
    elif small and size >= SMALLER_BY * small.hidden_size**2 * small.num_layers:
        other = f'the smaller model drafter="{small.name}", or '
    return (
        f"Drafting with {drafting_with}; for more speed, try {other}a head from "
        "`jspec train --minutes 30`."
    )

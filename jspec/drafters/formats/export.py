"""Exporting a head with the model's embedding and LM head, which other engines do not borrow."""

import copy
import warnings
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jspec.checkpoints.builder import Builder
from jspec.checkpoints.quantization.modelslim import read_rotation
from jspec.checkpoints.tensors import FLOAT_TYPES, Tensors
from jspec.checkpoints.weight_files import WEIGHTS_FILE, list_tensors
from jspec.checkpoints.writing import refuse_to_overwrite, write_json, write_tensors, writing_to
from jspec.drafters.config import HeadConfig
from jspec.drafters.formats import layouts
from jspec.drafters.formats.build import borrows, build_head, read_token_ids
from jspec.drafters.formats.checkpoint import DrafterCheckpoint
from jspec.drafters.formats.keys import BLOCK_SIZE, FROM_ANCHOR
from jspec.drafters.formats.overrides import BEFORE_DEEPSTACK, NORM_KEYS, ROPE_KEYS, with_rope
from jspec.drafters.formats.remembered import Remembered
from jspec.drafters.formats.taps import BLOCK_TAPS, TAPS
from jspec.errors import JspecError
from jspec.families.checkpoint import Checkpoint
from jspec.families.common.assembly import has_own_head, stream_norm
from jspec.families.common.rope import DEFAULT_THETA
from jspec.layers.decoder import model_digest
from jspec.ops.matrices import Dense


def export_head(model: Checkpoint, head: DrafterCheckpoint, out: Path) -> list[str]:
    """Write the head in its own layout, and return the names of the tensors that were added.

    Only the model's embedding, LM head and final norm are read.
    """
    refuse_to_overwrite(out)
    config = head.config
    if not isinstance(config, HeadConfig):
        raise JspecError("The drafter is a whole model, which other engines read as it is.")
    if config.block and not head.layout.nested:
        raise JspecError("This block head is in its makers' layout, which engines read as it is.")
    if head.scheme.label:
        raise JspecError("The head is quantized; export the head that it was made from.")
    of_model = Builder(model.tensors(), model.dtype)
    norm = stream_norm(of_model, "model.norm", model.config)
    rotated = read_rotation(model.source, model.config.hidden_size) is not None
    if head.needs_unrotating(model_digest(norm), rotated):
        raise JspecError(
            "The model was rotated by QuaRot; give the plain one that the head is for."
        )

    head = _as_measured(head, model_digest(norm))
    config = head.config
    assert isinstance(config, HeadConfig)
    of_head = Builder(Tensors.of(head.source), model.dtype)
    of_head.tensors.rename(layouts.common_name)
    build_head(config, of_head, norm)  # This refuses a missing or misshapen tensor.
    vocab = model.config.vocab_size
    token_ids = read_token_ids(of_head.tensors, config.draft_vocab_size, vocab)
    scoring = "lm_head" if has_own_head(model.config, of_model) else "model.embed_tokens"
    sources = {
        "embed_tokens": ("model.embed_tokens", np.arange(vocab)),
        "lm_head": (scoring, token_ids),
    }
    added = {
        f"{name}.weight": _rows(model, *source)
        for name, source in sources.items()
        if borrows(config, of_head, name)
    }
    tensors = {name: stored.read() for name, stored in list_tensors(head.source)[0].items()}
    with writing_to(out):
        out.mkdir(parents=True, exist_ok=True)
        write_tensors(out / WEIGHTS_FILE, tensors | added)
        write_json(out / "config.json", stated_config(model, head))
    return list(added)


def _as_measured(head: DrafterCheckpoint, digest: str) -> DrafterCheckpoint:
    """An export states every setting, so it should state those that a load has measured."""
    if not head.readings:
        return head
    if (reading := Remembered(head, digest).read()) is None:
        warnings.warn(
            f"The head's config leaves {', '.join(head.open_settings)} open, so the export has "
            "defaults. To have them measured, load the head with this model first.",
            stacklevel=2,
        )
    return head.with_reading(reading or {})


def _rows(model: Checkpoint, name: str, ids: np.ndarray) -> np.ndarray:
    """Return rows of the model's embedding or LM head, in the stored dtype unless quantized."""
    tensors = model.tensors()
    config = model.config
    stored = tensors.dtype(f"{name}.weight") if f"{name}.weight" in tensors else None
    dtype = jnp.dtype(stored if stored in FLOAT_TYPES else model.dtype)
    table = model.scheme.read(tensors, name, config.vocab_size, config.hidden_size, dtype)
    rows = table.weight[ids] if isinstance(table, Dense) else table.rows(jnp.asarray(ids))
    return np.asarray(rows).astype(dtype, copy=False)


def stated_config(model: Checkpoint, head: DrafterCheckpoint) -> dict[str, Any]:
    """Return the head's config, with every setting that was assumed, overridden or measured."""
    config = head.config
    assert isinstance(config, HeadConfig)
    written = copy.deepcopy(head.written)
    for key in ("auto_map", "transformers_weights"):  # They name files that are not copied.
        written.pop(key, None)
    if not head.overrides.keys().isdisjoint(ROPE_KEYS):
        layer = written["transformer_layer_config"] if head.layout.nested else written
        rope = with_rope(layer, head.overrides)["rope_parameters"]
        scaling = {key: x for key, x in rope.items() if key != "rope_theta"}
        # Older libraries read only `rope_theta` and `rope_scaling`.
        layer |= {
            "rope_parameters": rope,
            "rope_theta": rope.get("rope_theta", DEFAULT_THETA),
            "rope_scaling": scaling or None,
        }
    if head.layout.eagle3:  # Write these explicitly: libraries differ in keys and defaults.
        written |= {key: getattr(config, key) for key in NORM_KEYS}
        written |= {} if config.reads_final_state else {TAPS: list(config.taps)}
    if BEFORE_DEEPSTACK in head.overrides:
        written[BEFORE_DEEPSTACK] = config.taps_before_deepstack
    if config.block:
        written |= {BLOCK_TAPS: list(config.taps), FROM_ANCHOR: config.block.from_anchor}
        written |= {BLOCK_SIZE: config.block.size}
    # speculators opens the model by this name.
    if isinstance(about := written.get("speculators_config"), dict):
        about["verifier"] = {
            "name_or_path": model.source.name,
            "architectures": model.written.get("architectures") or [],
        }
    return written

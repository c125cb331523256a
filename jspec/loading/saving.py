"""Writing a loaded model, with today's weights and its head, as transformers reads it."""

import copy
import os
import warnings
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jspec.checkpoints.hub import SAVED_HEAD
from jspec.checkpoints.locations import as_parameters
from jspec.checkpoints.names import MTP
from jspec.checkpoints.quantization.choice import without_quantization
from jspec.checkpoints.weight_files import WEIGHTS_FILE
from jspec.checkpoints.writing import replacing_model, write_json, write_shards, write_tensors
from jspec.decoding.programs import ModelDef
from jspec.decoding.state import Models
from jspec.drafters.copy_first import head_of
from jspec.drafters.formats.export import stated_config
from jspec.drafters.formats.mtp import MtpCheckpoint
from jspec.drafters.formats.new import vocabulary_maps
from jspec.errors import JspecError, check_flag
from jspec.families.checkpoint import DTYPE_KEYS
from jspec.loading.held import Held
from jspec.loading.setup import Setup
from jspec.loading.updates import held
from jspec.ops.meshes import use_mesh


def save_model(setup: Setup, folder: object, overwrite: bool) -> None:
    if not isinstance(folder, str | os.PathLike) or not str(folder).strip():
        raise JspecError(f"folder must be a path, not {folder!r:.80}.")
    if jax.process_count() > 1:
        raise JspecError("Several hosts cannot save; gather functional.get_arrays yourself.")
    checkpoint = setup.checkpoint
    models = Models(setup.verifier, setup.chosen.drafter)
    model, _ = ModelDef.of(models)
    verifier, drafter = held(model, models)
    tensors = verifier.read(checkpoint.parameters(setup.locations))
    drafts_with_mtp = isinstance(head := setup.chosen.checkpoint, MtpCheckpoint)
    if head and drafts_with_mtp:
        tensors = chain(tensors, drafter.read(as_parameters(head.locations)))
    out = Path(folder).expanduser()
    with replacing_model(out, check_flag("overwrite", overwrite)) as staged, use_mesh(model.mesh):
        unread = checkpoint.unread_tensors(skipped=(MTP,) * drafts_with_mtp)
        write_shards(staged, chain(_on_host(tensors, setup.verifier.dtype), unread))
        setup.reader.tokenizer.inner.save_pretrained(staged)
        for name, content in checkpoint.settings_files.items():
            (staged / name).write_bytes(content)
        write_json(staged / "config.json", _config(setup))
        if not drafts_with_mtp:
            _save_head(setup, drafter, staged / SAVED_HEAD)


def _on_host(tensors: Iterable[tuple[str, Any]], dtype: Any) -> Iterator[tuple[str, np.ndarray]]:
    """Norms and routers are held in float32, and stay so if the model's type would round them."""
    for name, tensor in tensors:
        array = np.asarray(tensor)
        with np.errstate(over="ignore"):
            cast = array.astype(dtype, copy=False)
        yield name, cast if cast is array or np.array_equal(cast, array) else array


def _config(setup: Setup) -> dict[str, Any]:
    verifier = setup.verifier
    config = without_quantization(copy.deepcopy(setup.checkpoint.written))
    config.pop("transformers_weights", None)
    text = config.get("text_config") or config
    text["vocab_size"] = verifier.config.vocab_size
    for section in (config, text, config.get("vision_config") or {}):
        named = [key for key in DTYPE_KEYS if key in section] or DTYPE_KEYS[:1]
        section |= dict.fromkeys(named, jnp.dtype(verifier.dtype).name)
    for section in (config, text):
        section["tie_word_embeddings"] = verifier.head is None
    return config


def _save_head(setup: Setup, drafter: Held, out: Path) -> None:
    checkpoint = setup.chosen.checkpoint
    head = head_of(setup.chosen.drafter)
    if checkpoint is None or head is None:
        return
    if head.rotation is not None:
        warnings.warn("The head is not saved, since it must undo QuaRot's rotation.", stacklevel=4)
        return
    arrays = _on_host(drafter.read(as_parameters(checkpoint.locations)), setup.verifier.dtype)
    tensors = {checkpoint.name_in_file(name): array for name, array in arrays}
    if len(token_ids := np.asarray(head.token_ids[...])) < head.vocab_size:
        tensors |= vocabulary_maps(token_ids, head.vocab_size)
    config = without_quantization(stated_config(setup.checkpoint, checkpoint))
    if setup.head_follows:
        config["jspec_verifier_digest"] = setup.verifier.digest()
    out.mkdir()
    write_tensors(out / WEIGHTS_FILE, tensors)
    write_json(out / "config.json", config)

"""Merging a PEFT LoRA adapter into its base model's tensors, each as it is read."""

import math
import os
import re
import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jspec.checkpoints.hub import ADAPTER_CONFIG, Source, locate, read_json
from jspec.checkpoints.names import EMBEDDING, LM_HEAD, Naming, with_common_names
from jspec.checkpoints.quantization.choice import in_mxfp4, quantization_file
from jspec.checkpoints.tensors import Tensor, Tensors
from jspec.checkpoints.weight_files import has_weights, list_adapter
from jspec.errors import (
    JspecError,
    check_choice,
    check_int,
    check_number,
    check_object,
    check_pattern,
    located,
)

MERGE_IT = "merge it with peft's merge_and_unload(), and load the result"
# Any other key that is set may change the arithmetic. The saved tensors show what these chose.
KNOWN_KEYS = {
    *("peft_type", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "use_dora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "modules_to_tie", "target_modules_to_tie", "ensure_weight_tying", "bias"),
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "runtime_config"),
    *("lora_dropout", "fan_in_fan_out", "merge_weights", "megatron_core", "megatron_config"),
    *("qalora_group_size", "eva_config", "velora_config", "loftq_config"),
}
NOTES = "unsloth_"  # the start of keys in which that trainer describes its run
# The other values of `init_lora_weights` alter the base.
PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "nora")
FIRST_FACTOR = re.compile(r"(.*)\.(lora_A\.weight|lora_embedding_A)")


class Merged(NamedTuple):
    """`base + scale * left @ right`. With DoRA, each row then gets its `magnitude` as its norm."""

    base: Tensor
    left: Tensor
    right: Tensor
    scale: float
    transposed: bool  # as an embedding's factors are
    magnitude: Tensor | None

    @property
    def path(self) -> object:
        return self.base.path

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def dtype(self) -> str:
        return self.base.dtype

    def part(self, index: int, rows: range) -> Tensor:
        raise JspecError("An adapter changes matrices, not stacks of them.")

    def read(self) -> Float[np.ndarray, "O I"]:
        left, right = (x.read().astype(np.float32) for x in (self.left, self.right))
        merged = right.T @ left.T if self.transposed else left @ right
        merged *= self.scale
        merged += self.base.read().astype(np.float32, copy=False)
        if self.magnitude is not None:
            norms = np.linalg.norm(merged, axis=1)
            merged *= (self.magnitude.read().astype(np.float32) / norms)[:, None]
        return merged


class Adapter:
    def __init__(self, source: Source):
        self.source = source
        path = source.folder / ADAPTER_CONFIG
        self.settings = read_json(path)
        with located(str(path)):
            _check_settings(self.settings)

    def vocab_size(self, naming: Naming) -> int | None:
        """Return the rows of a table that the adapter holds whole, and may have resized."""
        added = self._tensors(naming)
        return next((added.shape(name)[0] for name in (EMBEDDING, LM_HEAD) if name in added), None)

    def merge_into(self, tensors: Tensors, naming: Naming, tied: bool) -> None:
        """`tensors` are the base's, with common names. Each of the adapter's must find one."""
        added = self._tensors(naming)
        changes_a_table = any(x.startswith(("lm_head.", "model.embed_tokens.")) for x in added)
        if tied and changes_a_table and LM_HEAD not in tensors:
            tensors.put(LM_HEAD, tensors.peek(EMBEDDING))
            # LoRA changes one side only. So does a saved table, if it is a module to save.
            for name in (
                x for x in (EMBEDDING, LM_HEAD) if x in added and self._stays_tied(added, x)
            ):
                tensors.put(LM_HEAD, added.peek(name))
                tensors.put(EMBEDDING, added.peek(name))
        for name in (x for x in added if ".lora_" not in x):
            _check_match(added, name, tensors, name)
            tensors.put(name, added.take(name, *added.shape(name)))
        for factor in filter(None, map(FIRST_FACTOR.fullmatch, added)):
            weight = f"{factor[1]}.weight"
            _check_match(added, factor[0], tensors, weight)
            tensors.put(weight, self._merged(added, factor[1], factor[0], tensors.peek(weight)))
        if left := list(added):
            raise JspecError(f"jspec cannot merge {added.describe(left[0])}; {MERGE_IT}.")

    def _stays_tied(self, added: Tensors, name: str) -> bool:
        module = added.name_in_file(name).removesuffix(".weight")
        return not any(map(module.endswith, self.settings.get("modules_to_save") or ()))

    def _merged(self, added: Tensors, module: str, first: str, base: Tensor) -> Merged:
        in_file = (
            added.name_in_file(first).removeprefix("base_model.model.").rpartition(".lora_")[0]
        )
        rank = self._setting("r", "rank_pattern", in_file)
        alpha = self._setting("lora_alpha", "alpha_pattern", in_file)
        scale = alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)
        embedding = first.endswith("embedding_A")
        dora = self.settings.get("use_dora")
        if len(base.shape) != 2 or (embedding and dora):
            raise JspecError(f"jspec cannot merge {added.describe(first)}; {MERGE_IT}.")
        outputs, inputs = base.shape[::-1] if embedding else base.shape
        second = f"{module}.lora_embedding_B" if embedding else f"{module}.lora_B.weight"
        return Merged(
            base,
            added.take(second, outputs, rank),
            added.take(first, rank, inputs),
            scale,
            embedding,
            added.take(f"{module}.lora_magnitude_vector", outputs) if dora else None,
        )

    def _setting(self, key: str, patterns: str, module: str) -> Any:
        """The first pattern that matches the end of a module's name overrides the setting."""
        given = (self.settings.get(patterns) or {}).items()
        matching = (x for pattern, x in given if _ending(pattern).fullmatch(module))
        return next(matching, self.settings.get(key, 8))

    @cached_property
    def _listing(self) -> tuple[Mapping[str, Tensor], str]:
        stored, path = list_adapter(self.source)
        if not stored:
            raise JspecError(f"{path} holds no tensors, so the adapter was not saved whole.")
        return stored, str(path)

    def _tensors(self, naming: Naming) -> Tensors:
        added = Tensors(*self._listing)
        added.rename(lambda name: name.replace("_vector.weight", "_vector"))
        # With a resized vocabulary, a saved table comes a second time, and so does its original.
        added.rename(lambda name: name.replace(".modules_to_save.", "."))
        added.discard(*(x for x in added if ".modules_to_save." in x or ".original_module." in x))
        return with_common_names(added, naming, tied=False)


def locate_with_adapter(
    name: str | os.PathLike[str] | Source, role: str, revision: str | None = None
) -> tuple[Source, Adapter | None]:
    """Return the source of the whole weights, and any adapter that is beside them or names them."""
    source = name if isinstance(name, Source) else locate(name, role, revision)
    if not (source.folder / ADAPTER_CONFIG).exists():
        return source, None
    adapter = Adapter(source)
    source = _base_of(adapter)
    # MXFP4 covers only the experts, which LoRA's factors do not match.
    if (described_in := quantization_file(source)) and not in_mxfp4(source):
        raise JspecError(
            f"The adapter's base is quantized ({described_in}), so it cannot take a merge. Name "
            f'the unquantized model in {ADAPTER_CONFIG}, and use quantization="int8" if you wish.'
        )
    return source, adapter


def _base_of(adapter: Adapter) -> Source:
    """As in transformers, weights beside an adapter are its base only in a local folder.

    On the hub they are often merged already.
    """
    source = adapter.source
    name = adapter.settings.get("base_model_name_or_path")
    beside = source.config_file.exists()
    if beside and source.repo_id in (None, name) and has_weights(source):
        return source
    try:
        with located(f"base_model_name_or_path in {source.folder / ADAPTER_CONFIG}"):
            revision = None if os.path.isdir(str(name)) else adapter.settings.get("revision")
            base = locate(name, "base model", revision)  # type: ignore[arg-type]
    except JspecError as error:
        if not beside or not (quantization_file(source) or has_weights(source)):
            raise
        warnings.warn(f"Taking the weights beside the adapter as its base. {error}", stacklevel=1)
        return source
    if (base.folder / ADAPTER_CONFIG).exists():
        raise JspecError(f"The adapter's base {name!r} holds an adapter too; {MERGE_IT}.")
    return base


def _check_match(added: Tensors, name: str, tensors: Tensors, target: str) -> None:
    if target not in tensors:
        raise JspecError(f"{added.describe(name)} matches no tensor of the base, {tensors.where}.")


def _check_settings(settings: Mapping[str, Any]) -> None:
    check_choice("peft_type", str(settings.get("peft_type")).upper(), ["LORA"])
    given = (key for key, value in settings.items() if value and not key.startswith(NOTES))
    if unknown := [key for key in given if key not in KNOWN_KEYS]:
        raise JspecError(f"jspec cannot merge an adapter with {', '.join(unknown)}; {MERGE_IT}.")
    if (start := str(settings.get("init_lora_weights", True)).lower()) not in PLAIN_STARTS:
        raise JspecError(f"init_lora_weights {start!r} changes more than the adapter; {MERGE_IT}.")
    ranks, alphas = (check_object(x, settings.get(x)) for x in ("rank_pattern", "alpha_pattern"))
    for rank in (settings.get("r", 8), *ranks.values()):
        check_int("Each rank", rank, 1)
    for alpha in (settings.get("lora_alpha", 8), *alphas.values()):
        check_number("Each alpha", alpha, 0)
    for pattern in (*ranks, *alphas):
        _ending(pattern)


def _ending(pattern: str) -> re.Pattern[str]:
    return check_pattern("The key of a pattern, as peft reads it,", rf"(.*\.)?({pattern})")

"""From the arguments of `LLM` to all that an engine is made from."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh

from jspec.checkpoints.builder import Locations
from jspec.checkpoints.quantization.choice import check_quantization
from jspec.decoding.state import Models, Plan
from jspec.errors import check_flag, check_int
from jspec.families.checkpoint import Checkpoint
from jspec.layers.decoder import Decoder, with_kernels
from jspec.loading import op_paths
from jspec.loading.compilation import use_persistent_cache
from jspec.loading.device import for_this_device, warn_of_unused_accelerator
from jspec.loading.drafter_choice import (
    Chosen,
    DrafterChoice,
    faster_drafter,
    no_drafter,
    with_revision,
)
from jspec.loading.kernel_choice import choose_kernels, start_kernels
from jspec.loading.limits import DEFAULT_SLOTS, MAX_SLOTS, Limits, choose_limits
from jspec.loading.plans import check_drafting, choose_plans, describe_plans, verifies_trees
from jspec.ops.attention import PAGE_SIZE
from jspec.ops.meshes import use_mesh
from jspec.text.prompts import PromptReader


@dataclass(eq=False)
class Setup:
    """All that an engine is made from. New weights replace `verifier` and `chosen`."""

    checkpoint: Checkpoint
    reader: PromptReader
    verifier: Decoder
    chosen: Chosen
    plans: Sequence[Plan]  # from small to large
    limits: Limits
    prefix_caching: bool
    locations: Locations  # of the verifier's tensors, for new weights
    description: str = ""
    suggestion: str | None = None  # of a faster drafter


@dataclass(frozen=True)
class Loader:
    """The arguments of `LLM`. All that can be is checked before the weights load."""

    model: str | os.PathLike[str]
    drafter: DrafterChoice
    num_draft_tokens: int | str
    dtype: str
    max_model_len: int | None
    max_num_seqs: int | None
    kv_cache_memory_bytes: int | None
    enable_prefix_caching: bool
    verification: str
    kernels: str
    quantization: str | None
    mesh: Mesh | None
    revision: str | None
    mm_processor_kwargs: Mapping[str, Any] | None

    @property
    def _slots(self) -> int:
        return DEFAULT_SLOTS if self.max_num_seqs is None else self.max_num_seqs

    @property
    def _draft_length(self) -> int | None:
        drafting = self.drafter.name is not None
        return check_drafting(self.num_draft_tokens, self.verification, drafting)

    def open(self) -> Checkpoint:
        check_int("max_num_seqs", self._slots, 1, MAX_SLOTS)
        check_flag("enable_prefix_caching", self.enable_prefix_caching)
        if self.kv_cache_memory_bytes is not None:
            check_int("kv_cache_memory_bytes", self.kv_cache_memory_bytes, 1)
        _ = self._draft_length
        quantization = check_quantization("quantization", self.quantization)
        length = self.max_model_len
        checkpoint = Checkpoint.open(self.model, self.dtype, quantization, self.revision, length)
        if length is not None:
            check_int("max_model_len", length, 2, checkpoint.config.max_positions)
        return checkpoint

    def load(self, checkpoint: Checkpoint) -> Setup:
        drafter = self.drafter
        mesh = self.mesh
        count = self._draft_length
        use_persistent_cache()
        warn_of_unused_accelerator()
        checkpoint, kernels = for_this_device(checkpoint, self.dtype, self.kernels)
        if not start_kernels(kernels) or kernels == "cpu":  # Else they compile meanwhile.
            choose_kernels(kernels, mesh)
        reader = PromptReader(checkpoint, self.mm_processor_kwargs)
        drafter.check(checkpoint, reader.tokenizer)
        drafter.check_count(count, loaded=False)
        with use_mesh(mesh):
            verifier, locations = checkpoint.load_with_locations(mesh)
            chosen = drafter.load(checkpoint, verifier, reader, drafting=count != 0)
        drafter.check_count(count, loaded=True)
        sampling, model_kernels = choose_kernels(kernels, mesh)
        verifier, loaded = with_kernels((verifier, chosen.drafter), model_kernels)
        chosen = chosen._replace(drafter=loaded)
        chosen = no_drafter(checkpoint.config.vocab_size) if count == 0 else chosen
        branching = verifies_trees(verifier)
        plans = choose_plans(count, self.verification, sampling, drafter.most_drafts, branching)
        models = Models(verifier, chosen.drafter)
        limits = choose_limits(
            models, int(self._slots), self.max_model_len, self.kv_cache_memory_bytes
        )
        reader.limit = limits.max_model_len

        weights = f" with {checkpoint.scheme.label} weights" if checkpoint.scheme.label else ""
        if checkpoint.adapter:
            weights = f" (a LoRA adapter, merged into {checkpoint.source.name}){weights}"
        paths = op_paths.describe(kernels, sampling, verifier, limits.max_model_len)
        description = (
            f"{with_revision(self.model, self.revision)}{weights} in {checkpoint.dtype} "
            f"on {_devices(mesh)}, {paths}, {chosen.description}, "
            f"{describe_plans(plans)}, context of {limits.max_model_len} tokens, "
            f"cache of up to {(limits.pages - 1) * limits.shards * PAGE_SIZE} tokens"
        )
        if advised := ", ".join(f"{name} {x:g}" for name, x in checkpoint.sampling.items()):
            description += f"; sampling by default with {advised}, from generation_config.json"
        suggestion = None
        if drafter.name == "auto" and chosen.checkpoint is None and count != 0:
            suggestion = faster_drafter(str(self.model), checkpoint.config)
        parts = (checkpoint, reader, verifier, chosen, plans, limits)
        return Setup(*parts, self.enable_prefix_caching, locations, description, suggestion)


def _devices(mesh: Mesh | None) -> str:
    if mesh is None:
        return jax.devices()[0].device_kind
    axes = " by ".join(f"{size} {axis}" for axis, size in mesh.shape.items())
    return f"{mesh.size} x {mesh.devices.flat[0].device_kind} ({axes})"

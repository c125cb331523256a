"""From the arguments of `LLM` to an engine."""

import os
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from jspec.api.requests import default_params
from jspec.checkpoints.quantization.choice import check_quantization
from jspec.decoding.state import Models
from jspec.engine.engine import Engine, Setup
from jspec.errors import check_flag, check_int
from jspec.families.checkpoint import Checkpoint
from jspec.layers.decoder import with_kernels
from jspec.loading import kernel_choice, op_paths
from jspec.loading.compilation import use_persistent_cache
from jspec.loading.device import for_this_device, warn_of_unused_accelerator
from jspec.loading.drafter_choice import DrafterChoice, faster_drafter, no_drafter, with_revision
from jspec.loading.limits import DEFAULT_SLOTS, MAX_SLOTS, choose_limits
from jspec.loading.plans import check_drafting, choose_plans, describe_plans, verifies_trees
from jspec.ops.attention import PAGE_SIZE
from jspec.ops.meshes import use_mesh
from jspec.text.prompts import PromptReader


def load_engine(
    model: str | os.PathLike[str],
    drafter: DrafterChoice,
    *,
    num_draft_tokens: int | str,
    dtype: str,
    max_model_len: int | None,
    max_num_seqs: int | None,
    kv_cache_memory_bytes: int | None,
    enable_prefix_caching: bool,
    verification: str,
    kernels: str,
    quantization: str | None,
    mesh: Mesh | None,
    revision: str | None,
    mm_processor_kwargs: Mapping[str, Any] | None,
) -> Engine:
    """All that can be checked is checked before the weights load, which may take minutes."""
    slots = DEFAULT_SLOTS if max_num_seqs is None else max_num_seqs
    slots = check_int("max_num_seqs", slots, 1, MAX_SLOTS)
    check_flag("enable_prefix_caching", enable_prefix_caching)
    if kv_cache_memory_bytes is not None:
        check_int("kv_cache_memory_bytes", kv_cache_memory_bytes, 1)
    count = check_drafting(num_draft_tokens, verification, drafter.name is not None)
    quantization = check_quantization("quantization", quantization)
    checkpoint = Checkpoint.open(model, dtype, quantization, revision, max_model_len)
    if max_model_len is not None:
        check_int("max_model_len", max_model_len, 2, checkpoint.config.max_positions)
    default_params(checkpoint)
    use_persistent_cache()
    warn_of_unused_accelerator()
    checkpoint, kernels = for_this_device(checkpoint, dtype, kernels)
    if not kernel_choice.start_kernels(kernels) or kernels == "cpu":  # Else they compile meanwhile.
        kernel_choice.choose_kernels(kernels, mesh)
    reader = PromptReader(checkpoint, mm_processor_kwargs)
    drafter.check(checkpoint, reader.tokenizer)
    drafter.check_count(count, loaded=False)
    with use_mesh(mesh):
        verifier, locations = checkpoint.load_with_locations(mesh)
        chosen = drafter.load(checkpoint, verifier, reader, drafting=count != 0)
    drafter.check_count(count, loaded=True)
    sampling, model_kernels = kernel_choice.choose_kernels(kernels, mesh)
    verifier, loaded = with_kernels((verifier, chosen.drafter), model_kernels)
    chosen = chosen._replace(drafter=loaded)
    chosen = no_drafter(checkpoint.config.vocab_size) if count == 0 else chosen
    branching = verifies_trees(verifier)
    plans = choose_plans(count, verification, sampling, drafter.most_drafts, branching)
    models = Models(verifier, chosen.drafter)
    limits = choose_limits(models, slots, max_model_len, kv_cache_memory_bytes)
    reader.limit = limits.max_model_len

    weights = f" with {checkpoint.scheme.label} weights" if checkpoint.scheme.label else ""
    if checkpoint.adapter:
        weights = f" (a LoRA adapter, merged into {checkpoint.source.name}){weights}"
    paths = op_paths.describe(kernels, sampling, verifier, limits.max_model_len)
    description = (
        f"{with_revision(model, revision)}{weights} in {checkpoint.dtype} on {_devices(mesh)}, "
        f"{paths}, {chosen.description}, "
        f"{describe_plans(plans)}, context of {limits.max_model_len} tokens, "
        f"cache of up to {(limits.pages - 1) * limits.shards * PAGE_SIZE} tokens"
    )
    if advised := ", ".join(f"{name} {x:g}" for name, x in checkpoint.sampling.items()):
        description += f"; sampling by default with {advised}, from generation_config.json"
    suggestion = None
    if drafter.name == "auto" and chosen.checkpoint is None and count != 0:
        suggestion = faster_drafter(str(model), checkpoint.config)
    parts = (checkpoint, reader, verifier, chosen, plans, limits, enable_prefix_caching, locations)
    return Engine(Setup(*parts, description, suggestion))


def _devices(mesh: Mesh | None) -> str:
    if mesh is None:
        return jax.devices()[0].device_kind
    axes = " by ".join(f"{size} {axis}" for axis, size in mesh.shape.items())
    return f"{mesh.size} x {mesh.devices.flat[0].device_kind} ({axes})"

"""From the arguments of `LLM` to all that an engine is made from."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
from jax.sharding import Mesh

from jspec.checkpoints.locations import Locations
from jspec.checkpoints.quantization.choice import check_quantization
from jspec.decoding.state import Models, Plan
from jspec.drafters.formats.self_copy import SelfCheckpoint
from jspec.errors import JspecError, check_flag, check_int
from jspec.families.checkpoint import Checkpoint
from jspec.layers.decoder import Decoder, with_kernels
from jspec.loading import op_paths
from jspec.loading.candidates import Candidate, faster_drafter
from jspec.loading.compilation import use_persistent_cache
from jspec.loading.device import for_this_device, warn_of_unused_accelerator
from jspec.loading.drafter_choice import Chosen, DrafterChoice, no_drafter, with_revision
from jspec.loading.drafter_trials import fastest
from jspec.loading.kernel_choice import choose_kernels, start_kernels
from jspec.loading.limits import DEFAULT_SLOTS, MAX_SLOTS, Limits, choose_limits
from jspec.loading.notes import Note
from jspec.loading.plans import check_drafting, choose_plans, describe_plans, verifies_trees
from jspec.ops.attention import PAGE_SIZE, pages_for
from jspec.ops.meshes import use_mesh
from jspec.text.prompts import PromptReader
from jspec.text.tokenizer import Tokenizer
from jspec.text.tokenizer_class import has_tokenizer

TRIAL_CONTEXT = 1024

Result = TypeVar("Result")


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
    note: Note | None = None  # for what the engine measures
    head_follows: bool = False  # whether `train_drafter` has changed the head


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

    def load(self, checkpoint: Checkpoint, race: Callable[[Sequence[Setup]], list[float]]) -> Setup:
        """`race` returns the speed of an engine for each setup."""
        drafter = self.drafter
        mesh = self.mesh
        count = self._draft_length
        reading = _in_background(PromptReader, checkpoint, self.mm_processor_kwargs)
        use_persistent_cache()
        warn_of_unused_accelerator()
        checkpoint, kernels = for_this_device(checkpoint, self.dtype, self.kernels)
        if not start_kernels(kernels) or kernels == "cpu":  # Else they compile meanwhile.
            choose_kernels(kernels, mesh)
        if self.mm_processor_kwargs or not any(has_tokenizer(x.folder) for x in checkpoint.sources):
            reading.result()  # A wrong argument or folder should not wait for the weights.

        def tokenizer() -> Tokenizer:
            return reading.result().tokenizer

        _ = checkpoint.settings_files
        drafter.check(checkpoint, tokenizer)
        drafter.check_count(count, loaded=False)
        with use_mesh(mesh):
            verifier, locations = checkpoint.load_with_locations(mesh)
            chosen = drafter.load(verifier, reading.result, drafting=count != 0)
        drafter.check_count(count, loaded=True)
        if checkpoint.vision and verifier.vision is None:
            reading.result().lacks_tower = True
        sampling, model_kernels = choose_kernels(kernels, mesh)
        verifier, loaded = with_kernels((verifier, chosen.drafter), model_kernels)
        chosen = chosen._replace(drafter=loaded)
        branching = verifies_trees(verifier)
        plans = choose_plans(count, self.verification, sampling, drafter.most_drafts, branching)
        subject: tuple[object, ...] = (
            checkpoint.config,
            checkpoint.dtype,
            checkpoint.scheme.label,
            verifier.digest(),
        )
        subject += (model_kernels, mesh and dict(mesh.shape), plans)

        sizes = (int(self._slots), self.max_model_len, self.kv_cache_memory_bytes)

        def setup_for(chosen: Chosen, limits: Callable[..., Limits] = choose_limits) -> Setup:
            parts = (checkpoint, reading.result(), verifier, chosen, plans)
            chosen_limits = limits(Models(verifier, chosen.drafter), *sizes)
            return Setup(*parts, chosen_limits, self.enable_prefix_caching, locations)

        def load_candidate(candidate: Candidate) -> Chosen | None:
            with use_mesh(mesh):
                if (found := drafter.load_candidate(candidate, verifier)) is None:
                    return None
            found = found._replace(drafter=with_kernels(found.drafter, model_kernels))
            if any(sizes[1:]):
                try:
                    choose_limits(Models(verifier, found.drafter), *sizes)
                except JspecError as error:
                    drafter.pass_over(candidate, f"it leaves too little for the cache. {error}")
                    return None
            return found

        def race_drafters(entrants: Sequence[Chosen]) -> list[float]:
            return race(
                [replace(setup_for(x, _trial_limits), prefix_caching=False) for x in entrants]
            )

        if drafter.name == "auto" and (count != 0 or drafter.has_options):
            # Under the other rules a seed's text depends on the drafter, so no clock may choose.
            measuring = plans[-1].verification == "coupled" and jax.process_count() == 1
            found = drafter.candidates(checkpoint, verifier, tokenizer, measuring)
            chosen = fastest(chosen, found, load_candidate, race_drafters, subject)
        chosen = no_drafter(checkpoint.config.vocab_size) if count == 0 else chosen
        setup = setup_for(chosen)
        limits = setup.limits
        setup.reader.limit = limits.max_model_len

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
        own_copy = isinstance(chosen.checkpoint, SelfCheckpoint)
        if drafter.name == "auto" and count != 0 and (chosen.checkpoint is None or own_copy):
            what = "a 4-bit copy of the model" if own_copy else "n-grams"
            suggestion = faster_drafter(str(self.model), checkpoint.config, what)
        note = Note("rounds", subject, _identity(chosen))
        return replace(setup, description=description, suggestion=suggestion, note=note)


def _in_background(function: Callable[..., Result], *arguments: Any) -> Future[Result]:
    pool = ThreadPoolExecutor(1, "jspec-load")
    future = pool.submit(function, *arguments)
    pool.shutdown(wait=False)
    return future


def _trial_limits(models: Models, *sizes: Any) -> Limits:
    """Several engines then share the memory, so on an accelerator each gets a small cache."""
    if models.verifier.kernels.platform == "cpu":
        return choose_limits(models, *sizes)  # The winner's programs then need no compiling.
    limits = choose_limits(models, 1, None, None)
    pages = min(limits.pages, 1 + pages_for(TRIAL_CONTEXT))
    length = min(limits.max_model_len, (pages - 1) * PAGE_SIZE)
    return replace(limits, max_model_len=length, pages=pages, first_pages=pages)


def _identity(chosen: Chosen) -> object:
    """A head that is trained again in its folder must not inherit what was measured before."""
    if (checkpoint := chosen.checkpoint) is None:
        return type(chosen.drafter).__name__
    changed = max(x.stat().st_mtime for x in checkpoint.source.folder.glob("*.json"))
    about = (checkpoint.source.folder, changed, checkpoint.config, checkpoint.scheme.label)
    return type(chosen.drafter).__name__, about


def _devices(mesh: Mesh | None) -> str:
    if mesh is None:
        return jax.devices()[0].device_kind
    axes = " by ".join(f"{size} {axis}" for axis, size in mesh.shape.items())
    return f"{mesh.size} x {mesh.devices.flat[0].device_kind} ({axes})"

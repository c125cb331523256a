"""Resolving the "auto" arguments of `LLM`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import cast, get_args

import jax
import numpy as np
from jax.sharding import Mesh

from jspec.decoding.batch import MIN_CAPACITY
from jspec.decoding.state import Models, Plan, Verification, empty_state
from jspec.drafters.tree import Shape
from jspec.errors import JspecError, check_choice, check_int
from jspec.meshes import agreed, in_any_process
from jspec.models.buffers import size_in_bytes
from jspec.models.parallel import DATA
from pallas_kernels import backends, verdicts

CPU_DRAFTS, ACCELERATOR_DRAFTS = 2, 3  # A CPU pays more for each extra token in a pass.
CPU_TREES = (Shape(2, 2, 2), Shape(7, 7, 4), Shape(15, 10, 4))
ACCELERATOR_TREES = (Shape(3, 3, 2), Shape(15, 10, 4), Shape(47, 15, 8))
MAX_DRAFTS = 16
DEFAULT_SLOTS, MAX_SLOTS = 8, 2**16
CACHE_SHARE = 0.6  # of the memory beside the weights; the rest is for activations


def choose_kernels(kernels: str, mesh: Mesh | None = None) -> str:
    check_choice("kernels", kernels, backends.IMPLEMENTATIONS)
    if kernels not in ("auto", "xla", backends.native_implementation()):
        raise JspecError(
            f"kernels={kernels!r} cannot run on this device ({jax.devices()[0].device_kind}); "
            'use "auto" or "xla".'
        )
    if kernels == "xla":
        return kernels
    # Each process checks its own device, but all must compile the same programs, or all raise.
    native = backends.native_implementation()
    failed = in_any_process(native != "xla" and bool(verdicts.problem(native)), mesh)
    try:
        chosen = backends.resolve(kernels)
    except ValueError as error:
        raise JspecError(str(error)) from None
    if failed and kernels != "auto":
        raise JspecError(
            'The kernels failed their self-check on another host; use "auto" or "xla".'
        )
    return "xla" if failed else chosen


def check_drafting(num_draft_tokens: int | str, verification: str, drafting: bool) -> int | None:
    """Return the fixed length of a draft, or `None` where the engine chooses."""
    check_choice("verification", verification, ("auto", *get_args(Verification)))
    if num_draft_tokens == "auto":
        return None if drafting else 0
    count = check_int('num_draft_tokens, unless "auto",', num_draft_tokens, 0, MAX_DRAFTS)
    if count and not drafting:
        raise JspecError(f"num_draft_tokens={count} needs a drafter; give one, or leave it out.")
    return count


def choose_plans(count: int | None, verification: str, kernels: str) -> list[Plan]:
    """Return the rounds to choose among, from small to large."""
    if verification == "auto":
        verification = "block" if count else "coupled"
    plain = Plan(Shape.chain(0), kernels, cast(Verification, verification))
    if count is not None:
        return [replace(plain, shape=Shape.chain(count))]
    cpu = jax.devices()[0].platform == "cpu"
    trees = CPU_TREES if cpu else ACCELERATOR_TREES
    chain = Shape.chain(CPU_DRAFTS if cpu else ACCELERATOR_DRAFTS)
    shapes = trees if verification == "coupled" else [chain]
    return [replace(plain, defers=True), *(replace(plain, shape=shape) for shape in shapes)]


def describe_plans(plans: Sequence[Plan]) -> str:
    *smaller, largest = (str(plan.shape.nodes) for plan in plans)
    sizes = f"{', '.join(smaller)} or {largest}" if smaller else largest
    form = " in a tree" if plans[-1].shape.branches else ""
    return f"{sizes} drafts a round{form}, {plans[-1].verification} verification"


def choose_max_model_len(wanted: int | None, models: Models, slots: int) -> int:
    """Return `wanted`, or else the longest context that the model allows and memory holds."""
    allowed = models.verifier.config.max_positions
    length = allowed if wanted is None else check_int("max_model_len", wanted, 2, allowed)
    capacity = _capacity_in_memory(models, slots)
    if wanted is not None and wanted > capacity:
        raise JspecError(
            f"Memory holds {slots} sequences of {capacity} tokens, not of {wanted}; lower "
            "max_model_len or max_num_seqs."
        )
    return min(length, capacity)


def _capacity_in_memory(models: Models, slots: int) -> int:
    """Return the longest cache that fits on each device."""
    mesh = models.verifier.mesh
    devices = jax.local_devices()[:1] if mesh is None else mesh.local_devices
    if stats := devices[0].memory_stats():
        memory = stats["bytes_limit"]
    elif hasattr(os, "sysconf"):  # Simulated devices share the host's memory.
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // len(devices)
    else:
        return models.verifier.config.max_positions
    arrays = {id(x): x for x in jax.tree.leaves(models)}  # What a head borrows counts once.
    weights = sum(x.addressable_shards[0].data.nbytes for x in arrays.values())
    # A prompt is read into one more row, beside the batch.
    rows = -(-slots // (1 if mesh is None else mesh.shape[DATA])) + 1
    state = jax.eval_shape(lambda: empty_state(models, rows, MIN_CAPACITY))
    multiple = float(agreed(np.array((memory - weights) / size_in_bytes(state), np.float32), mesh))
    if multiple < 1 and slots > DEFAULT_SLOTS:
        raise JspecError(
            f"max_num_seqs={slots} is too many: memory holds about {max(int(multiple * slots), 1)} "
            f"sequences, even of only {MIN_CAPACITY} tokens. Any number of prompts can share fewer."
        )
    return MIN_CAPACITY << max(int(CACHE_SHARE * multiple), 1).bit_length() - 1

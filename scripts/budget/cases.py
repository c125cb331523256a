"""The programs that an engine with default settings would compile on each card."""

import chips  # isort: skip

import itertools
from functools import cache
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from deployments import Deployment, build
from model_shapes import GEMMA_4_31B, GPT_OSS_20B, LLAMA_3_1_8B, QWEN3_30B_A3B, QWEN3_VL_8B

from jspec.decoding import programs
from jspec.decoding.state import Models, Plan
from jspec.drafters.copy_first import CopyFirstDrafter
from jspec.engine.draft_sizer import DraftSizer, FirstGuess
from jspec.loading import device, kernel_choice, limits
from jspec.loading.plans import choose_plans
from jspec.ops.attention import pages_for
from jspec.ops.buffers import size_in_bytes

CARDS = ("t4", "a100", "l4", "h100", "b200")
WEIGHTS = {
    "bfloat16": Deployment(LLAMA_3_1_8B),
    "fp8": Deployment(LLAMA_3_1_8B, jnp.float8_e4m3fn),
    "int4": Deployment(LLAMA_3_1_8B, np.uint8, group_size=128),
    "moe": Deployment(QWEN3_30B_A3B),
}
# These are counted for one card and program. Gemma's first layers all slide.
FAMILIES = {
    "gemma4_sliding": Deployment(GEMMA_4_31B),
    "gemma4_full": Deployment(GEMMA_4_31B | {"layer_types": ["full_attention"] * 60}),
    "gpt_oss": Deployment(GPT_OSS_20B, "fp4"),
    "qwen3_vl": Deployment(QWEN3_VL_8B),
}
PROGRAMS = (*itertools.product(("plain", "speculative"), (1, 32)), ("prefill", 16))
CONTEXT = 2048  # tokens in each row
LAYERS = 4  # that are compiled. Their pool has as many bytes as that of the whole model.
JAX_SHARE = 0.75  # of a card's memory, which JAX takes by default
WEIGHTS_SHARE = 0.75  # of that. A model that would take more is cut to fewer layers.


class Case(NamedTuple):
    card: str
    weights: str
    program: str
    batch: int  # rows, or a prefill's segments

    @property
    def name(self) -> str:
        return "-".join(map(str, self))


CASES = [Case(x, y, *z) for x, y, z in itertools.product(CARDS, WEIGHTS, PROGRAMS)]
CASES += [Case("h100", name, "plain", 1) for name in FAMILIES]


class Lowered(NamedTuple):
    program: jax.stages.Lowered
    models: Models  # of `LAYERS` layers
    depth: int  # of the model that they stand for
    pool: jax.ShapeDtypeStruct
    plan: Plan | None


@mock.patch.object(jax, "default_backend", lambda: "gpu")
def lower(chip: chips.Chip, case: Case, kernels: str) -> Lowered:
    whole = _models(chip, case.weights, kernels, _depth(chip, case.weights, kernels))
    slots = max(limits.DEFAULT_SLOTS, 0 if case.program == "prefill" else case.batch)
    spare = _memory(chip) - size_in_bytes(whole.verifier) - whole.drafter.step_bytes
    with mock.patch.object(limits, "spare_bytes", lambda *_: spare):
        sizes = limits.choose_limits(whole, slots, None, None)
    depth = len(whole.verifier.layers)

    models = _models(chip, case.weights, kernels, LAYERS)
    model, weights = programs.ModelDef.of(models)
    pages = sizes.pages * depth // LAYERS
    pages = sizes.window_pages * depth // LAYERS or pages  # The counting tells a pool by its size.
    state = programs.empty.eval_shape(model, weights, slots, sizes.max_model_len, pages)
    tables: Any = np.zeros((1, case.batch, pages_for(sizes.max_model_len)), np.int32)
    batch = programs.Batch(tables[..., 0], tables, tables[..., 0] > 0)
    inputs = (weights, state, batch._replace(window_tables=tables if sizes.window else None))
    if case.program == "prefill":
        (chunk,) = (x for x in sizes.chunks if x.segments == case.batch)
        plan = None
        lowered = programs.prefill.lower(
            model, *chip.place((*inputs, tables[..., 0], None)), chunk.size
        )
    else:
        plan = _plan(chip, case, kernels, whole, sizes)
        lowered = programs.rounds.lower(model, *chip.place((*inputs, np.ones(1, np.int32))), plan)
    return Lowered(lowered, models, depth, next(x.pages for x in state.cache if x.paged), plan)


def _memory(chip: chips.Chip) -> float:
    assert chip.gpu
    return JAX_SHARE * chip.gpu.memory * 2**30


def _depth(chip: chips.Chip, weights: str, kernels: str) -> int:
    verifier = _models(chip, weights, kernels, LAYERS).verifier
    tables = size_in_bytes((verifier.embedding, verifier.head))
    fitting = (WEIGHTS_SHARE * _memory(chip) - tables) // size_in_bytes(verifier.layers[0])
    return min((WEIGHTS | FAMILIES)[weights].config["num_hidden_layers"], int(fitting))


@cache
def _models(chip: chips.Chip, weights: str, kernels: str, layers: int) -> Models:
    with chip.as_default_device():
        _, chosen = kernel_choice.choose_kernels(kernels)
        dtype = jnp.float16 if device.lacks_bfloat16() else jnp.bfloat16
    case = (WEIGHTS | FAMILIES)[weights]._replace(dtype=dtype)
    verifier, head = build(case, chosen, layers=layers, abstract=True)
    return Models(verifier, CopyFirstDrafter(head))


def _plan(chip: chips.Chip, case: Case, kernels: str, whole: Models, sizes: limits.Limits) -> Plan:
    """Return plain decoding, or the draft that the engine starts with in such a batch."""
    with chip.as_default_device():
        plans = choose_plans(None, "auto", kernel_choice.choose_kernels(kernels)[0])
    if case.program == "plain":
        return plans[0]
    sizer = DraftSizer(plans, sizes, FirstGuess.of(whole))
    return sizer.usual(case.batch).plan

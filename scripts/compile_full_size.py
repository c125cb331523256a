"""Compile the whole round for some large deployments, from abstract weights. See `chips.py`.

The models are built on simulated devices, for their shapes and shardings. The script fails if a
kernel is not called, or by the rules of `round_memory.py`.
"""

import chips  # isort: skip

import re
import time
from collections import Counter
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import typer
from deployments import Deployment, abstract_call, build
from jax.sharding import Mesh
from model_shapes import (
    GEMMA_4_31B,
    GPT_OSS_20B,
    LLAMA_3_1_8B,
    MINIMAX_M2_5,
    QWEN2_5_VL_7B,
    QWEN3_5_9B,
    QWEN3_VL_8B,
)
from round_memory import cache_size, check_memory

from jspec.decoding import programs
from jspec.decoding.state import Plan
from jspec.drafters.formats.layouts import HeadLayout
from jspec.drafters.tree import Shape
from jspec.ops.meshes import DATA, MODEL

jax.config.update("jax_num_cpu_devices", 8)
# XLA may print one collective twice, as `psum.7.1` and `psum.7.2`, so the name ends at one number.
COLLECTIVE = re.compile(
    r"%([\w-]+(?:\.\d+)?)\S* = .* "
    r"(all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)


class Case(NamedTuple):
    name: str
    chip: str
    devices: int
    model: Deployment
    drafts: int


LLAMA_FP8 = Deployment(LLAMA_3_1_8B, jnp.float8_e4m3fn, HeadLayout.EAGLE1)
LLAMA_DSPARK = Deployment(LLAMA_3_1_8B, head=HeadLayout.DEEPSPEC)
QWEN_MTP = Deployment(QWEN3_5_9B, head=HeadLayout.MTP)
MINIMAX_INT8 = Deployment(MINIMAX_M2_5, np.int8, quarot=True)
CASES = {
    "llama": Case("Llama-3.1-8B, FP8", "h100", 1, LLAMA_FP8, 5),
    "dspark": Case("Llama-3.1-8B with DSpark", "h100", 1, LLAMA_DSPARK, 7),
    "mtp": Case("Qwen3.5-9B with MTP", "h100", 1, QWEN_MTP, 3),
    "qwen": Case("Qwen2.5-VL-7B", "v6e", 1, Deployment(QWEN2_5_VL_7B), 3),
    "gemma4": Case("Gemma 4 31B", "h100", 2, Deployment(GEMMA_4_31B), 3),
    "gpt-oss": Case("gpt-oss-20b, MXFP4", "h100", 1, Deployment(GPT_OSS_20B, "fp4"), 3),
    "qwen3-vl": Case("Qwen3-VL-8B", "h100", 1, Deployment(QWEN3_VL_8B), 3),
    "minimax": Case("MiniMax-M2.5, int8", "h100", 8, MINIMAX_INT8, 3),
}


def compile_case(case: Case, rows: int, capacity: int, layers: int | None) -> str:
    chip = chips.BY_NAME[case.chip]
    simulated, real = (
        Mesh(np.array(devices[: case.devices])[None], (DATA, MODEL))
        for devices in (jax.devices(), chip.devices(case.devices))
    )
    if layers:  # The cache keeps its size, so that a copy of it still stands out.
        capacity *= max(case.model.config["num_hidden_layers"] // layers, 1)
    models = build(case.model, chip.model_kernels, simulated, layers)
    model, weights, state, *inputs = abstract_call(models, rows, capacity, real)
    started = time.perf_counter()
    plan = Plan(Shape.chain(case.drafts), chip.kernels)
    compiled = programs.rounds.lower(model, weights, state, *inputs, plan).compile()
    seconds = time.perf_counter() - started

    chip.check_round(case.name, str(compiled.as_text()), plan, case.model)
    memory: Any = compiled.memory_analysis()
    check_memory(case.name, memory, model.structure.unflatten(weights).verifier, state, plan)
    sizes = (memory.argument_size_in_bytes, cache_size(state), memory.temp_size_in_bytes)
    found = Counter(kind for _, kind in sorted(set(COLLECTIVE.findall(str(compiled.as_text())))))
    cells = [
        case.name,
        f"{case.devices} x {case.chip}",
        *(f"{size / 1e9:.2f}" for size in sizes),
        f"{seconds:.0f}",
        ", ".join(f"{number} {kind}" for kind, number in found.items()) or "none",
    ]
    return f"| {' | '.join(cells)} |"


def main(
    names: Annotated[
        list[str] | None, typer.Argument(help=f"{', '.join(CASES)}; all by default.")
    ] = None,
    rows: Annotated[int, typer.Option(help="Batch size.")] = 8,
    capacity: Annotated[int, typer.Option(help="Tokens in each row's cache.")] = 4096,
    layers: Annotated[
        int | None, typer.Option(min=1, help="Fewer layers with longer caches, for a quick check.")
    ] = None,
) -> None:
    if unknown := set(names or ()) - CASES.keys():
        raise typer.BadParameter(f"unknown deployment {unknown.pop()!r}")
    print(
        "| Model | Devices | Arguments, GB | Of that, cache | Scratch, GB | Seconds | Collectives |"
    )
    print("|---|---|---|---|---|---|---|")
    for name in names or CASES:
        print(compile_case(CASES[name], rows, capacity, layers), flush=True)


if __name__ == "__main__":
    typer.run(main)

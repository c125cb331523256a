"""Lower every op and every default round for TPU, at real sizes. This needs no chip, nor libtpu.

Lowering finds an operation that Pallas refuses. Only the real compiler (see `chips.py`) finds a
kernel that spills or does not fit.
"""

import chips  # isort: skip

import itertools
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import kernel_sizes
import numpy as np
import typer
from deployments import Deployment, abstract_call, build
from kernel_sizes import BATCHES, VOCABS, Sizes
from model_shapes import LLAMA_3_1_8B, QWEN3_5_9B, QWEN3_30B_A3B, SMOLLM2_135M

from jspec.decoding import programs
from jspec.decoding.state import Models
from jspec.drafters.copy_first import CopyFirstDrafter
from jspec.loading.plans import choose_plans, verifies_trees

TPU = chips.BY_NAME["v6e"]  # Lowering is the same for every TPU.
ROWS = 32
CONTEXT = 131_072
LAYERS = 2
HEADS_OF_256 = QWEN3_5_9B | {"model_type": "qwen3"}  # Recurrent layers would ask for chains anyway.
MODELS = {
    "Heads of 64, int8": Deployment(SMOLLM2_135M, np.int8),
    "Heads of 128, 4-bit": Deployment(LLAMA_3_1_8B, np.uint8, group_size=128),
    "Heads of 256, block-FP8": Deployment(HEADS_OF_256, jnp.float8_e4m3fn, group_size=128),
    "Heads of 128, experts": Deployment(QWEN3_30B_A3B),
}


def lowered(function: Any, *arguments: Any) -> str:
    with jax.sharding.use_abstract_mesh(chips.V5E):
        return function.trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()


def check_rounds(name: str, deployment: Deployment) -> None:
    verifier, head = build(deployment, TPU.model_kernels, layers=LAYERS, abstract=True)
    arguments = abstract_call(Models(verifier, CopyFirstDrafter(head)), ROWS, CONTEXT)
    # The drafter's pool has fewer layers.
    pool = "x".join(map(str, next(x.pages.shape for x in arguments[2].cache if x.paged)))
    with TPU.as_default_device():
        plans = choose_plans(None, "auto", "tpu", None, verifies_trees(verifier))
    for plan in plans:
        label = f"{name}, {plan.shape.nodes} drafts"
        text = lowered(programs.rounds, *arguments, plan)
        TPU.check_round(label, text, plan, deployment)
        if not any(TPU.call in line and pool in line for line in text.splitlines()):
            raise SystemExit(f"{label}: no kernel reads the verifier's pages.")
        print(f"{label}: the round lowered for TPU, and verifies with JAX's kernel", flush=True)


def main(vocab: Sizes = VOCABS, batch: Sizes = BATCHES) -> None:
    for size, rows in itertools.product(vocab, batch):
        cases = kernel_sizes.sampling(rows, size, "float32")
        for op, inputs in cases.items():
            text = lowered(jax.jit(partial(op, implementation="tpu")), *inputs)
            calls = kernel_sizes.sampling_calls(op, TPU.calls_for_thresholds)
            if text.count(f"@{TPU.call}") != calls:
                raise SystemExit(f"{op.__name__}: the program does not hold {calls} kernel calls.")
        print(f"V = {size:,}, batch {rows}: {len(cases)} ops lowered for TPU", flush=True)
    for name, deployment in MODELS.items():
        check_rounds(name, deployment)


if __name__ == "__main__":
    typer.run(main)

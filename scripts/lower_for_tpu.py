"""Lower every op and the round for TPU, at real sizes. This needs neither a chip nor libtpu.

Lowering finds an operation that Pallas refuses. Only the real compiler (see `chips.py`) finds a
kernel that spills or does not fit.
"""

import chips  # isort: skip

import itertools
from functools import partial
from typing import Any

import compile_ops
import compile_round
import jax
import numpy as np
import typer
from deployments import Deployment, build
from model_shapes import QWEN3_30B_A3B

from jspec.decoding.state import Plan, empty_state
from jspec.drafters.tree import Shape
from jspec.engine.choices import ACCELERATOR_DRAFTS

(TPU,) = chips.chosen(["v6e"])  # Lowering is the same for every TPU.


def check(name: str, traced: Any, calls: int) -> None:
    if traced.lower(lowering_platforms=("tpu",)).as_text().count(f"@{TPU.call}") != calls:
        raise SystemExit(f"{name}: the lowered program does not hold {calls} Pallas kernel calls.")


def main(
    vocab: compile_ops.Sizes = compile_ops.VOCABS, batch: compile_ops.Sizes = compile_ops.BATCHES
) -> None:
    for size, rows in itertools.product(vocab, batch):
        cases = compile_ops.arguments(rows, size, "float32")
        for op, inputs in cases.items():
            traced = jax.jit(partial(op, implementation=TPU.kernels)).trace(*inputs)
            check(op.__name__, traced, compile_ops.calls_in(op, TPU))
        print(f"V = {size:,}, batch {rows}: {len(cases)} ops lowered for TPU", flush=True)
    mixture = build(Deployment(QWEN3_30B_A3B | {"num_experts": 16}), TPU.model_kernels, layers=2)
    chain = Plan(Shape.chain(ACCELERATOR_DRAFTS), TPU.kernels)
    for label, models, plan in [*compile_round.cases(TPU), ("Experts, a chain", mixture, chain)]:
        state = jax.eval_shape(
            partial(empty_state, models, compile_round.ROWS, compile_round.CAPACITY)
        )
        with jax.sharding.use_abstract_mesh(chips.V5E):
            traced = compile_round.ROUNDS.trace(models, state, np.int32(1), plan)
            text = traced.lower(lowering_platforms=("tpu",)).as_text()
        TPU.check_round(label, text, plan, models.verifier)
        print(f"{label}: the round lowered for TPU", flush=True)


if __name__ == "__main__":
    typer.run(main)

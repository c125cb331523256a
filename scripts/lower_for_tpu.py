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

from jspec.decoding.state import empty_state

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
    for label, models, plan in compile_round.cases(TPU):
        state = jax.eval_shape(
            partial(empty_state, models, compile_round.ROWS, compile_round.CAPACITY)
        )
        traced = compile_round.ROUNDS.trace(models, state, np.int32(1), plan)
        check(label, traced, TPU.calls_in_round(plan))
        print(f"{label}: the round lowered for TPU", flush=True)


if __name__ == "__main__":
    typer.run(main)

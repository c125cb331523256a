"""Compile the whole round for each chip, at the size of SmolLM2-135M, plain and quantized.

See `chips.py`. The script fails if a kernel is not called, or by the rules of `round_memory.py`.
"""

import chips  # isort: skip

import time
import warnings
from collections.abc import Iterator
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import typer
from model_shapes import SMOLLM2_135M
from round_memory import check_memory
from zeros import Zeros

from jspec.checkpoints.builder import Builder
from jspec.checkpoints.config import decoder_config
from jspec.checkpoints.decoder import build_decoder
from jspec.checkpoints.drafter import DrafterCheckpoint
from jspec.checkpoints.quantization import arrays
from jspec.checkpoints.quantization.scheme import Int8AtLoad, Scheme
from jspec.checkpoints.tensors import Tensors
from jspec.decoding.round import run_rounds
from jspec.decoding.state import Models, Plan, empty_state
from jspec.drafters.copy_first import CopyFirstDrafter
from jspec.drafters.tree import Shape
from jspec.engine.choices import ACCELERATOR_DRAFTS, ACCELERATOR_TREES
from jspec.engine.drafter_choice import BUNDLED_HEAD
from jspec.models.matrices import Weight

ROWS, CAPACITY = 8, 1024
ROUNDS = jax.jit(run_rounds, static_argnames="plan", donate_argnames="state")


class Mixed(Int8AtLoad):
    """Gives each kind of projection another scheme, so that one program holds them all."""

    def read(
        self, tensors: Tensors, name: str, outputs: int, inputs: int, dtype: jnp.dtype
    ) -> Weight:
        fp8, scales = (
            np.zeros((outputs, inputs), jnp.float8_e4m3fn),
            np.ones((outputs, inputs // 64)),
        )
        if name.endswith(("gate_proj", "up_proj")):
            return arrays.quantized(fp8, scales[:, :1], None, None, inputs, inputs, dtype)
        if name.endswith("o_proj"):
            return arrays.quantized(fp8, scales, None, None, inputs, 64, dtype)
        if name.endswith("down_proj"):
            codes, order = fp8.view(np.uint8), np.arange(inputs)
            return arrays.from_unsigned(codes, scales, scales.astype(np.uint8), order, 4, 64, dtype)
        return super().read(tensors, name, outputs, inputs, dtype)


def cases(chip: chips.Chip) -> Iterator[tuple[str, Models, Plan]]:
    tree = Plan(ACCELERATOR_TREES[-1], chip.kernels, "coupled")
    chain = Plan(Shape.chain(ACCELERATOR_DRAFTS), chip.kernels, "block")
    for label, scheme, plan in (
        ("bfloat16, a tree", Scheme(), tree),
        ("FP8, int8 and int4, a chain", Mixed(), chain),
    ):
        builder = Builder(Zeros(), jnp.bfloat16, scheme)
        verifier = build_decoder(decoder_config(SMOLLM2_135M), builder)
        verifier.kernels = chip.model_kernels
        with warnings.catch_warnings(action="ignore"):  # that the head is for other weights
            head = DrafterCheckpoint(BUNDLED_HEAD, verifier.config).load(verifier)
        yield label, Models(verifier, CopyFirstDrafter(head)), plan


def compile_for(chip: chips.Chip, models: Models, plan: Plan, rows: int, capacity: int) -> str:
    state = jax.eval_shape(lambda: empty_state(models, rows, capacity))
    weights, state, count = chip.place((models, state, np.int32(1)))
    started = time.perf_counter()
    compiled = ROUNDS.lower(weights, state, count, plan).compile()
    seconds, calls = time.perf_counter() - started, chip.kernel_calls(compiled)
    chip.check_round(chip.name, str(compiled.as_text()), plan, models.verifier)
    memory: Any = compiled.memory_analysis()
    check_memory(chip.name, memory, weights.verifier, state, plan)
    scratch = f"{memory.temp_size_in_bytes / 1e6:.0f} MB of scratch memory"
    return f"compiled at batch {rows} in {seconds:.0f} s, with {calls} kernel calls and {scratch}"


def main(
    names: chips.Names = None,
    rows: Annotated[int, typer.Option(help="Batch size.")] = ROWS,
    capacity: Annotated[int, typer.Option(help="Tokens in each row's cache.")] = CAPACITY,
) -> None:
    for chip in chips.chosen(names):
        for label, models, plan in cases(chip):
            report = compile_for(chip, models, plan, rows, capacity)
            print(f"{chip.name}, {label}: {report}", flush=True)


if __name__ == "__main__":
    typer.run(main)

"""Compile each kernel alone, at full size and in its self-check's cases. See `chips.py`.

A case fails if it does not call its kernels, if a kernel spills a register, or if it keeps a copy
of a large input in scratch memory. For a TPU, only the sampling kernels are ours to check.
"""

import chips  # isort: skip

import itertools
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import kernel_sizes
import typer
from compiler_reports import folder_of_reports, take_reports
from kernel_sizes import BATCHES, VOCABS, Sizes

from pallas_kernels import cards, products
from pallas_kernels.attention import cases as attention_cases
from pallas_kernels.attention import gpu
from pallas_kernels.products import cases as product_cases


class Program(NamedTuple):
    name: str
    jitted: Any
    arguments: Any
    calls: int
    most_scratch: int  # bytes
    instruction: str = ""  # that its PTX must hold


def sampling(chip: chips.Chip, vocabs: list[int], rows: list[int], dtype: str) -> Iterator[Program]:
    for vocab, count in itertools.product(vocabs, rows):
        for op, inputs in kernel_sizes.sampling(count, vocab, dtype).items():
            yield Program(
                f"{op.__name__}, V = {vocab:,}, batch {count}",
                jax.jit(partial(op, implementation=chip.kernels)),
                chip.place(inputs, row_major=True),
                kernel_sizes.sampling_calls(op, chip.calls_for_thresholds),
                2**19 + max(x.size for x in inputs),  # padded small arrays, and the survey's lanes
            )


def attending(chip: chips.Chip, full_size: bool) -> Iterator[Program]:
    for case in [*kernel_sizes.ATTENTION * full_size, *attention_cases.checked("gpu")]:
        queries, pages, _ = placed = chip.place(kernel_sizes.with_a_whole_pool(case))
        if pages.dtype != jnp.float32:  # Only a TPU's kernels take that.
            run = kernel_sizes.in_a_round(case, "gpu", pages.sharding.mesh)
            splits = gpu.BLOCKS_ON_A_CORE * cards.current().cores * gpu.QUERIES * queries.shape[-1]
            scratch = 4 * splits + 16 * queries.size  # their outputs, and copies of the queries
            yield Program(case.name, jax.jit(run, donate_argnums=1), placed, 1, scratch)


def multiplying(chip: chips.Chip, full_size: bool) -> Iterator[Program]:
    for case in [*product_cases.timed(tiny=False) * full_size, *product_cases.checked("gpu")]:
        rows, weights, *_ = placed = chip.place(jax.eval_shape(case.arguments))
        if rows.values.dtype != jnp.float32:
            run = jax.jit(partial(case.op, implementation="gpu"))
            fp8 = ".f32.e4m3.e4m3" if rows.values.dtype == products.FP8 else ""
            yield Program(case.name, run, placed, 1, 2**20 + weights.codes.size, fp8)


def check(chip: chips.Chip, program: Program, folder: Path) -> str:
    compiled = program.jitted.lower(*program.arguments).compile()
    calls = chip.kernel_calls(compiled)
    spills, text = take_reports(folder)
    scratch = compiled.memory_analysis().temp_size_in_bytes
    if calls != program.calls:
        return f"FAILED with {calls} kernel calls"
    if len(spills) < (1 if chip.gpu else calls):
        return f"FAILED with reports on {len(spills)} of {calls} kernels"
    if any(spills):
        return f"FAILED with register spills, by kernel: {spills}"
    if "wgmma.mma_async instructions are serialized" in text:
        return "FAILED with products that wait for each other"
    if program.instruction not in text:
        return f"FAILED without {program.instruction}"
    if scratch > program.most_scratch:
        return f"FAILED with {scratch:,} bytes of scratch memory"
    registers = [f"{x} registers, " for x in re.findall(r"Used (\d+) registers", text)]
    return f"{''.join(registers)}no spills, {scratch / 2**20:.1f} MiB of scratch memory"


def check_all(chip: chips.Chip, full_size: bool, *sizes: Any) -> bool:
    """Return whether any failed."""
    failed = False
    with folder_of_reports() as folder:
        programs = list(sampling(chip, *sizes))
        if chip.gpu:
            programs += [*attending(chip, full_size), *multiplying(chip, full_size)]
        for program in programs:
            result = check(chip, program, folder)
            print(f"{chip.name}, {program.name}: {result}", flush=True)
            failed |= result.startswith("FAILED")
    return failed


def main(
    names: chips.Names,
    vocab: Sizes = VOCABS,
    batch: Sizes = BATCHES,
    dtype: Annotated[str, typer.Option(help="Of logits: float32, bfloat16, float16.")] = "float32",
    full_size: Annotated[bool, typer.Option(help="Attention and products of real models.")] = True,
) -> None:
    chosen = chips.chosen(names)
    if lacking := [x.name for x in chosen if x.model_kernels.attention == "xla"]:
        raise typer.BadParameter(f"no kernels run on {lacking[0]}")
    failures = [chips.run_for(x, check_all, full_size, vocab, batch, dtype) for x in chosen]
    raise typer.Exit(any(failures))


if __name__ == "__main__":
    typer.run(main)

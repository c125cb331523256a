"""Compile every op for each chip, and check what the compilers made of it. See `chips.py`.

An op fails if it does not call its kernels, if a kernel spills a vector register, or if it keeps
anything as large as its input in scratch memory.
"""

import chips  # isort: skip

import itertools
import os
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import jax
import typer

import pallas_kernels as pk

VOCABS, BATCHES, DRAFTS = [49_152, 151_936, 262_144], [1, 8, 256], 3
# Enough for padded small arrays and the survey's lanes, but not for a copy of a large input.
SCRATCH_BYTES, SCRATCH_BYTES_PER_VALUE = 2**19, 1

Sizes = Annotated[list[int], typer.Option(min=1, help="May be repeated.")]


def arguments(rows: int, vocab: int, dtype: str) -> dict[Callable[..., Any], tuple[Any, ...]]:
    shape, key = jax.ShapeDtypeStruct, jax.eval_shape(jax.random.key, 0)
    x, number, count = shape((rows, vocab), dtype), shape((rows,), "f4"), shape((rows,), "i4")
    q, p = (shape((rows, length, vocab), dtype) for length in (DRAFTS, DRAFTS + 1))
    return {
        pk.softmax: (x, number),
        pk.filtered_probs: (x, number, count, number, number),
        pk.top_k_top_p_sampling_from_logits: (key, x, count, number),
        pk.top_k_top_p_sampling_from_probs: (key, x, count, number),
        pk.chain_speculative_sampling: (key, q, shape((rows, DRAFTS), "i4"), p),
    }


def calls_in(op: Callable[..., Any], chip: chips.Chip) -> int:
    return 1 if op is pk.chain_speculative_sampling else chip.calls_to_settle + 1


def ask_for_reports(folder: Path) -> None:
    os.environ.update(
        MOSAIC_GPU_DUMP_PTXAS="1",
        MOSAIC_GPU_DUMP_TO=str(folder),
        LIBTPU_INIT_ARGS=f"--xla_jf_dump_to={folder} --xla_jf_dump_llo_text=true "
        "--xla_jf_dump_llo_pass_label_regex=final_bundles",
    )


def take_spills(folder: Path) -> list[int]:
    """Return a count for each kernel that was reported on, and empty the folder."""
    spills = []
    for path in folder.iterdir():
        if path.suffix == ".ptxas":
            sizes = re.findall(r"(\d+) bytes spill (?:stores|loads)", path.read_text())
            spills += [sum(map(int, sizes))] if sizes else []
        elif re.search(r"_tpu[.\d]*-\d+-final_bundles\.txt$", path.name):
            spills.append(len(re.findall(r"\[vmem:\[#allocation\d+_spill", path.read_text())))
        path.unlink()
    return spills


def check(chip: chips.Chip, op: Callable[..., Any], inputs: tuple[Any, ...], folder: Path) -> str:
    """Return what is wrong with an op's compiled program, or nothing."""
    lowered = jax.jit(partial(op, implementation=chip.kernels))
    compiled = lowered.lower(*chip.place(inputs, row_major=True)).compile()
    calls, spills = chip.kernel_calls(compiled), take_spills(folder)
    memory: Any = compiled.memory_analysis()
    if calls != calls_in(op, chip):
        return f"{calls} kernel calls"
    # The GPU compiler does not report again on a kernel that an earlier op has used.
    if len(spills) < (1 if chip.kernels == "gpu" else calls):
        return f"the compiler reported on {len(spills)} of {calls} kernels"
    if any(spills):
        return f"register spills, by kernel: {spills}"
    values = max(x.size for x in inputs)
    if memory.temp_size_in_bytes > SCRATCH_BYTES + SCRATCH_BYTES_PER_VALUE * values:
        return f"{memory.temp_size_in_bytes:,} bytes of scratch memory"
    return ""


def main(
    names: chips.Names = None,
    vocab: Sizes = VOCABS,
    batch: Sizes = BATCHES,
    dtype: Annotated[str, typer.Option(help="float32, bfloat16 or float16.")] = "float32",
) -> None:
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        ask_for_reports(Path(folder))
        for chip, size, rows in itertools.product(chips.chosen(names), vocab, batch):
            cases = arguments(rows, size, dtype).items()
            found = {op.__name__: check(chip, op, inputs, Path(folder)) for op, inputs in cases}
            problems = "; ".join(f"{op}: {problem}" for op, problem in found.items() if problem)
            result = f"FAILED {problems}" if problems else f"{len(found)} ops, no spills"
            print(f"{chip.name}, V = {size:,}, batch {rows}: {result}", flush=True)
            failed |= bool(problems)
    raise typer.Exit(failed)


if __name__ == "__main__":
    typer.run(main)

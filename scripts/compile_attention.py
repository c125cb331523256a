"""Compile paged attention at full size for an H100, and lower it for a TPU. See `chips.py`.

Each case runs as the engine runs it: inside `shard_map` and a loop that also writes the pool. It
fails if it does not call its kernel, if that spills a register, or if scratch memory is large.
"""

import chips  # isort: skip

import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import typer
from compile_ops import ask_for_reports, take_spills
from jax import Array, lax
from jax.sharding import PartitionSpec

from pallas_kernels.attention import Visibility, cases
from pallas_kernels.attention.cases import LLAMA_8B, Heads, case
from pallas_kernels.cases import Case

TPU_TABLE_ENTRIES = 2**17
POOL_BYTES = 30 * 2**30
# Enough for the splits' outputs and a few copies of the queries, and far too little for the pool.
SCRATCH_BYTES, SCRATCH_PER_QUERY_BYTE = 2**24, 4

OTHER_MODELS = [
    case("chain of 17, batch 256, context 131,000", LLAMA_8B, [131_000] * 256, 17),
    case("tree level, 7 heads of 64", Heads(2, 7, 64), [4096] * 8, 8, tree=40),
    case("prefill of 65, 3 heads, window", Heads(8, 3, 128), [16_384] * 32, 65, window=4096),
    case("tree of 48, heads of 256, window", Heads(4, 2, 256), [16_384], 48, tree=48, window=1024),
]


def full_size(example: Case) -> tuple[Any, ...]:
    """Return the shapes of a case's arguments, with a pool that holds every layer."""
    queries, pages, visible = jax.eval_shape(example.arguments)
    count = POOL_BYTES * len(pages) // (pages.size * pages.dtype.itemsize)
    return queries, pages.update(shape=(count, *pages.shape[1:])), visible


def in_a_round(example: Case, implementation: str, mesh: Any) -> Callable[..., Any]:
    def run(queries: Array, pages: Array, visible: Visibility) -> tuple[Array, Array]:
        def layer(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            queries, pages = state
            written = jnp.tile(queries[:, :, 0, 0], (1, 2, 1)).astype(pages.dtype)
            pages = pages.at[visible.page_tables[:, 0], index].set(written)
            return example.op(queries, pages, visible, implementation=implementation), pages

        return lax.fori_loop(0, visible.context_lengths[0], layer, (queries, pages))

    whole = PartitionSpec()
    return jax.shard_map(run, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)


def compile_for_gpu(example: Case, shapes: tuple[Any, ...], folder: Path) -> str:
    if shapes[1].dtype != jnp.bfloat16:
        return "XLA"
    (chip,) = chips.chosen(["h100"])
    placed = chip.place(shapes)
    program = jax.jit(in_a_round(example, "gpu", placed[0].sharding.mesh), donate_argnums=1)
    compiled = program.lower(*placed).compile()
    reports = "".join(path.read_text() for path in folder.glob("*.ptxas"))
    calls, spills = chip.kernel_calls(compiled), take_spills(folder)
    memory: Any = compiled.memory_analysis()
    scratch = f"{memory.temp_size_in_bytes / 2**20:.1f} MiB of scratch memory"
    if calls != 1 or len(spills) != 1:
        return f"FAILED with {calls} kernel calls, and reports on {len(spills)}"
    if any(spills):
        return f"FAILED with {spills[0]} bytes of register spills"
    if "wgmma.mma_async instructions are serialized" in reports:
        return "FAILED with products that wait for each other"
    if memory.temp_size_in_bytes > SCRATCH_BYTES + SCRATCH_PER_QUERY_BYTE * 4 * shapes[0].size:
        return f"FAILED with {scratch}"
    (registers,) = re.findall(r"Used (\d+) registers", reports)
    return f"{registers} registers, no spills, {scratch}"


def lower_for_tpu(example: Case, shapes: tuple[Any, ...]) -> str:
    with jax.sharding.use_abstract_mesh(chips.V5E):
        traced = jax.jit(in_a_round(example, "tpu", chips.V5E)).trace(*shapes)
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    calls, visible = text.count("@tpu_custom_call"), shapes[2]
    if calls != (visible.mask is None and visible.page_tables.size <= TPU_TABLE_ENTRIES):
        return f"FAILED with {calls} kernel calls"
    return "JAX's kernel" if calls else "XLA"


def main() -> None:
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        ask_for_reports(Path(folder))
        long = [x for x in cases.timed(tiny=False) if x.name.endswith("16,384")]
        for example in [*long, *OTHER_MODELS, *cases.checked("gpu")]:
            shapes = full_size(example)
            gpu = compile_for_gpu(example, shapes, Path(folder))
            line = f"{example.name}. h100: {gpu}. TPU: {lower_for_tpu(example, shapes)}."
            print(line, flush=True)
            failed |= "FAILED" in line
    raise typer.Exit(failed)


if __name__ == "__main__":
    typer.run(main)

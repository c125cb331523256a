"""The full sizes at which each kernel is compiled or lowered alone."""

from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import typer
from jax import Array, lax
from jax.sharding import PartitionSpec

import pallas_kernels as pk
from pallas_kernels.attention import Visibility
from pallas_kernels.attention import cases as attention
from pallas_kernels.attention.cases import LLAMA_8B, Heads, case
from pallas_kernels.cases import Case

VOCABS = [49_152, 151_936, 262_144]
BATCHES = [1, 8, 256]
DRAFTS = 3
POOL_BYTES = 30 * 2**30

Sizes = Annotated[list[int], typer.Option(min=1, help="May be repeated.")]

ATTENTION = [
    *(x for x in attention.timed(tiny=False) if x.name.endswith("16,384")),
    case("chain of 17, batch 256, context 131,000", LLAMA_8B, [131_000] * 256, 17),
    case("tree level, 7 heads of 64", Heads(2, 7, 64), [4096] * 8, 8, tree=40),
    case("prefill of 65, 3 heads, window", Heads(8, 3, 128), [16_384] * 32, 65, window=4096),
    case("tree of 48, heads of 256, window", Heads(4, 2, 256), [16_384], 48, tree=48, window=1024),
    case("tree of 32, heads of 256", Heads(4, 2, 256), [16_384], 32, tree=32),
    case("step, heads of 256", Heads(4, 4, 256), [16_384] * 8, 1),
    case("prefill, heads of 256, window", Heads(4, 2, 256), [16_384] * 4, 64, window=1024),
]


def sampling(rows: int, vocab: int, dtype: str) -> dict[Callable[..., Any], tuple[Any, ...]]:
    """Return the shapes of each sampling op's arguments."""
    shape = jax.ShapeDtypeStruct
    key = jax.eval_shape(jax.random.key, 0)
    x = shape((rows, vocab), dtype)
    number = shape((rows,), "f4")
    count = shape((rows,), "i4")
    q, p = (shape((rows, length, vocab), dtype) for length in (DRAFTS, DRAFTS + 1))
    return {
        pk.softmax: (x, number),
        pk.filtered_probs: (x, number, count, number, number),
        pk.top_k_top_p_sampling_from_logits: (key, x, count, number),
        pk.top_k_top_p_sampling_from_probs: (key, x, count, number),
        pk.chain_speculative_sampling: (key, q, shape((rows, DRAFTS), "i4"), p),
    }


def sampling_calls(op: Callable[..., Any], calls_for_thresholds: int) -> int:
    return 1 if op is pk.chain_speculative_sampling else calls_for_thresholds + 1


def with_a_whole_pool(example: Case) -> tuple[Any, ...]:
    """Return the shapes of an attention case's arguments, with a pool that holds every layer."""
    queries, pages, visible = jax.eval_shape(example.arguments)
    count = POOL_BYTES * len(pages) // (pages.size * pages.dtype.itemsize)
    return queries, pages.update(shape=(count, *pages.shape[1:])), visible


def in_a_round(example: Case, implementation: str, mesh: Any) -> Callable[..., Any]:
    """Run attention as the engine does: inside `shard_map` and a loop that writes the pool."""

    def run(queries: Array, pages: Array, visible: Visibility) -> tuple[Array, Array]:
        def layer(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            queries, pages = state
            written = jnp.tile(queries[:, :, 0, 0], (1, 2, 1)).astype(pages.dtype)
            pages = pages.at[visible.page_tables[:, 0], index].set(written)
            return example.op(queries, pages, visible, implementation=implementation), pages

        return lax.fori_loop(0, visible.context_lengths[0], layer, (queries, pages))

    whole = PartitionSpec()
    return jax.shard_map(run, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)

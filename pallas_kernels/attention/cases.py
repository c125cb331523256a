"""The inputs on which paged attention is checked and timed."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.attention import Visibility, paged_attention
from pallas_kernels.cases import Case

PAGE = 16
DISTINCT_PAGES = 251  # A larger pool repeats them, so that making it takes no memory but its own.
TOLERANCE = 2e-2  # Each back end rounds its weights to bfloat16 at a different scale.


class Heads(NamedTuple):
    keys: int
    group: int
    dim: int


LLAMA_8B = Heads(8, 4, 128)


def case(
    name: str,
    heads: Heads,
    lengths: Sequence[int],
    count: int,
    *,
    tree: int = 0,
    window: int | None = None,
    dtype: str = "bfloat16",
    sinks: bool = False,
) -> Case:
    """Return `count` queries a row: a chain, or the last nodes of a binary tree of that size."""
    rows = len(lengths)
    width = -(-(max(lengths) + (tree or count)) // PAGE)

    def arguments() -> tuple[Any, ...]:
        rng = np.random.default_rng(0)
        queries = rng.standard_normal((rows, heads.keys, heads.group, count, heads.dim), np.float32)
        distinct = min(rows * width, DISTINCT_PAGES)
        pages = rng.standard_normal((distinct, PAGE, 2 * heads.keys, heads.dim), np.float32)
        tables = rng.permutation(rows * width).reshape(rows, width)
        context = np.array(lengths)
        depths = np.arange(count)
        mask = None
        if tree:
            seen = ancestors(tree)[-count:]
            depths = seen.sum(axis=1) - 1
            mask = jnp.tile(seen, (rows, 1, 1))
        integers = partial(jnp.asarray, dtype=jnp.int32)
        return (
            jnp.asarray(queries * 3 / heads.dim**0.5),  # sharp enough that one wrong key shows
            _repeated(jnp.asarray(pages, dtype), rows * width),
            Visibility(
                integers(tables), integers(context), integers(context[:, None] + depths), mask
            ),
        )

    logits: Any = np.linspace(0, 9, heads.keys * heads.group, dtype=np.float32).reshape(heads[:2])
    op = partial(paged_attention, window=window, sinks=logits if sinks else None)
    return Case(f"attention, {name}", op, arguments, TOLERANCE)


def checked(_kernels: str) -> list[Case]:
    """Return small cases that between them reach every branch of either chip's kernel."""
    unsplit = [300, -1, *range(0, 150, 10)]  # enough rows to fill a GPU, each with all its keys
    return [
        case("step", LLAMA_8B, unsplit, 1),
        case("prefill in a window", Heads(2, 3, 128), [333, 0, -1], 65, window=100),
        case("tree in a window", Heads(2, 7, 64), [250, 3, -1], 6, tree=40, window=90),
        case("tree with wide heads in a window", Heads(1, 2, 256), [126], 5, tree=5, window=100),
        case("chain with one wide head", Heads(1, 2, 256), [600, *[-1] * 63], 2),  # several steps
        case("chain with sinks", Heads(2, 8, 64), [200, -1, 20], 3, window=128, sinks=True),
        case("chain in float16", Heads(2, 4, 64), [200, 20], 4, dtype="float16"),
        case("chain in float32", Heads(2, 4, 128), [600, 20], 4, dtype="float32"),
    ]


def timed(tiny: bool) -> list[Case]:
    """Return one layer of Llama-3.1-8B, or cases that are small enough to interpret."""
    if tiny:
        return [case("step, batch 1, context 70", Heads(1, 4, 128), [70], 1)]
    cases = []
    for rows, context in itertools.product((1, 64), (1024, 16_384)):
        for kind, count, tree in (("step", 1, 0), ("tree", 32, 32), ("prefill", 64, 0)):
            batch = min(rows, 32) if kind == "prefill" else rows
            name = f"{kind}, batch {batch}, context {context:,}"
            cases.append(case(name, LLAMA_8B, [context] * batch, count, tree=tree))
    return cases


def ancestors(nodes: int) -> np.ndarray:
    """Return `[nodes, nodes]`: each node of a binary tree sees itself and its ancestors."""
    seen = np.eye(nodes, dtype=bool)
    for node in range(1, nodes):
        seen[node] |= seen[(node - 1) // 2]
    return seen


@partial(jax.jit, static_argnums=1)
def _repeated(pages: Array, count: int) -> Array:
    return pages[jnp.arange(count) % len(pages)]

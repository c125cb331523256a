"""Causal blocks through JAX's `ragged_paged_attention`, which shares our layout of pages.

That kernel departs from the definition in three ways:

- It adds its mask to the scores, so a NaN key spoils every query of its row if it lies in the
  block, or in the first page of a window. Keys past the block do no harm.
- It counts a window from a query's place in the cache, and so takes `positions` to be just that.
- A query that itself lies past the end of the table gets a meaningless output.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import (
    ragged_paged_attention,
    ref_ragged_paged_attention,
)

from pallas_kernels.attention.folding import Folding
from pallas_kernels.attention.layout import Visibility
from pallas_kernels.drawing import round_up

TABLE_BYTES = 2**19  # half of the scalar memory, where the kernel keeps all the page tables
# The limits of each of its two buffers
BUFFER_BYTES = 2**21
MOST_PAGES = 32
TAKES_SINKS = False  # It does not return the softmax's totals.


def refusal(pages: Array, visible: Visibility, window: int | None) -> str | None:
    """Return why JAX's kernel does not run this case, if it does not."""
    if visible.mask is not None:
        return "the kernel takes no mask"
    if pages.dtype not in (jnp.bfloat16, jnp.float32):
        return f"the kernel takes bfloat16 or float32, not {pages.dtype}"
    heads = (pages.shape[2] // 2, pages.shape[3])
    folding = Folding.of(*heads, pages.dtype)
    if (folding.stored_heads, folding.stored_dim) != heads:
        return f"the kernel takes {heads[0]} heads of {heads[1]} only when they are folded"
    if not _rows_at_once(pages, visible, window):
        return "the context is too long for the kernel's page tables"
    return None


def attend(
    queries: Array, pages: Array, visible: Visibility, window: int | None, *, interpret: bool
) -> Array:
    """See `paged_attention`."""
    rows = len(queries)
    at_once = _rows_at_once(pages, visible, window)
    if rows <= at_once:
        return _attend(queries, pages, visible, window, interpret)

    def grouped(x: Array) -> Array:
        padded = jnp.pad(x, [(0, -rows % at_once), *[(0, 0)] * (x.ndim - 1)])
        return padded.reshape(-1, at_once, *x.shape[1:])

    groups = jax.tree.map(grouped, (queries, visible))
    out = lax.map(lambda x: _attend(x[0], pages, x[1], window, interpret), groups)
    return lax.collapse(out, 0, 2)[:rows]


def _attend(
    queries: Array, pages: Array, visible: Visibility, window: int | None, interpret: bool
) -> Array:
    rows, heads, group, count, dim = queries.shape
    size = pages.shape[1]
    # The kernel needs keys in every row, so an idle one runs as if it had no context.
    tables = visible.page_tables
    lengths = jnp.maximum(visible.context_lengths, 0)
    if window is not None:  # It reads a table from its start, so we drop the pages before a window.
        skipped = jnp.maximum(lengths - window + 1, 0) // size
        entries = skipped[:, None] + jnp.arange(visible.most_pages(size, window))
        tables = jnp.take_along_axis(tables, entries, axis=1, mode="clip")
        lengths -= skipped * size

    at_once = 8 if count <= 8 else 32  # Each row pays for all the queries that share its block.
    tokens = queries.transpose(0, 3, 1, 2, 4).reshape(rows * count, heads * group, dim)
    tokens = jnp.pad(tokens.astype(pages.dtype), [(0, -len(tokens) % at_once), (0, 0), (0, 0)])
    starts = jnp.arange(rows + 1) * count
    used = jnp.array([rows])
    arguments = (tokens, pages, lengths + count, tables, starts, used)
    if interpret:
        out = jax.pure_callback(partial(_reference, window), tokens[: rows * count], *arguments)
    else:
        fit = pl.next_power_of_2(pl.cdiv(BUFFER_BYTES, pages.nbytes // len(pages)))
        with jax.default_matmul_precision("highest" if pages.dtype == jnp.float32 else "default"):
            out = ragged_paged_attention(
                *arguments,
                sliding_window=window,
                num_kv_pages_per_block=min(fit, MOST_PAGES, tables.shape[1]),
                num_queries_per_block=at_once,
            )
    out = out[: rows * count].reshape(rows, count, heads, group, dim).transpose(0, 2, 3, 1, 4)
    busy = visible.context_lengths.reshape(rows, 1, 1, 1, 1) >= 0
    return jnp.where(busy, out.astype(jnp.float32), 0.0)


def _rows_at_once(pages: Array, visible: Visibility, window: int | None) -> int:
    """Return how many rows' page tables the kernel has room for."""
    return TABLE_BYTES // (4 * round_up(visible.most_pages(pages.shape[1], window), 128)) // 8 * 8


def _reference(window: int | None, tokens: Array, pages: Array, *indices: Array) -> Any:
    """Stand in for the kernel, which Pallas cannot interpret. This needs concrete lengths."""
    known = jax.device_get(indices)
    run = jax.jit(lambda *x: ref_ragged_paged_attention(*x, *known, sliding_window=window))
    return run(tokens, pages)

"""Attention over a paged cache, for a few queries in each row."""

import importlib

import jax
from jax import Array

from pallas_kernels.attention import xla
from pallas_kernels.attention.layout import Visibility

__all__ = ["Visibility", "paged_attention"]


def paged_attention(
    queries: Array,
    pages: Array,
    visible: Visibility,
    *,
    window: int | None = None,
    implementation: str = "xla",
    interpret: bool = False,
) -> Array:
    """Return float32 outputs in the shape of the queries. This does not write the cache.

    Args:
        queries: `[B, N, G, T, D]`, already scaled. N counts key heads, and G the query heads that
            share each. They are rounded to the type of the pages.
        pages: `[P, S, 2 * N, D]`, for P pages of S tokens. Head `2 * n` holds keys, and the next
            one their values. A key that a query does not see may be NaN; no value may be.
        visible: Which keys each query sees.
        window: If given, a query sees only keys that are fewer than this many tokens before it.
    """
    if implementation == "xla":
        return xla.attend(queries, pages, visible, window)
    # Imported on use: Pallas takes a second to load.
    kernels = importlib.import_module(f"{__name__}.{implementation}")
    with jax.enable_x64(False):  # The chips' compilers take no 64-bit indices.
        return kernels.attend(queries, pages, visible, window, interpret=interpret)

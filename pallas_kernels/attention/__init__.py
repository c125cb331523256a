"""Attention over a paged cache, for a few queries in each row."""

import importlib
from typing import Any

import jax
from jax import Array

from pallas_kernels.attention import xla
from pallas_kernels.attention.layout import Visibility

__all__ = ["Visibility", "paged_attention", "refusal"]


def paged_attention(
    queries: Array,
    pages: Array,
    visible: Visibility,
    *,
    window: int | None = None,
    sinks: Array | None = None,
    implementation: str = "xla",
    platform: str | None = None,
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
        sinks: `[N, G]`, a logit for each query head that joins only the softmax's denominator.
        platform: The one that XLA's form of the op is chosen for; by default JAX's.
    """
    if implementation == "xla" or refusal(
        implementation, pages, visible, window, sinks is not None
    ):
        return xla.attend(queries, pages, visible, window, platform or jax.default_backend(), sinks)
    more = {} if sinks is None else {"sinks": sinks}
    with jax.enable_x64(False):  # The chips' compilers take no 64-bit indices.
        attend = _kernels(implementation).attend
        return attend(queries, pages, visible, window, interpret=interpret, **more)


def refusal(
    implementation: str, pages: Array, visible: Visibility, window: int | None, sinks: bool = False
) -> str | None:
    """Return why a chip's kernel leaves this case to XLA, if it does. Only shapes are read."""
    if sinks and not _kernels(implementation).TAKES_SINKS:
        return "the kernel takes no attention sinks"
    return _kernels(implementation).refusal(pages, visible, window)


def _kernels(implementation: str) -> Any:
    return importlib.import_module(f"{__name__}.{implementation}")  # Pallas takes a second to load.

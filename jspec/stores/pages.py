"""The paged cache of keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from jspec.ops import buffers, kernels
from jspec.ops.attention import (
    NULL_PAGE,
    Access,
    Heads,
    HeadShape,
    Pages,
    PageTables,
    cached_attention,
    causal_attention,
    empty_pages,
    move_entries,
)
from jspec.ops.matrices import STATIC
from jspec.stores.base import Accepted, Cache, Placement, Store


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KVCache(Store):
    paged: ClassVar[bool] = True

    pages: Pages
    layers: int = field(metadata=STATIC)
    # The CPU kernels order the values inside a page in their own way, and only they can read it.
    cpp: bool = field(default=False, metadata=STATIC)
    slides: bool = field(default=False, metadata=STATIC)
    # Those of the rows of one call, if its pages are a pool of their own
    tables: PageTables | None = None

    @classmethod
    def empty(cls, heads: HeadShape, layers: int, count: int, dtype: DTypeLike) -> "KVCache":
        return cls(empty_pages(heads, count * layers, dtype), layers, kernels.current().cpp)

    def attend_heads(
        self, layer: Array | int, at: Placement, window: int | None, heads: Heads
    ) -> tuple[Float[Array, "B T Q"], "KVCache"]:
        assert self.cpp == kernels.current().cpp, "Other kernels laid out these pages."
        at = self._placed(at)
        access = Access(self.layers, layer, at.cache_indices, at.within(window), at.live, window)
        mixed, pages = cached_attention(self.pages, access, heads)
        return mixed, replace(self, pages=pages)

    def stored(self, layer: int, at: Placement, heads: Heads) -> "KVCache":
        """Only store. XLA drops the unused attention, and a window of 1 costs a CPU little."""
        return self.attend_heads(layer, at, 1, heads)[1]

    def committed(self, at: Placement, pending: Sequence[None], accepted: Accepted) -> "KVCache":
        """What lies past a row's length is masked, so only a tree's path has to move."""
        if at.visible.mask is None:
            return self
        start, path, _ = accepted
        tables = self._placed(at).visible.page_tables
        moves = (tables, start[:, None] + path, buffers.span(start, path.shape[1]))
        return replace(self, pages=move_entries(self.pages, self.layers, *moves))

    def _placed(self, at: Placement) -> Placement:
        if self.tables is None:
            return at
        own = jnp.where(at.visible.page_tables == NULL_PAGE, NULL_PAGE, self.tables)
        return at._replace(visible=at.visible._replace(page_tables=own))


def is_sliding(store: object) -> bool:
    return isinstance(store, KVCache) and store.slides


def with_window_tables(cache: Cache, tables: PageTables | None) -> Cache:
    return tuple(replace(x, tables=tables) if is_sliding(x) else x for x in cache)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NoPages:
    dtype: DTypeLike = field(metadata=STATIC)
    last: Float[Array, "B T 2*N*D"] | None = None  # keys and values, for a layer that borrows them

    def attend_heads(
        self, layer: Array | int, at: Placement, window: int | None, heads: Heads
    ) -> tuple[Float[Array, "B T Q"], "NoPages"]:
        if heads.only_queries and self.last is not None:
            heads = heads._replace(qkv=jnp.concatenate([heads.qkv, self.last], axis=-1))
        last = heads.qkv[..., heads.shape.queries * heads.shape.dim :]
        return causal_attention(heads, window, self.dtype), replace(self, last=last)


@dataclass(frozen=True)
class PageLayout:
    paged: ClassVar[bool] = True

    heads: HeadShape
    slides: bool = False

    def empty(self, layers: int, pages: int, slots: int, dtype: DTypeLike) -> KVCache:
        return replace(KVCache.empty(self.heads, layers, pages, dtype), slides=self.slides)

    def unstored(self, dtype: DTypeLike) -> NoPages:
        return NoPages(dtype)

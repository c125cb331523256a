"""The paged cache of keys and values, and attention over it."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int, Shaped

from jspec.cpu import ops
from jspec.models import buffers, kernels
from jspec.models.attention import Heads, Positions
from jspec.models.config import HeadShape
from jspec.models.float16 import cast_activation, nan_if_too_large
from pallas_kernels.attention import Visibility, paged_attention
from pallas_kernels.attention.folding import Folding
from pallas_kernels.attention.layout import value_type

PAGE_SIZE = 16  # tokens
NULL_PAGE = 0  # No row owns it. It takes the writes of padding and of idle rows.
BROKEN_VALUE, LARGEST_OUTPUT = 1e38, 1e10  # See `_safe_to_mask`.

PageTables = Int[Array, "B W"]  # each row's pages in order, and then `NULL_PAGE`


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def consecutive_pages(rows: int, capacity: int) -> tuple[PageTables, int]:
    """Give each row pages for `capacity` tokens. Also return how many the cache then needs."""
    count = 1 + rows * pages_for(capacity)
    return jnp.arange(1, count, dtype=jnp.int32).reshape(rows, -1), count


class Placement(NamedTuple):
    """Where a block of tokens stands: how it is rotated, where it is cached, what it sees."""

    positions: Positions
    cache_indices: Int[Array, "B T"]
    visible: Visibility
    block_positions: Int[Array, "B M"] | None = None  # in the text, of every node of a tree
    live: Bool[Array, "B T"] | None = None  # False for padding, which no live token may see

    @classmethod
    def chain(cls, tables: PageTables, start: Int[Array, " B"], count: int) -> "Placement":
        """Place `count` consecutive text tokens after each row's first `start`."""
        indices = buffers.span(start.astype(jnp.int32), count)
        lengths = jnp.where(tables[:, 0] == NULL_PAGE, -1, start).astype(jnp.int32)
        return cls(indices, indices, Visibility(tables, lengths, indices))

    @classmethod
    def tree(
        cls, tables: PageTables, start: Int[Array, " B"], lineage: Bool[Array, "B N N"]
    ) -> "Placement":
        """Place N nodes there. Each sees the text, and its lineage: itself and its ancestors."""
        _, indices, visible, *_ = cls.chain(tables, start, lineage.shape[1])
        positions = indices[:, :1] + lineage.sum(axis=2, dtype=jnp.int32) - 1
        visible = visible._replace(positions=positions, mask=lineage)
        return cls(positions, indices, visible, positions)

    def part(self, start: Int[Array, ""], count: int) -> "Placement":
        """Keep `count` nodes of a tree. The others must be in the cache, or be seen by none."""

        def cut(x: Array) -> Array:
            return lax.dynamic_slice_in_dim(x, start, count, axis=1)

        tables, lengths, positions, mask = self.visible
        assert mask is not None
        visible = Visibility(tables, lengths, cut(positions), cut(mask))
        return self._replace(
            positions=cut(self.positions), cache_indices=cut(self.cache_indices), visible=visible
        )

    def shifted(self, shift: Int[Array, " B"]) -> "Placement":
        """Move each row's rotary positions, as the images before them do."""
        return self._replace(positions=self.positions + shift[:, None])

    def without_padding(self, x: Float[Array, "B T H"]) -> Float[Array, "B T H"]:
        """Make padding zeros. It stays so from layer to layer, and the CPU kernels skip it."""
        if self.live is None or not kernels.current().native:
            return x
        return jnp.where(self.live[..., None], x, 0)

    def within(self, window: int | None) -> Visibility:
        """The attention op applies a window to the context. This applies it inside a tree."""
        visible = self.visible
        if window is None or visible.mask is None or self.block_positions is None:
            return visible
        near = self.block_positions[:, None] > visible.positions[..., None] - window
        return visible._replace(mask=visible.mask & near)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KVCache:
    """The keys and values of P pages of S tokens, in each of L layers.

    Page `p` of layer `l` is at `p * L + l`. Head `2 * n` holds keys, and the next one their values.
    """

    pages: Shaped[Array, "P*L S 2*N D"]  # of `buffers.stored_type`
    layers: int = field(metadata={"static": True})
    # The CPU kernels order the values inside a page in their own way, and only they can read it.
    native: bool = field(default=False, metadata={"static": True})

    @classmethod
    def empty(cls, heads: HeadShape, layers: int, count: int, dtype: DTypeLike) -> "KVCache":
        native = kernels.current().native
        keys = heads.keys
        channels = ops.padded_channels(heads.dim) if native else heads.dim
        if kernels.current().attention == "tpu":
            *_, keys, channels = Folding.of(keys, channels, dtype)
        shape = (count * layers, PAGE_SIZE, 2 * keys, channels)
        return cls(jnp.zeros(shape, buffers.stored_type(dtype)), layers, native)

    def attend_heads(
        self, layer: Array | int, at: Placement, window: int | None, heads: Heads
    ) -> tuple[Float[Array, "B T Q"], "KVCache"]:
        """Apply RoPE, and `attend`."""
        if not self.native:
            return heads.attended(partial(self.attend, layer, at, window))
        qkv, dim, waves = heads.qkv, heads.shape.dim, [x[:, 0] for x in heads.rotary]
        where = (at.cache_indices, at.within(window), at.live, window)
        pages, mixed = ops.attention(self.pages, self.layers, layer, qkv, dim, waves, *where)
        return mixed, replace(self, pages=pages)

    def stored(self, layer: int, at: Placement, heads: Heads) -> "KVCache":
        """Only store. XLA drops the unused attention, and a window of 1 costs a CPU little."""
        return self.attend_heads(layer, at, 1, heads)[1]

    def attend(
        self, layer: Array | int, at: Placement, window: int | None, q: Array, k: Array, v: Array
    ) -> tuple[Array, "KVCache"]:
        """Store a block's keys and values, then attend over the cache. Shapes: `Heads.attended`.

        Every row is stored before any is read, so rows may be consecutive parts of one prompt.
        """
        chosen, dtype = kernels.current(), value_type(self.pages)
        on_tpu = chosen.attention == "tpu"
        entries = _safe_to_mask(
            cast_activation(k, dtype), cast_activation(v, dtype), additive_mask=on_tpu
        )
        if on_tpu:
            folding = Folding.of(k.shape[1], k.shape[3], dtype)
            entries = jax.tree.map(folding.entries, entries)
            q = folding.queries(q)
        new = lax.collapse(jnp.stack(entries, axis=2), 1, 3).swapaxes(1, 2)
        cache = self.written(layer, at.visible.page_tables, at.cache_indices, new)
        visible = at.within(window)
        mixed = paged_attention(
            nan_if_too_large(q, dtype),
            cache.pages,
            visible._replace(page_tables=self._of_layer(visible.page_tables, layer)),
            window=window,
            implementation=chosen.attention,
            platform=chosen.platform,
            interpret=chosen.interpret,
        )
        if on_tpu:
            mixed = folding.outputs(mixed)
            mixed = jnp.where(jnp.abs(mixed) < LARGEST_OUTPUT, mixed, jnp.nan)
        return mixed, cache

    def moved(
        self, tables: PageTables, sources: Int[Array, "B T"], targets: Int[Array, "B T"]
    ) -> "KVCache":
        """Copy entries towards the start of each row, as committing a path of a tree needs."""
        if self.native:
            return replace(self, pages=ops.move(self.pages, self.layers, tables, sources, targets))
        layers, (page, offset) = jnp.arange(self.layers)[:, None, None], _locate(tables, sources)
        entries = self.pages.at[self._of_layer(page, layers), offset].get(mode="promise_in_bounds")
        return self.written(layers, tables, targets, entries)

    def written(
        self,
        layer: Array | int,
        tables: PageTables,
        indices: Int[Array, "B T"],
        entries: Shaped[Array, "*layers B T 2*N D"],
    ) -> "KVCache":
        page, offset = _locate(tables, indices)
        bits = lax.bitcast_convert_type(entries, self.pages.dtype)
        if page.size == 1 and kernels.current().platform == "gpu":
            # XLA takes a launch more to write one entry than to write two.
            page = jnp.append(page, jnp.full_like(page, NULL_PAGE), axis=1)
            offset = jnp.tile(offset, 2)
        places = self.pages.at[self._of_layer(page, layer), offset]
        return replace(self, pages=places.set(bits, mode="promise_in_bounds"))

    def _of_layer(self, page: Array, layer: Array | int) -> Array:
        return (page * self.layers + layer).astype(jnp.int32)


def _locate(
    tables: PageTables, indices: Int[Array, "B T"]
) -> tuple[Int[Array, "B T"], Int[Array, "B T"]]:
    """Return the page of each row's tokens, and their offsets in it."""
    number, offset = jnp.divmod(indices, PAGE_SIZE)
    return jnp.take_along_axis(tables, number, axis=1, mode="fill", fill_value=NULL_PAGE), offset


def _safe_to_mask(
    k: Float[Array, "B N T D"], v: Float[Array, "B N T D"], additive_mask: bool
) -> tuple[Float[Array, "B N T D"], Float[Array, "B N T D"]]:
    """Encode entries that are not finite, so that only the queries that see them give NaN.

    A masked entry still has its value multiplied by 0, so no stored value may be NaN. The NaN moves
    to the key instead, whose score the mask replaces. An additive mask would let that through too,
    so there the entry gets a huge finite value, which `attend` turns back into NaN.
    """
    assert not additive_mask or v.dtype != jnp.float16, "It cannot hold BROKEN_VALUE."
    sound = jnp.isfinite(k) & jnp.isfinite(v)
    if additive_mask:  # Else one NaN channel spoils the score, and a GPU saves a launch.
        sound = sound.all(axis=-1, keepdims=True)
    key, value = (0, BROKEN_VALUE) if additive_mask else (jnp.nan, 0)
    return jnp.where(sound, k, key), jnp.where(sound, v, value)

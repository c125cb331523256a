"""The cache of keys and values, and attention over it."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int, Shaped

from jspec.models import buffers, pages
from jspec.models.attention import Positions
from jspec.models.config import DecoderConfig
from jspec.models.pages import PAGE

Fused = Literal["cudnn", "xla"] | None  # an implementation of `jax.nn.dot_product_attention`
BROKEN_VALUE, LARGEST_OUTPUT = 1e38, 1e10  # See `_safe_to_mask`.


class Placement(NamedTuple):
    """Where a block of tokens stands: how it is rotated, where it is cached, what it sees."""

    positions: Positions
    cache_indices: Int[Array, "B T"]
    mask: Bool[Array, "B T S"]
    places: Int[Array, "B S"]  # in the text, of each cache index; they differ only in a tree
    first: Int[Array, " B"]  # No token sees an index below this.

    @classmethod
    def chain(cls, start: Int[Array, " B"], count: int, capacity: int) -> "Placement":
        """Place `count` consecutive text tokens after each row's first `start`."""
        indices, places = buffers.span(start, count), buffers.span(0 * start, capacity)
        return cls(indices, indices, indices[:, :, None] >= places[:, None], places, 0 * start)

    @classmethod
    def tree(
        cls, start: Int[Array, " B"], lineage: Bool[Array, "B N N"], capacity: int
    ) -> "Placement":
        """Place N nodes there. Each sees the text, and its lineage: itself and its ancestors."""
        rows, count, _ = lineage.shape
        indices, places = buffers.span(start, count), buffers.span(0 * start, capacity)
        text = jnp.broadcast_to((places < start[:, None])[:, None], (rows, count, capacity))
        mask = buffers.write(
            lax.collapse(text, 0, 2),
            jnp.repeat(indices, count, axis=0),
            lax.collapse(lineage, 0, 2),
        )
        positions = start[:, None] + lineage.sum(axis=2, dtype=start.dtype) - 1
        places = buffers.write(places, indices, positions)
        return cls(positions, indices, mask.reshape(text.shape), places, 0 * start)

    def part(self, start: Int[Array, ""], count: int) -> "Placement":
        """Keep `count` of the tokens. The others must be in the cache, or be seen by none."""
        cut = (lax.dynamic_slice_in_dim(x, start, count, axis=1) for x in self[:3])
        return Placement(*cut, self.places, self.first)  # type: ignore[call-arg]

    def shifted(self, shift: Int[Array, " B"]) -> "Placement":
        """Move each row's rotary positions, as the images before them do."""
        return self._replace(positions=self.positions + shift[:, None])

    def within(self, window: int | None) -> "Placement":
        """Let each token see only the last `window` tokens, itself included."""
        if window is None:
            return self
        earliest = buffers.read(self.places, self.cache_indices) - window + 1
        mask = self.mask & (self.places[:, None] >= earliest[:, :, None])
        return self._replace(mask=mask, first=jnp.maximum(earliest.min(axis=1), 0))


class KVCache(NamedTuple):
    """One layer's keys and values, as `buffers.to_bits` stores them.

    A pass uses the first rows, so a batch that is partly idle need not be copied to run.
    """

    keys: Shaped[Array, "R N S D"]
    values: Shaped[Array, "R N S D"]

    @classmethod
    def empty(cls, config: DecoderConfig, rows: int, capacity: int, dtype: DTypeLike) -> "KVCache":
        shape = (rows, config.num_kv_heads, capacity, config.head_dim)
        return cls(buffers.empty(shape, dtype), buffers.empty(shape, dtype))

    @property
    def capacity(self) -> int:
        return self.keys.shape[2]

    def attend(
        self, at: Placement, q: Array, k: Array, v: Array, fused: Fused = None
    ) -> tuple[Array, "KVCache"]:
        """Store a block's keys and values, then attend over the cache. Shapes: see `Attend`."""
        dtype = buffers.from_bits(self.keys).dtype
        at_once = bool(fused) and self.capacity % PAGE == 0
        entries = _safe_to_mask(k.astype(dtype), v.astype(dtype), additive_mask=at_once)
        cache = self._written(at.cache_indices, *(lax.collapse(x, 0, 2) for x in entries))
        if at_once:
            return _at_once(cache, at, q, fused), cache
        ends = (x.astype(jnp.int32) for x in (at.first, at.cache_indices.max(axis=1)))
        return pages.attend(pages.Stored(*cache), pages.Queries(q, at.mask, *ends)), cache

    def moved(self, sources: Int[Array, "B T"], targets: Int[Array, "B T"]) -> "KVCache":
        """Copy entries within each row, as committing a path of a tree needs."""
        indices = jnp.repeat(sources, self.keys.shape[1], axis=0)
        return self._written(targets, *(buffers.read(lax.collapse(x, 0, 2), indices) for x in self))

    def _written(self, indices: Int[Array, "B T"], *new: Shaped[Array, "B*N T D"]) -> "KVCache":
        indices = jnp.repeat(indices, self.keys.shape[1], axis=0)
        pairs = zip(self, new, strict=True)
        return KVCache(
            *(
                buffers.write(lax.collapse(old, 0, 2), indices, x).reshape(old.shape)
                for old, x in pairs
            )
        )


def _safe_to_mask(
    k: Float[Array, "B N T D"], v: Float[Array, "B N T D"], additive_mask: bool
) -> tuple[Float[Array, "B N T D"], Float[Array, "B N T D"]]:
    """Encode entries that are not finite, so that only the queries that see them give NaN.

    A masked entry still has its value multiplied by 0, so no stored value may be NaN. The NaN moves
    to the key instead, whose score the mask replaces. An additive mask would let that through too,
    so there the entry gets a huge finite value, which `_at_once` turns back into NaN.
    """
    sound = (jnp.isfinite(k) & jnp.isfinite(v)).all(axis=-1, keepdims=True)
    key, value = (0, BROKEN_VALUE) if additive_mask else (jnp.nan, 0)
    return jnp.where(sound, k, key), jnp.where(sound, v, value)


def _at_once(
    cache: KVCache, at: Placement, q: Float[Array, "B N G T D"], fused: Fused
) -> Float[Array, "B N G T D"]:
    """Each key head becomes a row of its own, which gives JAX's layout without a copy."""
    rows, heads, _, count, _ = q.shape
    keys, values = (lax.collapse(buffers.from_bits(x), 0, 2)[:, :, None] for x in cache)

    def for_all_rows(x: Array, fill: int) -> Array:
        padding = [(0, len(keys) - len(x), 0), *[(0, 0, 0)] * (x.ndim - 1)]
        return lax.pad(x, jnp.asarray(fill, x.dtype), padding)

    lengths = jnp.minimum(at.cache_indices.max(axis=1) + 1, cache.capacity).astype(jnp.int32)
    mixed = jax.nn.dot_product_attention(
        for_all_rows(lax.collapse(q, 0, 2).swapaxes(1, 2).astype(keys.dtype), 0),
        keys,
        values,
        mask=for_all_rows(jnp.repeat(at.mask, heads, axis=0), 1)[:, None],
        scale=1.0,
        query_seq_lengths=jnp.full(len(keys), count, jnp.int32),
        key_value_seq_lengths=for_all_rows(jnp.repeat(lengths, heads), 1),
        implementation=fused,
    )
    mixed = mixed[: rows * heads].swapaxes(1, 2).reshape(q.shape).astype(jnp.float32)
    return jnp.where(jnp.abs(mixed) < LARGEST_OUTPUT, mixed, jnp.nan)

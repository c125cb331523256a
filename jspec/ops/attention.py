"""Rotary positions, and attention over pages of keys and values or over a whole image."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int, Shaped

from jspec.cpu import calls
from jspec.ops import buffers, kernels
from jspec.ops.float16 import cast_activation, nan_if_too_large
from jspec.ops.kernels import Op
from jspec.ops.products import product
from pallas_kernels.attention import Visibility, paged_attention
from pallas_kernels.attention.folding import Folding
from pallas_kernels.attention.layout import value_type

PAGE_SIZE = 16  # tokens
NULL_PAGE = 0  # No row owns it. It takes the writes of padding and of idle rows.
# See `_safe_to_mask`.
BROKEN_VALUE = 1e38
LARGEST_OUTPUT = 1e10
QUERIES_AT_ONCE = 256
MASKED = -1e30

Positions = Int[Array, "B T *axes"]  # in an image: time, row and column
PageTables = Int[Array, "B W"]  # each row's pages in order, and then `NULL_PAGE`
Memory = TypeVar("Memory")
# Page `p` of layer `l` is at `p * L + l`. Head `2 * n` holds keys, and the next one their values.
Pages = Shaped[Array, "P*L S 2*N D"]  # of `buffers.stored_type`


class HeadShape(NamedTuple):
    queries: int
    keys: int
    dim: int


class Rope(NamedTuple):
    """With no frequencies, nothing is rotated."""

    frequencies: tuple[float, ...] = ()  # radians per position, one for each pair of channels
    scale: float = 1.0  # multiplies the rotated queries and keys
    sections: tuple[int, ...] = ()  # M-RoPE: how many frequencies follow each axis
    interleaved: bool = False  # whether the axes take turns, or each has a run of frequencies

    @property
    def axes(self) -> Int[np.ndarray, " R"]:
        if not self.interleaved:
            return np.repeat(np.arange(len(self.sections)) % 3, self.sections)
        turns, axes = np.divmod(np.arange(len(self.frequencies)), 3)
        return np.where(turns < np.take(self.sections, axes), axes, 0)


class Rotary(NamedTuple):
    cos: Float[Array, "B 1 T R"]
    sin: Float[Array, "B 1 T R"]

    @classmethod
    def at(cls, positions: Positions, rope: Rope) -> "Rotary":
        if positions.ndim == 2:
            positions = positions[..., None]
        elif not rope.sections:
            positions = positions[..., :1]
        else:
            positions = positions[..., rope.axes]
        angles = positions[:, None] * jnp.array(rope.frequencies, jnp.float32)
        # Without the barrier, XLA recomputes cos and sin for every head of every layer.
        waves = (jnp.cos(angles) * rope.scale, jnp.sin(angles) * rope.scale)
        return cls(*map(jax.lax.optimization_barrier, waves))

    def apply(self, x: Float[Array, "B N T D"]) -> Float[Array, "B N T D"]:
        """Apply RoPE. With partial RoPE, channels past the rotary dimension are unchanged."""
        pairs = self.cos.shape[-1]
        a, b, rest = jnp.split(x, [pairs, 2 * pairs], axis=-1)
        turned = [a * self.cos - b * self.sin, b * self.cos + a * self.sin]
        return jnp.concatenate([*turned, rest], axis=-1)


class Heads(NamedTuple):
    """A block's queries, keys and values, before RoPE."""

    qkv: Float[Array, "B T X"]  # the query heads, the N key heads and the N value heads
    rotary: Rotary
    shape: HeadShape
    sinks: Float[Array, " queries"] | None = None  # logits that only join the softmax's total

    @property
    def only_queries(self) -> bool:
        """Whether it reads the keys and values that another layer has stored."""
        return self.qkv.shape[2] == self.shape.queries * self.shape.dim

    @property
    def filled(self) -> Float[Array, "B T X"]:
        """`qkv`, with zeros for any keys and values that it lacks."""
        lacking = 2 * self.shape.keys * self.shape.dim
        return jnp.pad(self.qkv, ((0, 0), (0, 0), (0, lacking))) if self.only_queries else self.qkv

    @property
    def grouped_sinks(self) -> Float[Array, "N G"] | None:
        return None if self.sinks is None else self.sinks.reshape(self.shape.keys, -1)

    def split(self) -> list[Float[Array, "B heads T D"]]:
        queries, keys, dim = self.shape
        rows, count, _ = self.qkv.shape
        heads = self.filled.reshape(rows, count, -1, dim).swapaxes(1, 2)
        return jnp.split(heads, [queries, queries + keys], axis=1)

    def attended(
        self, attend: Callable[[Array, Array, Array], tuple[Array, Memory]]
    ) -> tuple[Float[Array, "B T Q"], Memory]:
        """Call `attend` on scaled queries `[B, N, G, T, D]`, and keys and values `[B, N, T, D]`.

        G counts the query heads of each KV head. It returns outputs in the shape of the queries.
        """
        q, k, v = self.split()
        rows, kv_heads, count, dim = k.shape
        q = (self.rotary.apply(q) * dim**-0.5).reshape(rows, kv_heads, -1, count, dim)
        mixed, memory = attend(q, self.rotary.apply(k), v)
        return join_heads(lax.collapse(mixed, 1, 3)), memory


def join_heads(heads: Float[Array, "B N T D"]) -> Float[Array, "B T N*D"]:
    return lax.collapse(heads.swapaxes(1, 2), 2)


class Access(NamedTuple):
    """Where a block's entries go in one of L `layers`, and which keys its queries see."""

    layers: int
    layer: Int[Array, ""] | int
    indices: Int[Array, "B T"]
    visible: Visibility
    live: Bool[Array, "B T"] | None
    window: int | None


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def consecutive_pages(rows: int, capacity: int) -> tuple[PageTables, int]:
    """Give each row pages for `capacity` tokens. Also return how many the cache then needs."""
    count = 1 + rows * pages_for(capacity)
    return jnp.arange(1, count, dtype=jnp.int32).reshape(rows, -1), count


@Op
def entry_shape(heads: HeadShape, dtype: DTypeLike) -> tuple[int, int]:
    """Return the last two axes of the pages."""
    return 2 * heads.keys, heads.dim


entry_shape.on("cpp")(lambda heads, dtype: (2 * heads.keys, calls.padded_channels(heads.dim)))


@entry_shape.on("tpu attention")
def _(heads: HeadShape, dtype: DTypeLike) -> tuple[int, int]:
    *_, keys, channels = Folding.of(heads.keys, heads.dim, dtype)
    return 2 * keys, channels


def empty_pages(heads: HeadShape, count: int, dtype: DTypeLike) -> Pages:
    return jnp.zeros((count, PAGE_SIZE, *entry_shape(heads, dtype)), buffers.stored_type(dtype))


@Op
def cached_attention(pages: Pages, at: Access, heads: Heads) -> tuple[Float[Array, "B T Q"], Pages]:
    """Apply RoPE, store a block's keys and values, and attend over the pages.

    Every row is stored before any is read, so rows may be consecutive parts of one prompt.
    """

    def attend(q: Array, k: Array, v: Array) -> tuple[Array, Pages]:
        entries = _safe_to_mask(k, v, pages, additive_mask=False)
        written = pages if heads.only_queries else _stored(pages, at, *entries)
        return _attend(written, at, q, heads.grouped_sinks), written

    return heads.attended(attend)


@cached_attention.on("cpp")
def _(pages: Pages, at: Access, heads: Heads) -> tuple[Float[Array, "B T Q"], Pages]:
    waves = [x[:, 0] for x in heads.rotary]
    indices = jnp.full_like(at.indices, -1) if heads.only_queries else at.indices
    where = (indices, at.visible, at.live, at.window)
    pages, mixed = calls.attention(
        pages, at.layers, at.layer, heads.filled, heads.shape.dim, waves, *where, heads.sinks
    )
    return mixed, pages


@cached_attention.on("tpu attention")
def _(pages: Pages, at: Access, heads: Heads) -> tuple[Float[Array, "B T Q"], Pages]:
    folding = Folding.of(heads.shape.keys, heads.shape.dim, value_type(pages))

    def attend(q: Array, k: Array, v: Array) -> tuple[Array, Pages]:
        entries = map(folding.entries, _safe_to_mask(k, v, pages, additive_mask=True))
        written = pages if heads.only_queries else _stored(pages, at, *entries)
        sinks = None if heads.sinks is None else folding.sinks(heads.sinks)
        mixed = folding.outputs(_attend(written, at, folding.queries(q), sinks))
        return jnp.where(jnp.abs(mixed) < LARGEST_OUTPUT, mixed, jnp.nan), written

    return heads.attended(attend)


@Op
def full_attention(heads: Heads, dtype: DTypeLike) -> Float[Array, "B T Q"]:
    """Apply RoPE, and let each token see every token of its row. Products are taken in `dtype`."""

    def attend(q: Array, k: Array, v: Array) -> tuple[Array, None]:
        weights = jax.nn.softmax(product("bngtd,bnsd->bngts", q, cast_activation(k, dtype)))
        return product("bngts,bnsd->bngtd", weights, cast_activation(v, dtype)), None

    return heads.attended(attend)[0]


@full_attention.on("cpp")
def _(heads: Heads, dtype: DTypeLike) -> Float[Array, "B T Q"]:
    """The kernel stores before it reads, so the row can be its own context in scratch pages."""
    rows, count, _ = heads.qkv.shape
    tables, pages = consecutive_pages(rows, count)
    indices = buffers.span(jnp.zeros(rows, jnp.int32), count)
    nothing_more = jnp.zeros((rows, count, 1), bool)
    visible = Visibility(tables, jnp.full(rows, count), indices, nothing_more)
    at = Access(1, 0, indices, visible, None, None)
    return cached_attention(empty_pages(heads.shape, pages, dtype), at, heads)[0]


def causal_attention(heads: Heads, window: int | None, dtype: DTypeLike) -> Float[Array, "B T Q"]:
    """Attend within whole rows, with no pages. Scores exist for a few queries at a time.

    Operands are rounded to `dtype`, as in a cache. XLA on a CPU has no gradient for its products.
    """
    precision = lax.Precision.HIGHEST if dtype == jnp.float32 else None

    def rounded(x: Array) -> Array:
        return x.astype(dtype).astype(jnp.float32)

    def attend(q: Array, k: Array, v: Array) -> tuple[Array, None]:
        q, k, v = map(rounded, (q, k, v))
        count = q.shape[3]
        chunks = -(-count // QUERIES_AT_ONCE)
        q = jnp.pad(q, [(0, -count % chunks * (axis == 3)) for axis in range(q.ndim)])

        @partial(jax.checkpoint, prevent_cse=False)
        def of_chunk(chunk: tuple[Array, Array]) -> Array:
            queries, positions = chunk
            behind = positions[:, None] - jnp.arange(count)
            seen = (behind >= 0) & (behind < (window or count))
            scores = jnp.einsum("bngtd,bnsd->bngts", queries, k, precision=precision)
            weights = jax.nn.softmax(scores := jnp.where(seen, scores, MASKED))
            if (sinks := heads.grouped_sinks) is not None:
                total = jax.nn.logsumexp(scores, -1, keepdims=True)
                weights *= jax.nn.sigmoid(total - sinks[..., None, None])
            return jnp.einsum("bngts,bnsd->bngtd", weights, v, precision=precision)

        positions = jnp.arange(q.shape[3]).reshape(chunks, -1)
        cut = jnp.moveaxis(q.reshape(*q.shape[:3], chunks, -1, q.shape[4]), 3, 0)
        mixed = jnp.moveaxis(lax.map(of_chunk, (cut, positions)), 0, 3)
        return lax.collapse(mixed, 3, 5)[..., :count, :], None

    return heads.attended(attend)[0]


def _stored(pages: Pages, at: Access, k: Array, v: Array) -> Pages:
    entries = lax.collapse(jnp.stack([k, v], axis=2), 1, 3).swapaxes(1, 2)
    return write_entries(pages, at.layers, at.layer, at.visible.page_tables, at.indices, entries)


def _attend(pages: Pages, at: Access, q: Array, sinks: Float[Array, "N G"] | None) -> Array:
    chosen = kernels.current()
    tables = at.visible.page_tables
    return paged_attention(
        nan_if_too_large(q, value_type(pages)),
        pages,
        at.visible._replace(page_tables=_of_layer(tables, at.layers, at.layer)),
        window=at.window,
        sinks=sinks,
        implementation=chosen.attention,
        platform=chosen.platform,
        interpret=chosen.interpret,
    )


def write_entries(
    pages: Pages,
    layers: int,
    layer: Array | int,
    tables: PageTables,
    indices: Int[Array, "B T"],
    entries: Shaped[Array, "*layers B T 2*N D"],
) -> Pages:
    page, offset = _locate(tables, indices)
    bits = lax.bitcast_convert_type(entries, pages.dtype)
    if page.size == 1 and kernels.current().platform == "gpu":
        # XLA takes a launch more to write one entry than to write two.
        page = jnp.append(page, jnp.full_like(page, NULL_PAGE), axis=1)
        offset = jnp.tile(offset, 2)
    return pages.at[_of_layer(page, layers, layer), offset].set(bits, mode="promise_in_bounds")


@Op
def move_entries(
    pages: Pages,
    layers: int,
    tables: PageTables,
    sources: Int[Array, "B T"],
    targets: Int[Array, "B T"],
) -> Pages:
    """Copy entries towards the start of each row, in every layer."""
    every = jnp.arange(layers)[:, None, None]
    page, offset = _locate(tables, sources)
    entries = pages.at[_of_layer(page, layers, every), offset].get(mode="promise_in_bounds")
    return write_entries(pages, layers, every, tables, targets, entries)


move_entries.on("cpp")(calls.move)


def _of_layer(page: Array, layers: int, layer: Array | int) -> Array:
    return (page * layers + layer).astype(jnp.int32)


def _locate(
    tables: PageTables, indices: Int[Array, "B T"]
) -> tuple[Int[Array, "B T"], Int[Array, "B T"]]:
    """Return the page of each row's tokens, and their offsets in it."""
    number, offset = jnp.divmod(indices, PAGE_SIZE)
    return jnp.take_along_axis(tables, number, axis=1, mode="fill", fill_value=NULL_PAGE), offset


def _safe_to_mask(
    k: Float[Array, "B N T D"], v: Float[Array, "B N T D"], pages: Pages, additive_mask: bool
) -> tuple[Float[Array, "B N T D"], Float[Array, "B N T D"]]:
    """Cast entries, and encode those that are not finite, so that only their readers give NaN.

    A masked entry still has its value multiplied by 0, so no stored value may be NaN. The NaN moves
    to the key instead, whose score the mask replaces. An additive mask would let that through too,
    so there the entry gets a huge finite value, whose output is turned back into NaN.
    """
    k, v = (cast_activation(x, value_type(pages)) for x in (k, v))
    assert not additive_mask or v.dtype != jnp.float16, "It cannot hold BROKEN_VALUE."
    sound = jnp.isfinite(k) & jnp.isfinite(v)
    if additive_mask:  # Else one NaN channel spoils the score, and a GPU saves a launch.
        sound = sound.all(axis=-1, keepdims=True)
    key, value = (0, BROKEN_VALUE) if additive_mask else (jnp.nan, 0)
    return jnp.where(sound, k, key), jnp.where(sound, v, value)

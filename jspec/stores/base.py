"""What every store does, and where a block of tokens stands in the stores."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from jspec.ops import buffers
from jspec.ops.attention import NULL_PAGE, PageTables, Positions
from jspec.ops.rows import skip_padding
from pallas_kernels.attention import Visibility

NO_SLOT = 2**20  # It reads as the state before any token, and a write to it is dropped.


class Write(NamedTuple):
    """Put each row's state after `counts` tokens into a slot."""

    slots: Int[Array, "*D B"]
    counts: Int[Array, "*D B"]


class Placement(NamedTuple):
    """Where a block of tokens stands: how it is rotated, where it is cached, what it sees."""

    positions: Positions
    cache_indices: Int[Array, "B T"]
    visible: Visibility
    block_positions: Int[Array, "B M"] | None = None  # in the text, of every node of a tree
    live: Bool[Array, "B T"] | None = None  # False for padding, which no live token may see
    slots: Int[Array, " B"] | None = None  # of the rows' states; by default, a text starts here
    writes: tuple[Write, ...] = ()  # In prefill, these take the place of a commit.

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
        return x if self.live is None else skip_padding(x, self.live)

    def within(self, window: int | None) -> Visibility:
        """The attention op applies a window to the context. This applies it inside a tree."""
        visible = self.visible
        if window is None or visible.mask is None or self.block_positions is None:
            return visible
        near = self.block_positions[:, None] > visible.positions[..., None] - window
        return visible._replace(mask=visible.mask & near)


class Accepted(NamedTuple):
    """The part of a verified block that each row keeps."""

    start: Int[Array, " B"]
    path: Int[Array, "B T"]  # indices into the block
    length: Int[Array, " B"]  # of the path


class Store:
    """The memory of all the layers that have one layout. Its arrays serve every row.

    A `paged` store keeps an entry for each token, so it takes trees, and any full page can be
    shared. Any other keeps a slot for each row, and shares a prefix only through a snapshot.
    """

    paged: ClassVar[bool]

    def committed(self, at: Placement, pending: Sequence[Any], accepted: Accepted) -> Self:
        """Keep only what was accepted. `pending` has what each layer's pass returned for this."""
        raise NotImplementedError


class Layout(Protocol):
    """What one layer remembers. Layers whose layouts are equal share a store."""

    paged: ClassVar[bool]

    @property
    def slides(self) -> bool:
        """Whether it needs only a window of recent tokens."""

    def empty(self, layers: int, pages: int, slots: int, dtype: DTypeLike) -> Store: ...

    def unstored(self, dtype: DTypeLike) -> Any:
        """Return what takes the store's place in a pass over whole rows, and has gradients."""


Cache = tuple[Any, ...]  # a model's stores


def is_store(node: object) -> bool:
    return isinstance(node, Store)


def snapshot_slots(rows: int) -> range:
    """Return the slots that follow the rows' own, and hold snapshots. One prompt may fill two."""
    return range(rows, rows + max(rows, 2))

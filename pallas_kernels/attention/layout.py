"""Where each row's keys lie, and which of them each of its T queries sees."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Visibility(NamedTuple):
    """A row's keys are its context, which every query sees, and then a block of new tokens.

    Without a mask the block is the queries' own T tokens, and is causal. With a mask it has M
    tokens, and the mask alone decides inside it: a window then hides only keys of the context.
    No query's position may lie inside the context.
    """

    page_tables: Array  # [B, W] int32: key `i` of a row lies in page `page_tables[row, i // S]`
    context_lengths: Array  # [B] int32. A row with -1 is idle, and its output is finite but unused.
    positions: Array  # [B, T] int32: each query's place in its text, which a window counts from
    mask: Array | None = None  # [B, T, M] bool. Keys past the end of the table are never seen.

    @property
    def block(self) -> int:
        """The new tokens after the context."""
        return (self.positions if self.mask is None else self.mask).shape[-1]

    def most_pages(self, size: int, window: int | None) -> int:
        """Return the most pages of `size` tokens that one row's queries can see."""
        width = self.page_tables.shape[1]
        return width if window is None else min(width, -(-(window + self.block - 2) // size) + 1)


def value_type(pages: Array) -> jnp.dtype:
    """Pages of uint16 hold the bits of bfloat16."""
    return jnp.dtype(jnp.bfloat16 if pages.dtype == jnp.uint16 else pages.dtype)

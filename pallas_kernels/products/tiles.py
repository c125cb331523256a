"""Cutting rows that are sorted by expert into tiles, so that each tile needs one expert only."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.products.operands import Rows

TALLEST = 128


class Tiles(NamedTuple):
    """There is room for the worst routing. Only the first `used` tiles are multiplied."""

    experts: Array  # int32 [N]: the expert of each tile
    ends: Array  # int32 [E]: the tile after each expert's last

    @property
    def used(self) -> Array:
        return self.ends[self.ends.shape[0] - 1]


def tile_height(rows: int, experts: int, least: int) -> int:
    """Return a power of two that holds twice an expert's even share, so that few need two tiles."""
    share = min(rows, -(-2 * rows // experts))
    return min(max(1 << (share - 1).bit_length(), least), TALLEST)


def running_sum(x: Array) -> Array:
    """On a GPU this takes one launch, where `jnp.cumsum` takes three."""
    return jnp.where(jnp.tri(len(x), dtype=bool), x, 0).sum(1)


def owners(ends: Array, count: int) -> Array:
    """Return the run that each of `count` places lies in. The last also owns all that follows."""
    return (ends[:-1] <= jnp.arange(count)[:, None]).sum(1, dtype=jnp.int32)


def over_tiles(
    multiply: Callable[[Rows, Tiles], Array], rows: Rows, sizes: Array | None, height: int
) -> Array:
    """Pad each expert's rows to whole tiles, call `multiply`, and take the padding out again.

    This is the layout of vLLM's `moe_align_block_size`. Without `sizes`, one expert has every row.
    """
    total = len(rows.values)
    if sizes is None:
        count = -(-total // height)
        padded = jax.tree.map(lambda x: jnp.pad(x, ((0, -total % height), (0, 0))), rows)
        tiles = Tiles(jnp.zeros(count, jnp.int32), jnp.full(1, count, jnp.int32))
        return multiply(padded, tiles)[:total]

    room = (total + min(len(sizes), total) * (height - 1)) // height
    counts = -(-sizes // height)
    row_ends = running_sum(sizes)
    tile_ends = running_sum(counts)
    shifts = (tile_ends - counts) * height - (row_ends - sizes)  # the padding before each expert
    experts = owners(tile_ends, room)
    # The padding repeats other rows, whose products are never read.
    sources = jnp.arange(room * height) - jnp.repeat(shifts[experts], height)
    padded = jax.tree.map(lambda x: jnp.take(x, sources, axis=0, mode="clip"), rows)
    products = multiply(padded, Tiles(experts, tile_ends.astype(jnp.int32)))
    places = jnp.arange(total) + shifts[owners(row_ends, total)]
    owned = jnp.arange(total) < row_ends[-1]
    return jnp.where(owned[:, None], jnp.take(products, places, axis=0, mode="clip"), 0)

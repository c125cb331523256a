"""Pallas kernels for Mosaic GPU. A warpgroup streams one row from global memory, tile by tile."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.drawing import BLOCK, Noise, pad_vocab, residual
from pallas_kernels.filtering import REDUCE, Filters, Reduction, Terms, bisect, distribution
from pallas_kernels.mosaic_gpu import load, per_row

TILE = 2048  # 16 values for each of the 128 threads
_COMBINE: dict[Reduction, tuple[Callable[[Array, Array], Array], float]] = {
    "sum": (jnp.add, 0.0),
    "min": (jnp.minimum, float("inf")),
    "max": (jnp.maximum, -float("inf")),
}


def _iota(size: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, (size,), 0).astype(jnp.float32)


def _filter_kernel(row: Array, settings_ref: Any, logits_ref: Any, probs_ref: Any) -> None:
    tiles = logits_ref.shape[1] // TILE

    def read(tile: Array) -> tuple[Array, Array]:
        ids = _iota(TILE) + (tile * TILE).astype(jnp.float32)
        return load(logits_ref.at[row, pl.ds(tile * TILE, TILE)]), ids

    def fold(terms: Terms, reductions: Sequence[Reduction]) -> list[Array]:
        # Threads keep their own partial results, and meet only once a pass.
        def step(tile: Array, partials: list[Array]) -> list[Array]:
            parts = zip(reductions, partials, terms(*read(tile)), strict=True)
            return [_COMBINE[name][0](partial, term) for name, partial, term in parts]

        start = [jnp.full((TILE,), _COMBINE[name][1], jnp.float32) for name in reductions]
        partials = lax.fori_loop(0, tiles, step, start)
        return [REDUCE[name](x) for name, x in zip(reductions, partials, strict=True)]

    filters = Filters(*(settings_ref[i, row] for i in range(len(Filters._fields))))
    probs = distribution(fold, lambda *args: bisect(fold, *args), filters)

    @pl.loop(0, tiles)
    def _(tile: Array) -> None:
        probs_ref[row, pl.ds(tile * TILE, TILE)] = probs(*read(tile))


def filter_rows(logits: Array, filters: Filters, *, interpret: bool) -> Array:
    """See `xla.filter_rows`."""
    padded = pad_vocab(logits, TILE, -jnp.inf)
    out = jax.ShapeDtypeStruct(padded.shape, jnp.float32)
    kernel = per_row(_filter_kernel, out, len(logits), "filter_rows_gpu", interpret)
    return kernel(jnp.stack(filters), padded)[:, : logits.shape[1]]


def _first_best(scores: Array) -> tuple[Array, Array]:
    best = jnp.max(scores)
    return best, jnp.min(jnp.where(scores == best, _iota(len(scores)), jnp.inf))


def _draw_kernel(
    row: Array, p_ref: Any, q_ref: Any, blocks_ref: Any, lanes_ref: Any, id_ref: Any
) -> None:
    def weights(block: Array) -> Array:
        ids = pl.ds(block * BLOCK, BLOCK)
        return residual(load(p_ref.at[row, ids]), load(q_ref.at[row, ids]))

    def step(block: Array, race: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        total, best, winner = race
        mass = jnp.sum(weights(block))
        score = mass * blocks_ref[row, block]
        wins = score > best
        return total + mass, jnp.where(wins, score, best), jnp.where(wins, block, winner)

    start = (jnp.float32(0.0), jnp.float32(0.0), jnp.int32(0))
    total, _, block = lax.fori_loop(0, blocks_ref.shape[1], step, start)
    _, lane = _first_best(weights(block) * load(lanes_ref.at[row]))
    token = jnp.where(total > 0.0, block.astype(jnp.float32) * BLOCK + lane, -1.0)
    id_ref[row] = jnp.full((BLOCK,), token).astype(jnp.int32)


def draw_rows(p: Array, q: Array, noise: Noise, *, interpret: bool) -> Array:
    """See `xla.draw_rows`."""
    out = jax.ShapeDtypeStruct((len(p), BLOCK), jnp.int32)
    kernel = per_row(_draw_kernel, out, len(p), "draw_rows_gpu", interpret)
    return kernel(pad_vocab(p, BLOCK, 0.0), pad_vocab(q, BLOCK, 0.0), *noise)[:, 0]

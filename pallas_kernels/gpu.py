"""Pallas kernels for Mosaic GPU. Each pass splits a row over blocks, so one row can use many SMs.

If a row's last tile would run past its end, the tile is shifted back to overlap the previous one,
so nothing is read or written out of bounds.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.distribution import Distribution, Summary, probability
from pallas_kernels.drawing import BLOCK, Deduction, pad_vocab, residual, round_up
from pallas_kernels.filtering import REDUCE, Filters, Form, Reduction, Thresholds
from pallas_kernels.lanes import Lanes, depth, fold_tiles, iota, pack
from pallas_kernels.mosaic_gpu import launch, load, load_rows

LANES = 256  # lanes per thread block in the survey pass: two for each thread
LOADS_IN_FLIGHT = 8
# Thread blocks per row in the survey. Each adds candidates, and one block must then hold them all.
MOST_PARTS = 8
FEWEST_PARTS = 4
BLOCKS_TO_FILL = 256
TILE = 2048  # ids that a thread block reads at a time while it searches for the cut
WRITE_TILE = 4096
MASS_TILE = 64  # 128-id blocks per tile: the height of the layout that sums rows within a warp


def _rows(values: Array, tile: int, fill: float) -> Array:
    """Return `[R, width]`. This copies only a row that is unaligned, or shorter than a tile."""
    width = max(round_up(values.shape[-1], BLOCK), tile)
    return pad_vocab(values.reshape(-1, values.shape[-1]), width, fill)


def _stacked(columns: Sequence[Array]) -> Array:
    return jnp.stack([column.ravel() for column in columns])


def _numbers(stacked_ref: Any, row: Array) -> list[Array]:
    return [stacked_ref[i, row] for i in range(stacked_ref.shape[0])]


def _start(ref: Any, tile: Array, size: int) -> Array:
    return jnp.minimum(tile * size, ref.shape[1] - size)


def _read(ref: Any, row: Array, tile: Array, size: int) -> tuple[Array, Array]:
    """Return a tile and its ids. Ids that the previous tile covered are masked to `-inf`."""
    start = _start(ref, tile, size)
    ids = iota((size,)) + start
    x = jnp.where(ids >= tile * size, load(ref.at[row, pl.ds(start, size)]), -jnp.inf)
    return x, ids.astype(jnp.float32)


def _across(reduction: Reduction, x: Array) -> Array:
    return REDUCE[reduction](x)


def _survey(rows: Array, sharpness: Array, form: Form, interpret: bool) -> Array:
    """Return each row's `Lanes` as `[R, fields, lanes]`. Thread blocks take tiles round-robin."""
    tiles = pl.cdiv(rows.shape[1], LANES)
    parts = MOST_PARTS if len(rows) * FEWEST_PARTS < BLOCKS_TO_FILL else FEWEST_PARTS
    parts = min(parts, pl.cdiv(tiles, LOADS_IN_FLIGHT))
    group = min(LOADS_IN_FLIGHT, pl.cdiv(tiles, parts))

    def kernel(row: Array, part: Array, sharpness_ref: Any, rows_ref: Any, out_ref: Any) -> None:
        own = sharpness_ref[row]

        def step(index: Array, lanes: Lanes) -> Lanes:
            turns = [(index * group + i) * parts + part for i in range(group)]
            for x, ids in [_read(rows_ref, row, tile, LANES) for tile in turns]:
                lanes = lanes.absorb(x, ids, own, form)
            return lanes

        lanes = lax.fori_loop(0, pl.cdiv(tiles, parts * group), step, Lanes.empty((LANES,), form))
        for i, field in enumerate(jax.tree.leaves(lanes)):
            out_ref[row, i, pl.ds(part * LANES, LANES)] = field

    out = (len(rows), 2 + depth(form), parts * LANES)
    return launch(kernel, "survey_rows_gpu", (len(rows), parts), out, interpret)(sharpness, rows)


def find_thresholds(values: Array, filters: Filters, form: Form, *, interpret: bool) -> Thresholds:
    """See `xla.find_thresholds`. Several thread blocks survey a row, and one merges the results."""
    rows = _rows(values, TILE, -jnp.inf)

    def kernel(
        row: Array, _: Array, filters_ref: Any, lanes_ref: Any, rows_ref: Any, out_ref: Any
    ) -> None:
        mass, best_id, *levels = (load(lanes_ref.at[row, i]) for i in range(lanes_ref.shape[1]))
        tiles = pl.cdiv(rows.shape[1], TILE)
        fold = fold_tiles(lambda i: _read(rows_ref, row, i, TILE)[0], tiles, (TILE,), _across)
        settings = Filters(*_numbers(filters_ref, row))
        thresholds = Lanes(mass, best_id, tuple(levels)).find_threshold(
            _across, fold, settings, form
        )
        out_ref[row] = pack(thresholds, (BLOCK,))

    lanes = _survey(rows, filters.sharpness.ravel(), form, interpret)
    run = launch(kernel, "find_thresholds_gpu", (len(rows), 1), (len(rows), BLOCK), interpret)
    packed = run(_stacked(filters), lanes, rows)
    return Thresholds(
        *(packed[:, i].reshape(values.shape[:-1]) for i in range(len(Thresholds._fields)))
    )


def write_rows(dist: Distribution, *, interpret: bool) -> Array:
    """See `xla.write_rows`. Where two tiles overlap, both write the same values."""
    rows = _rows(dist.values, WRITE_TILE, -jnp.inf)

    def kernel(row: Array, tile: Array, summary_ref: Any, rows_ref: Any, out_ref: Any) -> None:
        start = _start(rows_ref, tile, WRITE_TILE)
        ids = (iota((WRITE_TILE,)) + start).astype(jnp.float32)
        x = load(rows_ref.at[row, pl.ds(start, WRITE_TILE)])
        summary = _numbers(summary_ref, row)
        out_ref[row, pl.ds(start, WRITE_TILE)] = probability(x, ids, Summary(*summary), dist.logits)

    grid = (len(rows), pl.cdiv(rows.shape[1], WRITE_TILE))
    probs = launch(kernel, "write_rows_gpu", grid, rows.shape, interpret)(
        _stacked(dist.summary), rows
    )
    return probs[:, : dist.vocab].reshape(dist.values.shape)


def block_masses(dist: Distribution, deduction: Deduction | None, *, interpret: bool) -> Array:
    """See `xla.block_masses`."""

    def blocks(values: Array, fill: float) -> Array:
        rows = _rows(values, MASS_TILE * BLOCK, fill)
        return rows.reshape(len(rows), -1, BLOCK)

    fields = len(Summary._fields)
    shape = (MASS_TILE, BLOCK)
    columns = [*dist.summary]
    inputs = [blocks(dist.values, -jnp.inf)]
    if deduction is not None:
        columns += [deduction.share, deduction.applies]
        inputs += [blocks(deduction.q, 0.0)]

    def kernel(row: Array, tile: Array, columns_ref: Any, values_ref: Any, *refs: Any) -> None:
        start = _start(values_ref, tile, MASS_TILE)
        numbers = _numbers(columns_ref, row)
        part = pl.ds(start, MASS_TILE)
        ids = ((iota(shape, 0) + start) * BLOCK + iota(shape, 1)).astype(jnp.float32)
        x = load_rows(values_ref.at[row, part], interpret)
        weights = probability(x, ids, Summary(*numbers[:fields]), dist.logits)
        if deduction is not None:
            # `q` has no row for the target's last position, which loads the previous row and
            # ignores it.
            count = deduction.q.shape[1]
            draft_row = lax.div(row, count + 1) * count + jnp.minimum(
                lax.rem(row, count + 1), count - 1
            )
            q = load_rows(refs[0].at[draft_row, part], interpret)
            weights = residual(weights, q, *numbers[fields:])
        refs[-1][row, part] = weights.sum(axis=1)

    out = inputs[0].shape[:2]
    run = launch(kernel, "block_masses_gpu", (out[0], pl.cdiv(out[1], MASS_TILE)), out, interpret)
    masses = run(_stacked(columns), *inputs)[:, : pl.cdiv(dist.vocab, BLOCK)]
    return masses.reshape(*dist.values.shape[:-1], -1)

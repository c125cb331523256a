"""A grouped product for Hopper, in Mosaic GPU.

A block multiplies one tile of rows by 64 outputs of that tile's expert. The weights are the left
operand of `wgmma`, as in vLLM's Machete: that side may come from registers, where codes are
converted, and the other side may be as narrow as 8 tokens. Scales multiply each step's sums.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.products.hopper import OUTPUTS, Hopper
from pallas_kernels.products.operands import FP8, Rows, Weights, evens_first
from pallas_kernels.products.tiles import Tiles, over_tiles, tile_height

STEP = 128  # inputs in one step of a block's loop
SMALLEST_GROUP = 32
BUFFER_BYTES = 72 * 1024  # for the steps in flight, so that three blocks fit on an SM
MOST_STAGES = 8
BLOCKS_TO_FILL = 256
FEWEST_STEPS = 4  # in a block that takes only a part of the inputs
BITS_OF_128 = 0x4300  # as a bfloat16


def takes(rows: Rows, weights: Weights) -> bool:
    """Tensor cores would round float32, and tiles must divide the matrix."""
    dtype, inputs, group = rows.values.dtype, rows.values.shape[1], weights.group_size
    if weights.outputs % OUTPUTS or inputs % STEP:
        return False
    if rows.scales is not None:
        return dtype in (jnp.int8, FP8) and group % STEP == 0
    whole = group % STEP == 0 or (STEP % group == 0 and group >= SMALLEST_GROUP)
    return dtype == jnp.bfloat16 and whole and weights.codes.dtype in (dtype, FP8, "int8", "uint8")


def multiply(rows: Rows, weights: Weights, sizes: Array | None, *, interpret: bool) -> Array:
    """See `products.grouped_product`. Without `sizes`, the stack's only matrix takes every row."""
    height = tile_height(len(rows.values), len(weights.codes), least=8)
    if weights.packed:
        rows = Rows(evens_first(rows.values, STEP))
    return over_tiles(partial(_launch, weights, height, Hopper(interpret)), rows, sizes, height)


def _parts(blocks: int, steps: int) -> int:
    """Return how many blocks share the inputs (split-K), so that a few tokens fill the chip."""
    parts = 1
    while blocks * parts < BLOCKS_TO_FILL and steps % (2 * parts) == 0:
        if steps // (2 * parts) < FEWEST_STEPS:
            break
        parts *= 2
    return parts


def _launch(weights: Weights, height: int, chip: Hopper, rows: Rows, tiles: Tiles) -> Array:
    x, codes = rows.values, weights.codes
    strips = weights.outputs // OUTPUTS
    parts = _parts(len(tiles.experts) * strips, x.shape[1] // STEP)
    steps = x.shape[1] // STEP // parts
    halves = 2 if weights.packed else 1
    width = STEP // halves
    stage_bytes = height * STEP * x.itemsize + OUTPUTS * width * codes.itemsize
    stages = min(steps, MOST_STAGES, max(BUFFER_BYTES // stage_bytes, 2))
    # Each step reads the scales of one group, so those of a group are put side by side.
    rows = Rows(x, None if rows.scales is None else rows.scales.T)
    operands, structure = jax.tree.flatten((tiles, rows, weights))

    def grouped_product_gpu(*refs: Any) -> None:
        *inputs, out_ref, x_buffer, codes_buffer, arrived = refs
        tiles, rows, weights = jax.tree.unflatten(structure, inputs)
        block = lax.axis_index("block")
        tile, strip = lax.div(block, parts * strips), lax.rem(block, strips)
        part = lax.rem(lax.div(block, strips), parts)

        @pl.when(tile < tiles.used[0])
        def _() -> None:
            tokens, outputs = pl.ds(tile * height, height), pl.ds(strip * OUTPUTS, OUTPUTS)
            expert = tiles.experts[tile]

            def fetch(step: Array, slot: Array) -> None:
                at, done = part * steps + step, arrived.at[slot]
                own = weights.codes.at[expert, outputs, pl.ds(at * width, width)]
                plgpu.copy_gmem_to_smem(own, codes_buffer.at[slot], done)
                for half in range(halves):
                    own = rows.values.at[tokens, pl.ds((at * halves + half) * width, width)]
                    plgpu.copy_gmem_to_smem(own, x_buffer.at[slot, half], done)

            def add_step(step: Array, total: Array) -> Array:
                slot = lax.rem(step, stages)
                factors = _Factors(
                    chip, rows, weights, expert, outputs, tokens, part * steps + step
                )
                plgpu.barrier_wait(arrived.at[slot])
                lefts = factors.convert(codes_buffer.at[slot], x.dtype)
                sums = chip.multiply(lefts, [x_buffer.at[slot, half] for half in range(halves)])

                @pl.when(step + stages < steps)
                def _() -> None:
                    plgpu.commit_smem()  # Every warp must have read the slot before it is refilled.
                    fetch(step + stages, slot)

                return total + factors.scale(sums.astype(jnp.float32))

            lax.fori_loop(0, stages, lambda step, _: fetch(step, step), None)
            total = lax.fori_loop(0, steps, add_step, chip.zeros(height))
            chip.store_transposed(out_ref.at[part, tokens, outputs], total)

    sums = chip.kernel(
        grouped_product_gpu,
        blocks=len(tiles.experts) * parts * strips,
        out=(parts, len(x), weights.outputs),
        scratch=[
            chip.buffer((stages, halves, height, width), x.dtype),
            chip.buffer((stages, OUTPUTS, width), codes.dtype),
            plgpu.Barrier(num_arrivals=1 + halves, num_barriers=stages),
        ],
    )(*operands)
    return sums.sum(0)


class _Factors:
    """The scales and zeros of one step. They are read before the wait for its tiles."""

    def __init__(
        self,
        chip: Hopper,
        rows: Rows,
        weights: Weights,
        expert: Array,
        outputs: Any,
        tokens: Any,
        step: Array,
    ):
        size = weights.group_size or STEP
        first, count = lax.div(step * STEP, size), math.ceil(STEP / size)

        def read(ref: Any) -> list[Array]:
            groups = range(0 if ref is None else count)
            return [chip.load_column(ref.at[expert, outputs, first + i]) for i in groups]

        self.chip = chip
        self.scales, self.zeros = read(weights.scales), read(weights.zeros)
        self.of_tokens = None
        if rows.scales is not None:
            self.of_tokens = chip.load_row(rows.scales.at[first, tokens])

    def convert(self, codes_ref: Any, dtype: jnp.dtype) -> list[Any]:
        """Return the left operands: the codes where they lie, or else their values in registers."""
        if codes_ref.dtype == dtype:
            return [codes_ref]
        codes = self.chip.load_tile(codes_ref)
        # bfloat16 holds every code, and every difference of two integer codes, exactly.
        offset = 0
        if codes.dtype == jnp.uint8:
            # Four bits in the mantissa of 128 read as 128 plus the code, with no conversion.
            wide, offset = codes.astype(jnp.uint16), 128
            bits = [wide & 15 | BITS_OF_128, wide >> 4 | BITS_OF_128]
            values = [lax.bitcast_convert_type(half, dtype) for half in bits]
        elif codes.dtype == FP8:  # Hopper converts FP8 only to float16.
            values = [codes.astype(jnp.float16).astype(jnp.float32).astype(dtype)]
        else:
            values = [codes.astype(dtype)]
        if self.zeros:
            columns = [zero.astype(jnp.float32) + offset for zero in self.zeros]
            zeros = self._spread([column.astype(dtype) for column in columns], codes.shape)
            values = [half - zeros for half in values]
        elif offset:
            values = [half - offset for half in values]
        if len(self.scales) > 1:  # A step's sums mix several groups, so the scales go in first.
            scales = self._spread(self.scales, codes.shape)
            values = [(half.astype(jnp.float32) * scales).astype(dtype) for half in values]
        return values

    def scale(self, sums: Array) -> Array:
        if len(self.scales) == 1:
            sums *= self._spread(self.scales, sums.shape)
        if self.of_tokens is not None:
            sums *= lax.broadcast_in_dim(self.of_tokens, sums.shape, (1,))
        return sums

    def _spread(self, columns: list[Array], shape: tuple[int, ...]) -> Array:
        """Give each of the columns an equal share of a tile's width."""
        tile, *others = (lax.broadcast_in_dim(column, shape, (0,)) for column in columns)
        for i, other in enumerate(others, 1):
            later = lax.broadcasted_iota(jnp.int32, shape, 1) >= i * shape[1] // len(columns)
            tile = lax.select(later, other, tile)
        return tile

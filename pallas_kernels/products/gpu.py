"""A grouped product in Mosaic GPU.

A block multiplies one tile of rows by 64 outputs of that tile's expert. The weights are the left
operand, as in vLLM's Machete: that side may come from registers, where codes are converted, and
the other side may be as narrow as 8 tokens. Scales multiply each step's sums.
"""

import math
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels import cards, pipeline, tensor_cores
from pallas_kernels.cards import Card
from pallas_kernels.mosaic_gpu import launch
from pallas_kernels.pipeline import Pipeline
from pallas_kernels.products.operands import FP8, Rows, Weights, evens_first
from pallas_kernels.products.tiles import TALLEST, Tiles, over_tiles, tile_height
from pallas_kernels.tensor_cores import TensorCores

OUTPUTS = tensor_cores.HEIGHT
STEP = 128  # inputs in one step of a block's loop
SMALLEST_GROUP = 32
BLOCKS_ON_A_CORE = 3  # that share its memory
BLOCKS_TO_FILL = 1.9  # a core, on average
MOST_STAGES = 8
FEWEST_STEPS = 4  # in a block that takes only a part of the inputs
TALLEST_FOR_MMA = 64  # Its operands take registers too.
# A number whose last bit is worth 1, and its bits.
WHOLE_NUMBERS = {"bfloat16": (128, 0x4300), "float16": (1024, 0x6400)}


def refusal(rows: Rows, weights: Weights) -> str | None:
    """Return why the kernel does not take these operands, if it does not."""
    dtype = rows.values.dtype
    inputs = rows.values.shape[1]
    group = weights.group_size
    if weights.outputs % OUTPUTS or inputs % STEP:
        sizes = f"{weights.outputs} x {inputs}"
        return f"the kernel takes multiples of {OUTPUTS} x {STEP} weights, not {sizes}"
    if rows.scales is None and dtype.name not in WHOLE_NUMBERS:
        return f"the kernel takes bfloat16 or float16, not {dtype}"
    if dtype == FP8 and not cards.current().has_fp8:
        return "this card does not multiply FP8 numbers"
    if weights.codes.dtype not in (dtype, FP8, "int8", "uint8"):
        return f"the kernel does not multiply {dtype} by {weights.codes.dtype}"
    within_a_step = rows.scales is None and group >= SMALLEST_GROUP and STEP % group == 0
    if group % STEP and not within_a_step:
        return f"the kernel does not take groups of {group}"
    return None


def multiply(rows: Rows, weights: Weights, sizes: Array | None, *, interpret: bool) -> Array:
    """See `products.grouped_product`. Without `sizes`, the stack's only matrix takes every row."""
    card = cards.current()
    height = tile_height(len(rows.values), len(weights.codes), least=8)
    height = min(height, TALLEST if card.has_wgmma else TALLEST_FOR_MMA)
    if weights.packed:
        rows = Rows(evens_first(rows.values, STEP))
    return over_tiles(partial(_launch, weights, height, card, interpret), rows, sizes, height)


def _parts(card: Card, blocks: int, steps: int) -> int:
    """Return how many blocks share the inputs (split-K), so that a few tokens fill the chip."""
    parts = 1
    while blocks * parts < BLOCKS_TO_FILL * card.cores and steps % (2 * parts) == 0:
        if steps // (2 * parts) < FEWEST_STEPS:
            break
        parts *= 2
    return parts


def _launch(
    weights: Weights, height: int, card: Card, interpret: bool, rows: Rows, tiles: Tiles
) -> Array:
    x = rows.values
    codes = weights.codes
    strips = weights.outputs // OUTPUTS
    parts = _parts(card, len(tiles.experts) * strips, x.shape[1] // STEP)
    steps = x.shape[1] // STEP // parts
    halves = 2 if weights.packed else 1
    width = STEP // halves
    stage_bytes = height * STEP * x.itemsize + OUTPUTS * width * codes.itemsize
    stages = min(steps, MOST_STAGES, max(card.shared_bytes // BLOCKS_ON_A_CORE // stage_bytes, 2))
    ahead = Pipeline(card, interpret, stages, copies=1 + halves)
    cores = tensor_cores.of(card, interpret)
    # Before Hopper, only a matrix can be copied from. This view costs nothing.
    flat = replace(weights, codes=lax.collapse(codes, 0, 2))
    # Each step reads the scales of one group, so those of a group are put side by side.
    rows = Rows(x, None if rows.scales is None else rows.scales.T)
    operands, structure = jax.tree.flatten((tiles, rows, flat))

    # Blocks that read the same weights must start together, and so share them in the L2 cache.
    by_strip = len(codes) == 1

    def kernel(major: Array, minor: Array, *refs: Any) -> None:
        unit, strip = (minor, major) if by_strip else (major, minor)
        tiles, rows, stack = jax.tree.unflatten(structure, refs[: len(operands)])
        out_ref, x_buffer, codes_buffer, *landed = refs[len(operands) :]
        tile = lax.div(unit, parts)
        part = lax.rem(unit, parts)

        @pl.when(tile < tiles.used)
        def _() -> None:
            tokens = pl.ds(tile * height, height)
            outputs = pl.ds(strip * OUTPUTS, OUTPUTS)
            expert = tiles.experts[tile]
            in_stack = pl.ds((expert * strips + strip) * OUTPUTS, OUTPUTS)

            def fetch(step: Array) -> None:
                at = part * steps + step
                slot = ahead.slot(step)
                pairs = [
                    (stack.codes.at[in_stack, pl.ds(at * width, width)], codes_buffer.at[slot])
                ]
                for half in range(halves):
                    of_step = rows.values.at[tokens, pl.ds((at * halves + half) * width, width)]
                    pairs.append((of_step, x_buffer.at[slot, half]))
                ahead.fetch(landed, step, pairs)

            def add_step(step: Array, total: Array) -> Array:
                slot = ahead.slot(step)
                factors = _Factors(cores, rows, stack, expert, outputs, tokens, part * steps + step)
                ahead.wait(landed, step, steps)
                lefts = factors.convert(codes_buffer.at[slot], card)
                sums = cores.times_rows(lefts, [x_buffer.at[slot, half] for half in range(halves)])

                @pl.when(step + stages < steps)
                def _() -> None:
                    ahead.release()
                    fetch(step + stages)

                return total + factors.scale(sums.astype(jnp.float32))

            pl.loop(0, stages)(fetch)
            zeros = cores.as_result(jnp.zeros((OUTPUTS, height), jnp.float32))
            total = lax.fori_loop(0, steps, add_step, zeros)
            cores.store_transposed(out_ref.at[part, tokens, outputs], total)

    scratch = [
        pipeline.buffer(card, (stages, halves, height, width), x.dtype),
        pipeline.buffer(card, (stages, OUTPUTS, width), codes.dtype),
        *ahead.barriers,
    ]
    units = len(tiles.experts) * parts
    grid = (strips, units) if by_strip else (units, strips)
    out = (parts, len(x), weights.outputs)
    sums = launch(kernel, "grouped_product_gpu", grid, out, interpret, scratch)(*operands)
    return reduce(jnp.add, jnp.unstack(sums))  # XLA fuses this into what follows, unlike a `sum`.


class _Factors:
    """The scales and zeros of one step. They are read before the wait for its tiles."""

    def __init__(
        self,
        cores: TensorCores,
        rows: Rows,
        weights: Weights,
        expert: Array,
        outputs: Any,
        tokens: Any,
        step: Array,
    ):
        size = weights.group_size or STEP
        first = lax.div(step * STEP, size)
        count = math.ceil(STEP / size)
        self.cores = cores
        self.dtype = rows.values.dtype
        left = cores.left_layout(self.dtype)

        def read(ref: Any, *layout: Any) -> list[Array]:
            groups = range(0 if ref is None else count)
            return [cores.load_column(ref.at[expert, outputs, first + i], *layout) for i in groups]

        self.scales = read(weights.scales) if count == 1 else read(weights.scales, left)
        self.zeros = read(weights.zeros, left)
        self.of_tokens = None
        if rows.scales is not None:
            self.of_tokens = cores.load_row(rows.scales.at[first, tokens])

    def convert(self, codes_ref: Any, card: Card) -> list[Any]:
        """Return the left operands: the codes where they lie, or else their values in registers."""
        dtype = self.dtype
        if codes_ref.dtype == dtype:
            return [codes_ref]
        codes = self.cores.load(codes_ref, self.cores.left_layout(dtype))
        # Both 16-bit types hold every code, and every difference of two integer codes, exactly.
        offset = 0
        if codes.dtype == jnp.uint8:
            # Four bits in the mantissa of `offset` read as that plus the code, with no conversion.
            offset, bits = WHOLE_NUMBERS[dtype.name]
            wide = codes.astype(jnp.uint16)
            values = [lax.bitcast_convert_type(x | bits, dtype) for x in (wide & 15, wide >> 4)]
        elif codes.dtype == FP8:
            values = [_from_fp8(codes, card).astype(jnp.float32).astype(dtype)]
        elif card.capability < cards.HOPPER:  # Mosaic's direct conversion needs Hopper.
            values = [_from_int8(codes).astype(jnp.float32).astype(dtype)]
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


def _from_fp8(codes: Array, card: Card) -> Array:
    """Return float16, the only type that a card converts FP8 to. Ampere has no such instruction."""
    if card.has_fp8:
        return codes.astype(jnp.float16)
    bits = lax.bitcast_convert_type(codes, jnp.uint8).astype(jnp.uint16)
    size = bits & 0x7F
    nan = (size + 1) & 0x80  # Only the largest code carries into the exponent's fifth bit.
    return 256 * lax.bitcast_convert_type((bits & 0x80) << 8 | (size | nan) << 7, jnp.float16)


def _from_int8(codes: Array) -> Array:
    """Return float16, by putting the code plus 128 in the mantissa of a larger number."""
    offset, bits = WHOLE_NUMBERS["float16"]
    raised = lax.bitcast_convert_type(codes, jnp.uint8).astype(jnp.uint16) ^ (bits | 128)
    return lax.bitcast_convert_type(raised, jnp.float16) - (offset + 128)

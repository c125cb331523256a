"""Pallas kernels for TPU. Each program handles eight rows, one per sublane.

Inputs keep their shape and dtype, since reshaping or padding copies the array on a TPU. A block may
therefore extend past its array: Pallas transfers only the part inside, and kernels mask the rest.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.distribution import Distribution, Summary, probability
from pallas_kernels.drawing import BLOCK, Deduction, residual, round_up
from pallas_kernels.filtering import REDUCE, Filters, Form, Reduction, Thresholds
from pallas_kernels.lanes import Lanes, fold_tiles, iota, pack

ROWS = 8
LANES = 256  # lanes in the survey pass; with more, its accumulators would spill from registers
UNROLL = 4  # vector registers in flight per row, as the compiler does not overlap loop iterations
SPAN = BLOCK * BLOCK  # ids per program in a streaming pass; their block masses fill one register
VMEM_MARGIN = 2**21

Reader = Callable[..., tuple[Array, Array]]  # `_read`, with an input bound


def _loadable(values: Array) -> Array:
    return values.astype(jnp.float32) if values.dtype == jnp.float16 else values


def _grouped(values: Array) -> Array:
    """Return `[G, T, V]`. `[B, V]` and `[B, 1, V]` become `[1, B, V]`, to fill the sublanes."""
    alone = values.ndim == 2 or values.shape[1] == 1
    return _loadable(values.reshape(1, -1, values.shape[-1]) if alone else values)


def _call(
    kernel: Callable[..., None],
    name: str,
    columns: Sequence[Array],
    inputs: Sequence[Array],
    span: int,
    out: tuple[int, int],
    interpret: bool,
) -> Array:
    """Run `kernel(columns, *readers, output ref)` on every 8 rows by `span` ids of the inputs.

    `out` is (the width of the whole output, the width of one program's output block).
    """
    groups, count, vocab = inputs[0].shape
    # Padding rows get all-zero settings, which turn the filters off, so they cause no search.
    packed = jnp.stack([column.reshape(groups, count) for column in columns], axis=-1)
    packed = jnp.pad(packed, ((0, 0), (0, -count % ROWS), (0, 0)))

    def spec(rows: int, width: int) -> pl.BlockSpec:
        last = (rows - 1) // ROWS  # The draft's `q` has one row fewer than the target.
        return pl.BlockSpec((None, ROWS, width), lambda g, r, s: (g, jnp.minimum(r, last), s))

    def unpacking(packed_ref: Any, *refs: Any) -> None:
        readers = (partial(_read, ref, pl.program_id(2) * span, vocab) for ref in refs[:-1])
        kernel([packed_ref[:, i : i + 1] for i in range(len(columns))], *readers, refs[-1])

    buffers = 2 * 4 * ROWS * (span * len(inputs) + out[1])  # Pallas double-buffers blocks.
    return pl.pallas_call(
        unpacking,
        out_shape=jax.ShapeDtypeStruct((groups, count, out[0]), jnp.float32),
        grid=(groups, pl.cdiv(count, ROWS), pl.cdiv(vocab, span)),
        in_specs=[
            pl.BlockSpec((None, ROWS, len(columns)), lambda g, r, s: (g, r, 0)),
            *(spec(x.shape[1], span) for x in inputs),
        ],
        out_specs=spec(count, out[1]),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel",) * 3, vmem_limit_bytes=buffers + VMEM_MARGIN
        ),
        interpret=interpret,
        name=name,
    )(packed, *inputs)


def _read(
    ref: Any, first_id: Array, vocab: int, tile: Array, width: int = BLOCK, fill: float = -math.inf
) -> tuple[Array, Array]:
    """Return a tile of a program's block, and its ids."""
    start = pl.multiple_of(tile * width, width)
    ids = iota((ROWS, width)) + (first_id + start)
    x = ref[:, pl.ds(start, width)].astype(jnp.float32)
    return jnp.where(ids < vocab, x, fill), ids.astype(jnp.float32)


def _unroll(interpret: bool) -> int:
    """Unrolling would only slow the interpreter's compilation."""
    return 1 if interpret else UNROLL


def _across(reduction: Reduction, x: Array) -> Array:
    return REDUCE[reduction](x, axis=1, keepdims=True)


def find_thresholds(values: Array, filters: Filters, form: Form, *, interpret: bool) -> Thresholds:
    """See `xla.find_thresholds`. Rows stay in VMEM, so even a whole search reads HBM once."""
    span = round_up(values.shape[-1], UNROLL * BLOCK)

    def kernel(columns: list[Array], read: Reader, out_ref: Any) -> None:
        settings = Filters(*columns)

        def absorb(tile: Array, lanes: Lanes) -> Lanes:
            return lanes.absorb(*read(tile, LANES), settings.sharpness, form)

        # The search needs many registers, which leaves room for only half the usual unrolling.
        start = Lanes.empty((ROWS, LANES), form)
        unroll = max(_unroll(interpret) // 2, 1)
        lanes = lax.fori_loop(0, span // LANES, absorb, start, unroll=unroll)
        row = fold_tiles(lambda i: read(i)[0], span // BLOCK, (ROWS, BLOCK), _across, unroll)
        out_ref[...] = pack(lanes.find_threshold(_across, row, settings, form), out_ref.shape)

    inputs = [_grouped(values)]
    packed = _call(kernel, "find_thresholds_tpu", filters, inputs, span, (BLOCK, BLOCK), interpret)
    fields = range(len(Thresholds._fields))
    return Thresholds(*(packed[..., i].reshape(values.shape[:-1]) for i in fields))


def write_rows(dist: Distribution, *, interpret: bool) -> Array:
    """See `xla.write_rows`."""
    vocab = dist.vocab
    span = min(SPAN, round_up(vocab, UNROLL * BLOCK))

    def kernel(columns: list[Array], read: Reader, out_ref: Any) -> None:
        @pl.loop(0, span // BLOCK, unroll=_unroll(interpret))
        def _(block: Array) -> None:
            x, ids = read(block)
            part = pl.ds(pl.multiple_of(block * BLOCK, BLOCK), BLOCK)
            out_ref[:, part] = probability(x, ids, Summary(*columns), dist.logits)

    inputs = [_grouped(dist.values)]
    probs = _call(kernel, "write_rows_tpu", dist.summary, inputs, span, (vocab, span), interpret)
    return probs.reshape(dist.values.shape)


def block_masses(dist: Distribution, deduction: Deduction | None, *, interpret: bool) -> Array:
    """See `xla.block_masses`."""
    vocab = dist.vocab
    fields = len(Summary._fields)
    span = min(SPAN, round_up(vocab, UNROLL * BLOCK))
    columns = [*dist.summary]
    inputs = [_grouped(dist.values)]
    if deduction is not None:
        columns += [deduction.share, deduction.applies]
        inputs += [_loadable(deduction.q)]

    def kernel(columns: list[Array], read: Reader, *rest: Any) -> None:
        def step(block: Array, masses: Array) -> Array:
            x, ids = read(block)
            weights = probability(x, ids, Summary(*columns[:fields]), dist.logits)
            if deduction is not None:
                q, _ = rest[0](block, fill=0.0)
                weights = residual(weights, q, *columns[fields:])
            return jnp.where(iota(masses.shape) == block, _across("sum", weights), masses)

        start = jnp.zeros((ROWS, BLOCK), jnp.float32)
        rest[-1][...] = lax.fori_loop(0, span // BLOCK, step, start, unroll=_unroll(interpret))

    blocks = pl.cdiv(vocab, BLOCK)
    masses = _call(kernel, "block_masses_tpu", columns, inputs, span, (blocks, BLOCK), interpret)
    return masses.reshape(*dist.values.shape[:-1], blocks)

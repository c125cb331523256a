"""The products on which the kernels are checked against XLA, and timed."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels import cards
from pallas_kernels.cases import Case
from pallas_kernels.products import grouped_product, matrix_product
from pallas_kernels.products.operands import FP8, Rows, Weights, round_rows

TOLERANCE = 0.01  # XLA rounds expanded weights to bfloat16, and the kernels mostly do not.
FLOAT32_TOLERANCE = 1e-4  # A product that is taken in bfloat16 fails this.


class Storage(NamedTuple):
    name: str
    codes: Any
    group_size: int | None = None  # None for a scale for each output
    zeros: bool = False
    rows: Any = jnp.bfloat16


PLAIN = Storage("bfloat16", jnp.bfloat16)
FLOAT32 = Storage("float32", jnp.float32, rows=jnp.float32)
INT8 = Storage("int8 W8A8", jnp.int8, rows=jnp.int8)
ROW_FP8 = Storage("FP8 W8A8", FP8, rows=FP8)
ROW_FP8_WEIGHTS = Storage("FP8 W8A16", FP8)
BLOCK_FP8 = Storage("block-FP8 W8A8", FP8, 128, rows=FP8)
BLOCK_FP8_WEIGHTS = Storage("block-FP8 W8A16", FP8, 128)
FOUR_BITS = Storage("4-bit", jnp.uint8, 128, zeros=True)
FOUR_BITS_FLOAT32 = Storage("4-bit by float32", jnp.uint8, 128, zeros=True, rows=jnp.float32)
FOUR_BITS_FLOAT16 = Storage("4-bit by float16", jnp.uint8, 128, zeros=True, rows=jnp.float16)
SMALL_GROUPS = Storage("4-bit in groups of 32", jnp.uint8, 32)
INT8_GROUPS = Storage("int8 W8A16 in groups of 64", jnp.int8, 64, zeros=True)


def _noise(seed: int, *shape: int) -> Array:
    """Return numbers in [0, 1) from a hash of their places. It compiles far sooner than a PRNG."""
    bits = jnp.arange(seed, seed + math.prod(shape), dtype=jnp.uint32).reshape(shape)
    for _ in range(3):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(2654435761) + jnp.uint32(seed)
    return (bits >> 8).astype(jnp.float32) / 2**24


@partial(jax.jit, static_argnums=(0, 1, 2))
def _arguments(storage: Storage, count: int, shape: tuple[int, ...]) -> tuple[Any, ...]:
    *outputs, inputs = shape
    size = storage.group_size or inputs
    x = 2 * _noise(1, count, inputs) - 1
    rows = Rows(x.astype(storage.rows))
    if rows.values.itemsize == 1:  # Scales must differ, or one could stand in for another.
        values = round_rows(x, storage.codes, inputs // size).values
        rows = Rows(values, 0.5 + _noise(2, count, inputs // size))
    if storage.codes == jnp.uint8:
        codes = (256 * _noise(3, *outputs, inputs // 2)).astype(jnp.uint8)
    else:
        codes = (254 * _noise(3, *shape) - 127).astype(storage.codes)
    weights = Weights(codes)
    if codes.itemsize == 1:
        scales = 0.5 + _noise(4, *outputs, inputs // size)
        zeros = (16 * _noise(5, *scales.shape)).astype(jnp.int8) if storage.zeros else None
        weights = Weights(codes, scales, zeros, size)
    if len(shape) == 2:
        return rows, weights
    # The first expert gets no rows, and a few rows belong to another shard.
    chosen = 1 + (_noise(6, count - count // 16) * (shape[0] - 1)).astype(jnp.int32)
    return rows, weights, (chosen == jnp.arange(shape[0])[:, None]).sum(1, dtype=jnp.int32)


def _case(label: str, storage: Storage, count: int, *shape: int) -> Case:
    op = grouped_product if len(shape) == 3 else matrix_product
    name = f"{label}, {storage.name}, {count} rows"
    tolerance = FLOAT32_TOLERANCE if storage.rows == jnp.float32 else TOLERANCE
    return Case(name, op, partial(_arguments, storage, count, shape), tolerance)


def checked(kernels: str) -> list[Case]:
    """Return small cases that between them reach every branch of the kernels.

    Only on a GPU that can does one multiply FP8 by FP8, which a TPU's compiler may refuse.
    """
    fp8 = kernels == "gpu" and cards.current().has_fp8
    return [
        _case("experts", PLAIN, 20, 4, 128, 640),  # Its buffers are refilled.
        _case("experts", INT8, 20, 4, 128, 256),
        _case("experts", BLOCK_FP8 if fp8 else BLOCK_FP8_WEIGHTS, 20, 4, 128, 256),
        _case("experts", ROW_FP8 if fp8 else ROW_FP8_WEIGHTS, 4, 3, 128, 256),
        _case("matrix", BLOCK_FP8_WEIGHTS, 130, 128, 384),  # It has two tiles of the full height.
        _case("matrix", FOUR_BITS, 3, 128, 1024),  # Two blocks share its inputs.
        _case("matrix", FOUR_BITS_FLOAT16, 16, 64, 128),
        _case("matrix", SMALL_GROUPS, 30, 64, 256),  # The tile's height decides its swizzle.
        _case("matrix", INT8_GROUPS, 3, 64, 256),
        _case("experts", FLOAT32, 4, 3, 128, 128),  # Only the TPU's kernels take float32.
        _case("matrix", FOUR_BITS_FLOAT32, 3, 128, 128),
    ]


def timed(tiny: bool) -> list[Case]:
    """Return the gate and up projections of two models, for a decoding step and for a prefill."""
    if tiny:
        return [_case("experts", PLAIN, 4, 3, 128, 128), _case("matrix", FOUR_BITS, 4, 128, 128)]
    cases = []
    fp8 = BLOCK_FP8 if cards.current().has_fp8 else BLOCK_FP8_WEIGHTS
    for tokens in (4, 512):
        for storage in (PLAIN, fp8):  # Each token makes a row for each of its 8 experts.
            cases.append(_case("Qwen3-30B-A3B experts", storage, 8 * tokens, 128, 1536, 2048))
        for storage in (fp8, FOUR_BITS):
            cases.append(_case("Llama-3.1-8B MLP", storage, tokens, 28672, 4096))
    return cases

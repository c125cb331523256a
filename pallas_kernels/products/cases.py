"""The products on which the kernels are checked against XLA, and timed."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.cases import Case
from pallas_kernels.products import grouped_product, matrix_product
from pallas_kernels.products.operands import FP8, Rows, Weights, round_rows

TOLERANCE = 0.01  # XLA rounds expanded weights to bfloat16, and the kernels mostly do not.


class Storage(NamedTuple):
    name: str
    codes: Any
    group_size: int | None = None  # None for a scale for each output
    zeros: bool = False
    rounded: bool = False  # whether the rows have the type of the codes, or else bfloat16


PLAIN = Storage("bfloat16", jnp.bfloat16)
INT8 = Storage("int8 W8A8", jnp.int8, rounded=True)
BLOCK_FP8 = Storage("block-FP8 W8A8", FP8, 128, rounded=True)
BLOCK_FP8_WEIGHTS = Storage("block-FP8 W8A16", FP8, 128)
FOUR_BITS = Storage("4-bit", jnp.uint8, 128, zeros=True)
SMALL_GROUPS = Storage("4-bit in groups of 32", jnp.uint8, 32, zeros=True)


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
    rows = Rows(x.astype(jnp.bfloat16))
    if storage.rounded:  # The rows' scales must differ, or one could stand in for another.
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
    return Case(name, op, partial(_arguments, storage, count, shape), TOLERANCE)


def checked() -> list[Case]:
    """Return small cases that between them reach every branch of the kernels."""
    return [
        _case("experts", PLAIN, 20, 4, 128, 640),  # Its buffers are refilled.
        _case("experts", INT8, 20, 4, 128, 256),
        _case("experts", BLOCK_FP8, 20, 4, 128, 256),
        _case("matrix", BLOCK_FP8_WEIGHTS, 130, 128, 384),  # It has two tiles of the full height.
        _case("matrix", FOUR_BITS, 3, 128, 1024),  # Two blocks share its inputs.
        _case("matrix", SMALL_GROUPS, 3, 128, 256),
    ]


def timed(tiny: bool) -> list[Case]:
    """Return the gate and up projections of two models, for a decoding step and for a prefill."""
    if tiny:
        return [_case("experts", PLAIN, 4, 3, 128, 128), _case("matrix", FOUR_BITS, 4, 128, 128)]
    cases = []
    for tokens in (4, 512):
        cases += [_case("Qwen3-30B-A3B experts", x, 8 * tokens, 128, 1536, 2048) for x in (PLAIN, BLOCK_FP8)]
        cases += [_case("Llama-3.1-8B MLP", x, tokens, 28672, 4096) for x in (BLOCK_FP8, FOUR_BITS)]
    return cases

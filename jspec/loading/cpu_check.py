"""Comparing the CPU kernels with XLA, which defines each op, through the models' code."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec.layers.linear import Linear, RMSNorm
from jspec.ops import kernels
from jspec.ops.attention import NULL_PAGE, Heads, HeadShape, Rotary, pages_for
from jspec.ops.matrices import ROTATION_BLOCK, Dense, Quantized, Weight
from jspec.ops.packed import pack_all
from jspec.ops.sampling import DECODING, CpuBackend, best_of
from jspec.stores.base import Accepted, Placement
from jspec.stores.pages import KVCache
from pallas_kernels.attention.cases import ancestors
from pallas_kernels.backends import Backend
from pallas_kernels.cases import Case
from pallas_kernels.self_check import CHECKED, case_difference, run_checks

# XLA rounds scaled weights and softmax weights to bfloat16, and the kernels do not.
TOLERANCES = {"bfloat16": 1e-2, "float32": 2e-5}
# Compiling takes far longer than running these small programs.
QUICKLY = {"xla_backend_optimization_level": 0}


class Storage(NamedTuple):
    codes: str
    dtype: str = "bfloat16"
    group_size: int | None = None
    int8_inputs: bool = False
    fp4: bool = False


def matrix(storage: Storage, *shape: int) -> Weight:
    """Return a seeded matrix, or a stack of them, on the host."""
    rng = np.random.default_rng(0)
    inputs = shape[-1]
    dtype = jnp.dtype(storage.dtype)
    if storage.codes == storage.dtype:
        return Dense(rng.standard_normal(shape).astype(dtype))  # type: ignore[arg-type]
    size = storage.group_size or inputs
    groups = (*shape[:-1], -(-inputs // size))
    zeros = None
    codes: Any = rng.integers(-128, 128, shape)
    if storage.codes == "uint8":
        codes = codes[..., ::2]
        zeros = None if storage.fp4 else rng.integers(6, 10, groups, np.int8)
    scales = rng.random(groups, np.float32)
    if storage.fp4:
        scales = np.exp2(np.round(-3 * scales)).astype(jnp.bfloat16)
    if zeros is not None and storage.int8_inputs:  # as `to_int4` leaves them
        scales = scales.astype(jnp.bfloat16).astype(np.float32)
    arrays: tuple[Any, Any, Any] = (
        codes.astype(jnp.dtype(storage.codes)),
        scales,
        zeros,
    )
    block = np.gcd(inputs, ROTATION_BLOCK).item() if storage.int8_inputs else 1
    return Quantized(*arrays, None, inputs, size, dtype, storage.int8_inputs, block, storage.fp4)


def product_case(storage: Storage, rows: int, outputs: int, inputs: int) -> Case:
    """SwiGLU, a norm, the product, and the residual."""

    def arguments() -> tuple[Any, ...]:
        normal = partial(np.random.default_rng(1).standard_normal, dtype=np.float32)
        others = (normal((rows, 2 * inputs)), normal(inputs), normal((rows, outputs)))
        return matrix(storage, outputs, inputs), *others

    def op(weight: Weight, x: Array, scale: Array, residual: Array) -> Array:
        return Linear([weight])(x, gated=True, norm=RMSNorm(scale, 1e-5), residual=residual)

    # For 4-bit weights, only the kernels round the rows to int8.
    rounds_alone = (storage.codes, storage.dtype, storage.int8_inputs) == (
        "uint8",
        "bfloat16",
        True,
    )
    tolerance = TOLERANCES[storage.dtype] * (2 if rounds_alone else 1)
    return Case(f"product, {storage.codes}", op, arguments, tolerance)


def attention_case(shape: HeadShape, count: int, dtype: str, window: int | None = None) -> Case:
    """Two rows on scattered pages, and an idle one. A row's tokens form a binary tree.

    The path to its last node is then committed, and one more token attends to that.
    """
    width = pages_for(count + 1)
    lineage = ancestors(count)

    def arguments() -> tuple[Any, ...]:
        rng = np.random.default_rng(2)
        heads = shape.queries + 2 * shape.keys
        tables = 1 + rng.permutation(3 * width).reshape(3, width).astype(np.int32)
        tables[1] = NULL_PAGE
        angles: Any = rng.standard_normal((3, 1, count, shape.dim // 4), np.float32)
        qkv = rng.standard_normal((3, count, heads * shape.dim), np.float32)
        return qkv, Rotary(np.cos(angles), np.sin(angles)), tables

    def op(qkv: Array, rotary: Rotary, tables: Array) -> Array:
        at = Placement.tree(tables, jnp.zeros(3, jnp.int32), jnp.array([lineage] * 3))
        cache = KVCache.empty(shape, 2, 1 + tables.size, jnp.dtype(dtype))
        mixed, cache = cache.attend_heads(1, at, window, Heads(qkv, rotary, shape))
        path = jnp.array([np.flatnonzero(lineage[-1])] * 3, jnp.int32)
        after = Placement.chain(tables, jnp.full(3, path.shape[1]), 1)
        cache = cache.committed(
            at, (), Accepted(at.cache_indices[:, 0], path, after.cache_indices[:, 0])
        )
        last = Heads(qkv[:, :1], Rotary(*(x[:, :, :1] for x in rotary)), shape)
        return jnp.concatenate([mixed, cache.attend_heads(1, after, window, last)[0]], 1)[::2]

    return Case(f"attention, {dtype}", op, arguments, TOLERANCES[dtype])


def sampling_case(vocab: int, settings: np.ndarray) -> Case:
    """`settings` has a temperature, a top-k and a top-p for each row."""

    def arguments() -> tuple[Any, ...]:
        logits = 3 * np.random.default_rng(3).standard_normal((len(settings), vocab), np.float32)
        logits[:, 1::9] = -np.inf
        return logits, *settings.T.astype(np.float32)

    def op(logits: Array, *filters: Array) -> Array:
        backend = CpuBackend() if kernels.current().cpp else Backend("xla")
        masses = backend.masses(backend.describe(logits, DECODING, *filters), None)
        return jnp.concatenate([masses, best_of(logits, 5)[1] / vocab], axis=1)

    return Case("sampling", op, arguments, 1e-4)


def checked(rows: int = 11, outputs: int = 70, inputs: int = 192) -> list[Case]:
    """Return few cases, since a user waits for them. They use every instruction of `simd.h`."""
    storages = [
        Storage("bfloat16"),
        Storage("int8", int8_inputs=True),
        Storage("uint8", group_size=32),
        Storage("uint8", group_size=32, int8_inputs=True),
        Storage("float8_e4m3fn"),
    ]
    return [
        *(product_case(storage, rows, outputs, inputs) for storage in storages),
        attention_case(HeadShape(6, 2, 64), 37, "bfloat16"),
        sampling_case(1031, CHECKED),
    ]


def arguments_for(cases: Sequence[Case], chosen: kernels.Kernels) -> list[tuple[Any, ...]]:
    inputs = jax.device_put([case.arguments() for case in cases])
    return pack_all(inputs) if chosen.cpp else inputs


def results(
    cases: Sequence[Case], chosen: kernels.Kernels, wrap: Callable[..., Any]
) -> list[Array]:
    """Run the cases as one function, which `wrap` may compile."""

    def run(inputs: list[tuple[Any, ...]]) -> list[Array]:
        return [case.op(*given) for case, given in zip(cases, inputs, strict=True)]

    with chosen.in_use():
        return wrap(run)(arguments_for(cases, chosen))


def first_problem() -> str | None:
    """Return what is wrong with the kernels that are loaded, if anything."""
    cases = checked()

    @functools.cache
    def outputs(chosen: kernels.Kernels) -> list[Array]:
        return results(cases, chosen, partial(jax.jit, compiler_options=QUICKLY))

    def check(index: int) -> str | None:
        ours, right = (outputs(x)[index] for x in (kernels.CPP_KERNELS, kernels.Kernels("cpu")))
        return case_difference(ours, right, cases[index])

    return run_checks((case.name, partial(check, index)) for index, case in enumerate(cases))

"""Grouped and quantized products against NumPy in float64. The kernels are interpreted."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import cards
from pallas_kernels.products import (
    FP8,
    Rows,
    Weights,
    cases,
    grouped_product,
    matrix_product,
    round_rows,
    xla,
    xla_gpu,
)
from tests.helpers import tiered

BF16 = jnp.bfloat16
# The type of the codes, the size of a group, whether there are zeros, and the type of the rows.
KINDS = {
    "bfloat16": (BF16, None, False, BF16),
    "float32": (np.float32, None, False, np.float32),
    "w8a8": (np.int8, None, False, np.int8),
    "w8a16": (np.int8, None, False, BF16),
    "int8 groups": (np.int8, 64, True, BF16),
    "fp8": (FP8, None, False, FP8),
    "block fp8": (FP8, 128, False, FP8),
    "block fp8 weights": (FP8, 128, False, BF16),
    "4 bits": (np.uint8, 128, True, BF16),
    "4 bits in 256": (np.uint8, 256, False, BF16),
    "4 bits in 32": (np.uint8, 32, True, BF16),
    "4 bits by float16": (np.uint8, 128, True, np.float16),
    "4 bits by float32": (np.uint8, 128, True, np.float32),
}
NO_KERNEL = {
    "gpu": {"float32", "4 bits by float32"},
    "tpu": {"int8 groups", "4 bits in 32", "4 bits by float16"},
}
IMPLEMENTATIONS = ["xla", "gpu", "tpu"]


def operands(kind, count, *shape):
    """Return rows and weights, and the float64 numbers that each stands for."""
    code_type, group, has_zeros, row_type = KINDS[kind]
    rng, inputs = np.random.default_rng(0), shape[-1]
    group = group or inputs
    of_column = np.arange(inputs) // group

    def side(dtype, shape):
        if np.dtype(dtype).itemsize > 1:
            values = rng.normal(size=shape).astype(dtype)
            return values, None, values.astype(float)
        low, high = (0, 16) if dtype == np.uint8 else (-127, 128)
        codes = rng.integers(low, high, shape).astype(dtype)
        scales = rng.uniform(0.5, 2, (*shape[:-1], of_column[-1] + 1)).astype(np.float32)
        return codes, scales, codes.astype(float) * scales[..., of_column]

    (values, row_scales, x), (codes, scales, w) = (
        side(row_type, (count, inputs)),
        side(code_type, shape),
    )
    zeros = rng.integers(0, 16, scales.shape).astype(np.int8) if has_zeros else None
    if has_zeros:
        w = w - (zeros * scales.astype(float))[..., of_column]
    if code_type == np.uint8:
        codes = np.concatenate([codes, codes[..., : inputs % 2]], axis=-1)
        codes = codes[..., 0::2] + 16 * codes[..., 1::2]
    weights = Weights(codes) if scales is None else Weights(codes, scales, zeros, group)
    return Rows(values, row_scales), weights, x, w


def run(op, implementation, *arguments):
    """Return the result, and whether a kernel made it."""
    traced = jax.jit(partial(op, implementation=implementation, interpret=True)).trace(*arguments)
    in_kernel = any(name in str(traced.jaxpr) for name in ("pallas_call", "mpmd_map", "core_map"))
    return np.asarray(traced.lower().compile()(*arguments)), in_kernel


def assert_close(got, expected, rows, weights):
    rounds_weights = weights.needs_expanding and rows.values.itemsize == 2
    tolerance = (5e-3 if rounds_weights else 1e-5) * np.nanmax(np.abs(expected))
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance)


def by_expert(x, w, sizes):
    expected = np.zeros((len(x), w.shape[1]))
    for row, expert in enumerate(np.repeat(np.arange(len(sizes)), sizes)):
        expected[row] = w[expert] @ x[row]
    return expected


@pytest.mark.parametrize(
    ("implementation", "kind"),
    tiered(
        [(implementation, kind) for implementation in IMPLEMENTATIONS for kind in KINDS],
        quick=[("gpu", "block fp8"), ("tpu", "bfloat16"), ("xla", "block fp8")],
        slow=[("gpu", "bfloat16"), ("gpu", "4 bits in 32"), ("tpu", "4 bits"), ("tpu", "w8a8")],
    ),
)
def test_each_row_meets_its_own_expert(implementation, kind):
    # Three experts are empty, one takes several tiles, and the last rows belong to none.
    sizes = np.array([0, 35, 0, 1, 4, 0], np.int32)
    rows, weights, x, w = operands(kind, 43, len(sizes), 128, 256)
    (weights.codes if weights.scales is None else weights.scales)[sizes == 0] = np.nan
    (rows.values if rows.scales is None else rows.scales)[[35, 42], 0] = x[[35, 42], 0] = np.nan
    got, in_kernel = run(grouped_product, implementation, rows, weights, sizes)
    assert_close(got, by_expert(x, w, sizes), rows, weights)
    assert in_kernel == (kind not in NO_KERNEL.get(implementation, KINDS))


@pytest.mark.parametrize(
    ("implementation", "kind", "sizes"),
    tiered(
        [
            (implementation, kind, sizes)
            for implementation in IMPLEMENTATIONS
            for kind in ("bfloat16", "fp8")
            for sizes in ((0, 0, 0, 0), (1, 1, 1, 1))
        ],
        slow=[("gpu", "fp8", (1, 1, 1, 1)), ("tpu", "bfloat16", (0, 0, 0, 0))],
    ),
)
def test_a_shard_may_get_no_tile_or_one_for_each_row(implementation, kind, sizes):
    rows, weights, x, w = operands(kind, 4, 4, 128, 128)
    got, _ = run(grouped_product, implementation, rows, weights, np.array(sizes, np.int32))
    assert_close(got, by_expert(x, w, sizes), rows, weights)


@pytest.mark.parametrize(
    "kind",
    tiered(
        [kind for kind, (*_, rows) in KINDS.items() if rows not in (FP8, np.float32)],
        slow=["4 bits in 32", "4 bits by float16", "w8a16"],
    ),
)
def test_the_kernel_for_ampere(monkeypatch, kind):
    monkeypatch.setattr(cards, "current", lambda: cards.Card(cards.AMPERE, 108))
    rows, weights, x, w = operands(kind, 70, 2, 64, 256)
    got, in_kernel = run(grouped_product, "gpu", rows, weights, np.array([66, 3]))
    assert in_kernel
    assert_close(got, by_expert(x, w, [66, 3]), rows, weights)


@pytest.mark.parametrize("codes", [FP8, np.int8])
def test_ampere_converts_every_8_bit_code(monkeypatch, codes):
    monkeypatch.setattr(cards, "current", lambda: cards.Card(cards.AMPERE, 108))
    every = np.arange(256, dtype=np.uint8).view(codes)
    weights = Weights(
        np.pad(every[:, None], ((0, 0), (0, 127))), np.ones((256, 1), "f4"), None, 128
    )
    got, in_kernel = run(matrix_product, "gpu", Rows(np.ones((1, 128), BF16)), weights)
    assert in_kernel
    np.testing.assert_array_equal(got[0], every.astype(np.float32))


@pytest.mark.parametrize(
    ("kind", "sizes"),
    tiered(
        [(kind, sizes) for kind in KINDS for sizes in ((0, 2, 1), (9, 0, 8), (100, 0, 3))],
        quick=[("4 bits", (0, 2, 1)), ("block fp8", (100, 0, 3))],
        slow=[
            ("bfloat16", (100, 0, 3)),
            ("w8a8", (9, 0, 8)),
            ("w8a16", (9, 0, 8)),
            ("fp8", (0, 2, 1)),
        ],
    ),
)
def test_xla_on_a_gpu_needs_no_loop(monkeypatch, kind, sizes):
    """Few rows take a reduction. More take padded products, and skewed ones take several."""
    monkeypatch.setattr(xla_gpu, "VALUES_AT_ONCE", 2**13)
    rows, weights, x, w = operands(kind, sum(sizes) + 2, len(sizes), 41, 256)
    (rows.values if rows.scales is None else rows.scales)[[1, -1], 0] = x[[1, -1], 0] = np.nan
    first = jax.tree.map(lambda x: x[0], weights)
    for op, arguments, expected in [
        (grouped_product, (rows, weights, np.array(sizes)), by_expert(x, w, sizes)),
        (matrix_product, (rows, first), x @ w[0].T),
    ]:
        traced = jax.jit(partial(op, platform="gpu")).trace(*arguments)
        assert not re.search(r"\b(while|scan)\b", str(traced.jaxpr))
        # Expanded weights, and rows of 8 bits beside them, are rounded to 16 bits.
        exact = rows.values.itemsize == 4 or not weights.needs_expanding
        tolerance = (1e-5 if exact else 5e-3) * np.nanmax(np.abs(expected))
        np.testing.assert_allclose(traced.lower().compile()(*arguments), expected, 0, tolerance)


@pytest.mark.wheel
def test_blocks_that_share_the_inputs_refill_their_buffers(monkeypatch):
    monkeypatch.setattr("pallas_kernels.products.gpu.MOST_STAGES", 3)
    rows, weights, x, w = operands("4 bits", 3, 64, 1024)
    got, in_kernel = run(matrix_product, "gpu", rows, weights)
    assert in_kernel
    assert_close(got, x @ w.T, rows, weights)


@pytest.mark.parametrize(
    ("implementation", "kind", "inputs"),
    tiered(
        [
            (implementation, kind, inputs)
            for implementation in ("gpu", "tpu")
            for kind, inputs in (("4 bits in 32", 77), ("4 bits", 200), ("block fp8", 384))
        ],
        quick=[("gpu", "4 bits in 32", 77)],
        slow=[("tpu", "4 bits", 200), ("gpu", "block fp8", 384)],
    ),
)
def test_shapes_that_fit_no_tile_run_in_loops(monkeypatch, implementation, kind, inputs):
    monkeypatch.setattr(xla, "VALUES_AT_ONCE", 16 * inputs)  # The third step overlaps the second.
    rows, weights, x, w = operands(kind, 5, 2, 41, inputs)
    got, in_kernel = run(grouped_product, implementation, rows, weights, np.array([2, 3]))
    assert not in_kernel
    assert_close(got, by_expert(x, w, [2, 3]), rows, weights)
    got, _ = run(matrix_product, implementation, rows, jax.tree.map(lambda x: x[0], weights))
    assert_close(got, x @ w[0].T, rows, weights)


@pytest.mark.parametrize(("dtype", "largest", "step"), [(np.int8, 127, 1), (FP8, 448, 32)])
def test_rounding_uses_the_whole_range_in_each_group_and_hides_no_nan(dtype, largest, step):
    x = np.random.default_rng(0).normal(size=(4, 2, 16)) * [[1e-3], [1e3]]
    x[1], x[2, 1, 5], x[3, 0, 0] = 0, np.nan, np.inf
    rounded = jax.jit(round_rows, static_argnums=(1, 2))(x.reshape(4, 32), dtype, 2)
    codes, scales = np.array(rounded.values, float).reshape(x.shape), np.array(rounded.scales)
    np.testing.assert_allclose(scales[0], np.abs(x[0]).max(-1) / largest, rtol=1e-6)
    np.testing.assert_allclose(codes[0], x[0] / scales[0, :, None], atol=step / 2)
    assert not codes[1].any()
    assert np.argwhere(np.isnan(scales)).tolist() == [[2, 1], [3, 0]]


@pytest.mark.parametrize("implementation", tiered(["gpu", "tpu"], slow=["gpu"]))
def test_the_cases_of_the_self_check_pass(implementation):
    for case in cases.checked(implementation):
        arguments = case.arguments()
        expected = np.asarray(jax.jit(case.op)(*arguments))
        got, _ = run(case.op, implementation, *arguments)
        assert np.abs(got - expected).max() < case.tolerance * np.abs(expected).max(), case.name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("implementation", "platform", "call"),
    [("gpu", "cuda", "@mosaic_gpu"), ("tpu", "tpu", "@tpu_custom_call")],
)
def test_the_timed_cases_lower_to_a_kernel(implementation, platform, call):
    for case in [*cases.timed(tiny=True), *cases.timed(tiny=False)]:
        op = jax.jit(partial(case.op, implementation=implementation))
        lowered = op.trace(*jax.eval_shape(case.arguments)).lower(lowering_platforms=(platform,))
        assert lowered.as_text().count(call) == 1, case.name

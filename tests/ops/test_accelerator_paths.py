"""Experts and quantized matrices as they are traced for GPU and TPU, against their CPU paths."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jspec.layers.config import ExpertsConfig
from jspec.layers.experts import Experts
from jspec.layers.linear import RMSNorm
from jspec.ops.experts import Stacks
from jspec.ops.kernels import Kernels
from jspec.ops.matrices import Dense, Quantized
from jspec.ops.meshes import MODEL
from pallas_kernels.products import FP8
from tests.helpers import scratch_bytes, tiered

CPU = Kernels("cpu")
TARGETS = {
    "gpu": Kernels("gpu", products="gpu", fp8=True, interpret=True),
    "tpu": Kernels("tpu", products="tpu", interpret=True),
    "no kernels": Kernels("gpu", fp8=True),
}
KINDS = ["plain", "int8", "fp8", "block fp8", "4 bits", "4 bits shuffled", "mxfp4"]
WIDTH, EXPERTS = 256, 4


def weight(kind, *shape, dtype="bfloat16"):
    """Return a matrix or a stack, whose products are about as large as its inputs."""
    rng, dtype, inputs = np.random.default_rng(shape), jnp.dtype(dtype), shape[-1]
    if kind == "plain":
        return Dense(rng.normal(0, inputs**-0.5, shape).astype(dtype))
    if kind == "mxfp4":
        codes = rng.integers(0, 256, (*shape[:-1], inputs // 2), np.uint8)
        scales = np.exp2(rng.integers(-8, -5, (*shape[:-1], inputs // 32))).astype(jnp.bfloat16)
        return Quantized(codes, scales, None, None, inputs, 32, dtype, fp4=True)
    group = inputs if kind in ("int8", "fp8") else 128
    scales = (rng.uniform(0.5, 1.5, (*shape[:-1], inputs // group)) * inputs**-0.5).astype("f4")
    if kind.startswith("4 bits"):
        codes = rng.integers(0, 256, (*shape[:-1], inputs // 2), np.uint8)
        zeros = rng.integers(6, 10, scales.shape, np.int8)
        order = rng.random((*shape[:-2], inputs)).argsort() if "shuffled" in kind else None
        return Quantized(codes, scales / 5, zeros, order, inputs, group, dtype)
    codes = rng.integers(-127, 128, shape).astype(np.int8 if kind == "int8" else FP8)
    matrix = Quantized(codes, scales / 70, None, None, inputs, group, dtype)
    return replace(matrix, int8_inputs=True, block=64) if kind == "int8" else matrix


def mixture(kind, dtype="bfloat16", sharded=False):
    config = ExpertsConfig(EXPERTS, 2, 128, sigmoid=False, normed=True)
    gate_up = (weight(kind, EXPERTS, 256, WIDTH, dtype=dtype),)
    stack = Stacks(gate_up, (weight(kind, EXPERTS, WIDTH, 128, dtype=dtype),))
    router = weight("plain", EXPERTS, WIDTH, dtype="float32")
    return Experts(config, RMSNorm(np.ones(WIDTH, "f4"), 1e-6), router, None, stack, sharded)


def tokens(count=5):
    return np.random.default_rng(1).normal(size=(count, WIDTH)).astype(np.float32)


def with_a_nan():
    x = tokens()
    x[2, 7] = np.nan
    return x


def run(kernels, function, *arguments):
    with kernels.in_use():
        return np.asarray(jax.jit(function)(*arguments))


def project(matrix, x):
    return matrix.project(x)


def mix(layer, x):
    return layer(x) - x


def error(got, expected):
    """Return the relative error. Both must have their NaNs in the same places."""
    np.testing.assert_array_equal(np.isnan(got), np.isnan(expected))
    return np.sqrt(np.nanmean((got - expected) ** 2) / np.nanmean(expected**2))


def assert_like_the_cpu(function, module, target, kind):
    kernels, x = TARGETS[target], with_a_nan()
    got = run(kernels, function, module, x)
    assert np.isnan(got).mean(1).tolist() == [0, 0, 1, 0, 0]
    # FP8 activations have 3 bits of mantissa, so a smaller error means that they were not used.
    least, most = (0.01, 0.07) if kernels.fp8 and "fp8" in kind else (0, 0.01)
    assert least <= error(got, run(CPU, function, module, x)) < most


EVERY = [(target, kind) for target in TARGETS for kind in KINDS]


@pytest.mark.parametrize(
    ("target", "kind"),
    tiered(
        EVERY,
        quick=[("tpu", "block fp8")],
        slow=[
            ("gpu", "block fp8"),
            ("no kernels", "4 bits shuffled"),
            ("tpu", "plain"),
            ("gpu", "mxfp4"),
        ],
    ),
)
def test_experts_give_the_results_of_the_cpu(target, kind):
    assert_like_the_cpu(mix, mixture(kind), target, kind)


@pytest.mark.parametrize(
    ("target", "kind"),
    tiered(
        EVERY,
        quick=[("gpu", "fp8")],
        slow=[("gpu", "4 bits shuffled"), ("no kernels", "block fp8"), ("tpu", "int8")],
    ),
)
def test_a_matrix_gives_the_results_of_the_cpu(target, kind):
    assert_like_the_cpu(project, weight(kind, 128, WIDTH), target, kind)


@pytest.mark.parametrize(
    ("target", "kind"), tiered(EVERY, slow=[("gpu", "block fp8"), ("tpu", "int8")])
)
def test_a_float32_model_rounds_no_activations(target, kind):
    layer, kernels = mixture(kind, "float32"), replace(TARGETS[target], fp8=True)
    assert error(run(kernels, mix, layer, tokens()), run(CPU, mix, layer, tokens())) < 1e-5


def test_each_shard_adds_only_its_own_experts():
    whole, layer = mixture("plain", "float32"), mixture("plain", "float32", sharded=True)
    halves = jax.tree.map(lambda x: x.reshape(2, -1, *x.shape[1:]), layer.experts)

    def shard(layer, half, x):
        return mix(Experts(layer.config, layer.norm, layer.router, None, half, True), x)

    shards = jax.vmap(shard, (None, 0, None), axis_name=MODEL)
    got = run(TARGETS["no kernels"], shards, layer, halves, tokens())
    assert error(got[0], run(CPU, mix, whole, tokens())) < 1e-5


@pytest.mark.parametrize("target", tiered(["gpu", "tpu"], slow=["gpu", "tpu"]))
def test_kernels_run_in_a_loop_inside_shard_map(target):
    layer = mixture("4 bits", sharded=True)
    layer.experts = jax.tree.map(lambda x: x[:2], layer.experts)  # The others' rows add nothing.

    def steps(layer, x, count):
        return lax.fori_loop(0, count, lambda _, x: layer(x), x) - x

    mesh, whole = Mesh(jax.devices()[:1], (MODEL,)), PartitionSpec()
    spread = jax.shard_map(steps, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    got, expected = (run(x, spread, layer, tokens(), 2) for x in (TARGETS[target], CPU))
    assert error(got, expected) < 0.01


@pytest.mark.parametrize("kind", tiered(KINDS, quick=["int8"], slow=["plain", "4 bits shuffled"]))
def test_a_product_is_prepared_without_the_arrays_of_its_matrix(kind):
    matrix, x = weight(kind, 8, WIDTH), tokens(1)[None]
    shapes = jax.eval_shape(lambda: matrix)
    got = run(CPU, lambda matrix, x: matrix.multiply(shapes.prepare(x)), matrix, x)
    assert got.shape == (2, 8)
    np.testing.assert_array_equal(got[None, :1], run(CPU, project, matrix, x))


def program(kernels, function, *arguments):
    with kernels.in_use():
        return str(jax.make_jaxpr(function)(*arguments))


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_only_a_program_for_the_cpu_has_its_workarounds(platform):
    def text(function, kind):
        return program(Kernels(platform), function, weight(kind, 8, WIDTH), tokens(1))

    gradient = jax.grad(lambda matrix, x: matrix.project(x).sum(), (0, 1))
    found = {
        "a second row": all(" pad[" in text(project, kind) for kind in ("plain", "int8", "fp8")),
        "any padding": any(" pad[" in text(project, kind) for kind in ("plain", "int8", "fp8")),
        "a late one": "bitcast_convert_type" in text(project, "fp8") + text(project, "4 bits"),
        "a held table": "barrier" in text(lambda matrix, _: matrix.rows(np.arange(2)), "plain"),
        "held transposes": "barrier" in text(gradient, "plain"),
    }
    assert found == dict.fromkeys(found, platform == "cpu")
    codes_first = bool(re.search(r"i32\[8,\d\] = dot_general", text(project, "int8")))
    assert codes_first == (platform == "cpu" and jax.__version_info__ >= (0, 12))


@pytest.mark.parametrize("target", tiered(["gpu", "tpu"], quick=["tpu"], slow=["gpu"]))
def test_experts_take_no_serial_steps_outside_their_kernels(target):
    platform = {"gpu": "cuda", "tpu": "tpu"}[target]
    with replace(TARGETS[target], interpret=False).in_use():
        traced = jax.jit(mix).trace(mixture("block fp8"), tokens())
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert len(re.findall("@mosaic_gpu|@tpu_custom_call", text)) == 2
    assert "stablehlo.while" not in text


@pytest.mark.parametrize("kind", tiered(["block fp8", "4 bits"], slow=["block fp8", "4 bits"]))
def test_the_cpu_expands_a_few_rows_at_a_time(kind):
    matrix = weight(kind, 4096, 2048)
    with CPU.in_use():
        scratch = scratch_bytes(
            lambda pair, _: (pair[0], project(*pair)[:, :2048]), (matrix, np.ones((2, 2048), "f4"))
        )
    assert scratch < 4096 * 2048  # half of the matrix in bfloat16

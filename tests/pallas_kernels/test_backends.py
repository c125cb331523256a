"""The path that is asked for is the one that runs, and it reads a row as often as documented."""

import subprocess
import sys
import warnings
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels import filtering, verdicts, xla
from pallas_kernels.backends import Backend
from pallas_kernels.filtering import Form
from pallas_kernels.self_check import CHECKED, arguments

pytestmark = pytest.mark.wheel


def small_cases():
    return [(getattr(pk, name), x) for name, x in arguments(2, 300, CHECKED).items()]


@pytest.mark.parametrize(
    ("kernels", "platform", "call", "counts"),
    [
        ("tpu", "tpu", "@tpu_custom_call", [2, 2, 2, 2, 1]),
        ("gpu", "cuda", "@mosaic_gpu", [3, 3, 3, 3, 1]),
    ],
)
def test_every_op_lowers_to_its_chips_kernels_and_never_to_xlas_passes(
    monkeypatch, kernels, platform, call, counts
):
    for name in ("find_thresholds", "write_rows", "block_masses"):
        monkeypatch.delattr(xla, name)
    programs = [
        jax.jit(partial(op, implementation=kernels)).trace(*values) for op, values in small_cases()
    ]
    lowered = [program.lower(lowering_platforms=(platform,)).as_text() for program in programs]
    assert [text.count(call) for text in lowered] == counts


def test_the_xla_path_never_sorts():
    op = partial(pk.filtered_probs, implementation="xla")
    assert " sort(" not in jax.jit(op).lower(jnp.zeros((4, 49_152)), 1.0, 40).compile().as_text()


def test_the_xla_path_writes_no_residual_of_the_whole_batch():
    q, p = (jax.ShapeDtypeStruct((32, count, 49_152), "float32") for count in (3, 4))
    op = jax.jit(partial(pk.chain_speculative_sampling, implementation="xla"))
    compiled = op.lower(jax.random.key(0), q, jnp.zeros((32, 3), int), p).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < q.size  # a quarter of its bytes


@pytest.mark.parametrize("name", ["xla", "tpu"])  # The GPU kernel shares the TPU's search.
def test_the_row_is_read_again_only_for_a_cut_below_the_candidates(monkeypatch, name):
    passes = []

    def counting(survey, candidates, row, *rest):
        def counted(*arguments):
            jax.debug.callback(lambda: passes.append(1))
            return row(*arguments)

        return filtering.find_threshold(survey, candidates, counted, *rest)

    monkeypatch.setattr(
        f"pallas_kernels.{'xla' if name == 'xla' else 'lanes'}.find_threshold", counting
    )
    logits = np.random.default_rng(0).normal(size=(1, 151_936)).astype(np.float32)
    form = Form(logits=True, order="top_k_first")
    describe = jax.jit(partial(Backend(name, name != "xla").describe, form=form))

    def count(top_k, top_p):
        passes.clear()
        jax.block_until_ready(describe(logits, top_k=top_k, top_p=top_p))
        jax.effects_barrier()
        return len(passes)

    assert count(40, 0.95) == count(0, 1.0) == 0
    assert 0 < count(0, 0.95) <= 16


@pytest.mark.parametrize(
    ("platform", "capability", "release", "sampling", "attention", "reason"),
    [
        ("gpu", "7.5", (0, 12, 1), "xla", "xla", "capability 8.0 or later"),
        ("gpu", "gfx942", (0, 12, 1), "xla", "xla", "an NVIDIA card"),
        ("gpu", "8.0", (0, 11, 2), "gpu", "gpu", None),
        ("gpu", "8.9", (0, 10, 2), "xla", "xla", "jax 0.11.2 or later"),
        ("gpu", "9.0", (0, 10, 2), "gpu", "gpu", None),
        ("gpu", "10.0", (0, 10, 2), "gpu", "xla", "jax 0.11.2 or later"),
        ("gpu", "12.0", (0, 12, 1), "gpu", "gpu", None),
        ("tpu", "", (0, 10, 2), "tpu", "tpu", None),
        ("cpu", "", (0, 10, 2), "xla", "xla", None),
    ],
)
def test_auto_follows_the_device_and_warns_once_of_a_fallback(
    monkeypatch, platform, capability, release, sampling, attention, reason
):
    kind = f"Mock {capability}"
    device = SimpleNamespace(platform=platform, compute_capability=capability, device_kind=kind)
    monkeypatch.setattr(jax, "devices", lambda: [device])
    monkeypatch.setattr(jax, "__version_info__", release)
    monkeypatch.setattr(verdicts, "problem", lambda *_: None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [verdicts.resolve("auto") for _ in range(3)] == [sampling] * 3
        assert verdicts.resolve("auto", "attention") == attention
    messages = [str(warning.message) for warning in caught]
    assert [kind in x and reason in x for x in messages] == [True] * bool(reason)


def test_64_bit_mode_changes_no_type_and_reaches_no_kernel():
    for op, values in small_cases():
        expected = jax.eval_shape(op, *values)
        with jax.enable_x64():
            assert jax.eval_shape(op, *values) == expected
            program = jax.jit(partial(op, implementation="tpu")).trace(*values)
            assert "@tpu_custom_call" in program.lower(lowering_platforms=("tpu",)).as_text()


def test_no_rows_and_no_drafts():
    key, path = jax.random.key(0), {"implementation": "tpu", "interpret": True}
    assert pk.filtered_probs(jnp.zeros((0, 5)), top_k=2, **path).shape == (0, 5)
    assert pk.top_k_top_p_sampling_from_logits(key, jnp.zeros((0, 5)), 2, 0.5).shape == (0,)
    tokens, accepted = pk.chain_speculative_sampling(
        key, jnp.zeros((2, 0, 5)), jnp.zeros((2, 0), int), jnp.eye(5)[:2, None], **path
    )
    assert (tokens.tolist(), accepted.tolist()) == ([[0], [1]], [0, 0])


def test_the_library_needs_only_jax():
    code = "import sys, pallas_kernels.gpu, pallas_kernels.tpu; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "pallas_kernels.ops" in loaded
    assert not {"jspec", "flax", "jaxtyping", "transformers"} & set(loaded)

"""float16 ends at 65,504. Beyond that, jspec gives the right answer or an error. Tiny weights."""

import shutil
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from jspec import LLM, JspecError, SamplingParams
from jspec.api.llm import engine_of
from jspec.cli.main import run
from jspec.families.checkpoint import Checkpoint
from jspec.layers.linear import Linear
from jspec.loading.device import for_this_device
from jspec.ops.matrices import Dense, Groups, Quantized, to_int8
from pallas_kernels.backends import warn_once
from tests import quantizers, tiny
from tests.helpers import model_logits, tiered, train_arguments

IDS = np.arange(3, 23)[None]
GREEDY = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
PROMPT = "<s>u#838</s><s>a"
HALF = {"dtype": "float16", "kernels": "xla", "max_num_seqs": 1}


def scale(folder, factors):
    """Multiply each tensor whose name holds a key of `factors`."""

    def change(tensors):
        for part, factor in factors.items():
            for name in [name for name in tensors if part in name]:
                tensors[name] = tensors[name] * np.float32(factor)

    tiny.edit_tensors(folder, change)


def logits(folder, dtype):
    return np.asarray(model_logits(Checkpoint.open(folder, dtype).load(), IDS))


def error(ours, exact):
    return np.std(ours - exact) / np.std(exact)


# The last layer's MLP then has inner values of about a million.
HUGE_MLP = {"2.mlp.up": 1e5, "2.post_attention": 10, "2.mlp.down": 1e-2}
# Every addition to the residual stream is a million times as large, but the embedding's.
HUGE_STREAM = {"v_proj": 1e2, "o_proj": 1e4, "up_proj": 1e2, "down_proj": 1e4}


@pytest.mark.wheel
@pytest.mark.parametrize("factors", [{}, HUGE_MLP, HUGE_STREAM, {"lm_head": 5e4}], ids=str)
def test_logits_stay_near_float32s_whatever_the_activations(model_copy, factors):
    scale(model_copy, {part: x / 2 for part, x in factors.items()})
    assert 1e-5 < error(logits(model_copy, "float16"), logits(model_copy, "float32")) < 3e-3


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("kind", ["plain", "int8", "4 bits"])
def test_a_product_takes_rows_of_any_size(kind, grouped):
    rng = np.random.default_rng(0)
    matrix = Dense(jnp.asarray(rng.normal(size=(8, 64)), jnp.float16))
    if kind == "int8":
        matrix = to_int8(matrix, 64)
    if kind == "4 bits":
        codes = jnp.asarray(rng.integers(256, size=(8, 32)), jnp.uint8)
        zeros = jnp.full((8, 2), 8, jnp.int8)
        matrix = Quantized(codes, jnp.ones((8, 2)) / 8, zeros, None, 64, 32, matrix.dtype)
    sizes = np.array([[1e-10], [1], [1e12]])
    x = rng.normal(size=(3, 64))

    @jax.jit
    def project(matrix, x):
        stack = jax.tree.map(lambda x: x[None], matrix)
        ours = (
            stack.project_groups(x, Groups(jnp.array([3]), 3)) if grouped else Linear([matrix])(x)
        )
        return ours, matrix.rows(jnp.arange(8))

    ours, weight = map(np.asarray, project(matrix, x * sizes))
    assert error(ours / sizes, x @ weight.T) < (0.02 if kind == "int8" else 1e-3)


def test_an_input_that_overflows_gives_nan_and_no_infinity():
    """An infinity would pass through a sigmoid, such as that of a shared expert's gate."""
    gate = Dense(jnp.ones((1, 2), jnp.float16))
    assert np.isnan(gate.project(jnp.array([[7e4, -6e4], [1, 1]]))).tolist() == [[True], [False]]


OVERFLOWS = {
    "queries": {"0.self_attn.q_proj": 5e4, "0.input_layernorm": 20},
    "keys": {"0.self_attn.k_proj": 5e4, "0.input_layernorm": 20},
    "values": {"0.self_attn.v_proj": 5e4, "0.input_layernorm": 20},
    "the last norm": {"model.norm": 1e6},
}


@pytest.mark.parametrize("what", OVERFLOWS)
def test_what_cannot_be_scaled_gives_no_finite_logit(model_copy, what):
    scale(model_copy, OVERFLOWS[what])
    assert np.isfinite(logits(model_copy, "float32")).all()
    assert np.isnan(logits(model_copy, "float16")).all()


def test_an_overflow_fails_its_request_and_names_the_way_out(model_copy):
    scale(model_copy, OVERFLOWS["values"])
    (result,) = LLM(model_copy, drafter=None, **HALF).generate("a", GREEDY)
    assert (result.finish_reason, result.token_ids) == ("error", [])
    assert 'dtype="float32"' in result.error


def test_a_head_drafts_from_features_beyond_the_range(model_copy, tmp_path):
    scale(model_copy, HUGE_STREAM)
    head = tiny.write_head(tmp_path / "head", range(tiny.VOCAB))

    def fused(dtype):
        llm = LLM(model_copy, drafter=head, **HALF | {"dtype": dtype})
        features = 1e7 * np.random.default_rng(0).normal(size=(3, 1, 4, tiny.HIDDEN))
        return np.asarray(jax.jit(lambda x: x.fuse(features))(engine_of(llm).models.drafter.head))

    assert 1e-5 < error(fused("float16"), fused("float32")) < 1e-3


@pytest.mark.slow
def test_drafts_are_accepted_and_change_no_id(model, trained_head, llm_with):
    llm = LLM(model, drafter=trained_head, num_draft_tokens=3, **HALF)
    assert "in float16" in repr(llm)
    ours, exact = (x.generate(PROMPT, GREEDY)[0] for x in (llm, llm_with("eagle3")))
    assert ours.token_ids == exact.token_ids
    assert ours.stats.num_accepted_tokens >= 0.9 * exact.stats.num_accepted_tokens > 5


def test_a_weight_that_does_not_fit_is_refused(model, model_copy):
    name = "model.layers.1.mlp.down_proj.weight"
    scale(model_copy, {name: 1e6})
    with pytest.raises(JspecError, match=f"{name}.* too large for float16"):
        LLM(model_copy, **HALF)
    llm = LLM(model, drafter=None, **HALF)
    with pytest.raises(JspecError, match=f"{name}.* too large for float16"):
        llm.update_weights({name: load_file(model_copy / "model.safetensors")[name]})


@pytest.mark.oracle
@pytest.mark.parametrize("scheme", tiered(["gptq", "fp8 block", "w8a16 asymmetric"], slow=["gptq"]))
def test_quantized_weights_run_unless_their_scales_are_too_large(model, tmp_path, scheme):
    folder, twin = quantizers.quantize(model, tmp_path / "small", scheme)
    assert error(logits(folder, "float16"), logits(twin, "float32")) < 3e-3
    large = shutil.copytree(model, tmp_path / "source")
    scale(large, {"1.mlp.down": 3e5})
    folder, _ = quantizers.quantize(large, tmp_path / "large", scheme)
    with pytest.raises(JspecError, match=r"scales of model.layers.1.mlp.down_proj .* float16"):
        Checkpoint.open(folder, "float16").load()


def test_int8_keeps_the_scale_of_a_small_row_of_odd_length():
    weight = jnp.asarray([[1e-4, -2e-4, 3e-4]], jnp.float16)
    np.testing.assert_allclose(to_int8(Dense(weight), 3).rows(jnp.array([0])), weight, atol=1.3e-6)


def on(monkeypatch, platform, capability=""):
    device = SimpleNamespace(platform=platform, compute_capability=capability)
    monkeypatch.setattr(jax, "devices", lambda: [device])


@pytest.mark.parametrize(
    ("platform", "capability", "stored", "asked", "expected"),
    [
        ("gpu", "7.0", "float16", "auto", "float16"),
        ("gpu", "7.5", "bfloat16", "auto", "float16"),
        ("gpu", "7.5", "float32", "auto", "float32"),
        ("gpu", "7.5", "bfloat16", "bfloat16", "bfloat16"),
        ("gpu", "8.0", "float16", "auto", "bfloat16"),
        ("gpu", "12.0", "float32", "float16", "float16"),
        ("gpu", "gfx90a", "bfloat16", "auto", "bfloat16"),
        ("tpu", "", "float16", "auto", "bfloat16"),
        ("cpu", "", "float16", "auto", "bfloat16"),
    ],
)
def test_auto_means_float16_only_before_ampere(
    model_copy, monkeypatch, platform, capability, stored, asked, expected
):
    tiny.edit_config(model_copy, dtype=stored)
    on(monkeypatch, platform, capability)
    checkpoint, kernels = for_this_device(Checkpoint.open(model_copy, asked), asked, "auto")
    assert (checkpoint.dtype, kernels) == (expected, "auto")


def test_the_cpu_kernels_and_a_tpu_take_no_float16(model, monkeypatch):
    warn_once.cache_clear()
    with pytest.warns(UserWarning, match="do not take float16; using XLA"):
        assert "xla kernels" in repr(LLM(model, drafter=None, dtype="float16"))
    with pytest.raises(JspecError, match="do not take float16"):
        LLM(model, dtype="float16", kernels="cpu")
    on(monkeypatch, "tpu")
    with pytest.raises(JspecError, match="TPU"):
        LLM(model, dtype="float16")


@pytest.mark.slow
def test_a_head_learns_from_a_model_in_float16(model, prompts_file, tmp_path, llm_with):
    flags = ["--dtype", "float16", "--kernels", "xla"]
    assert run([*train_arguments(model, prompts_file, tmp_path), *flags]) == 0
    llm = LLM(model, drafter=tmp_path, num_draft_tokens=3, max_num_seqs=4)
    ours, usual = (x.generate(PROMPT, GREEDY)[0].stats for x in (llm, llm_with("eagle3")))
    assert ours.num_accepted_tokens >= 0.7 * usual.num_accepted_tokens > 5

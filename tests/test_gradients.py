"""One model for sampling and for training, against torch's autograd. Tiny random weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec import LLM, JspecError, SamplingParams, functional
from jspec.ops.packed import is_matrix
from tests import quantizers, tiny
from tests.families.configs import CONFIGS, FIRSTS, save_with_transformers
from tests.helpers import compilations, tiered, transformers_model

RANDOM = np.random.default_rng(0)
# Attention, logits and recurrence all take chunks. torch gives the padding id 0 no gradient.
IDS = RANDOM.integers(1, 256, size=(3, 300))
LENGTHS = np.array([300, 70, 1])
FACTORS = RANDOM.normal(size=(3, 299)).astype("f4")
LIVE = np.arange(1, 300) < LENGTHS[:, None]
PADDED = np.where(np.arange(300) < LENGTHS[:, None], IDS, -1)
UP = "model.layers.0.mlp.up_proj.weight"


@jax.jit
@jax.grad
def gradients(arrays, weights):
    return (FACTORS * functional.logprobs(weights, arrays, PADDED, LENGTHS)).sum()


def torch_gradients(folder):
    import torch

    model = transformers_model(folder).requires_grad_(True)
    ids = torch.tensor(IDS)
    scores = model(ids).logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
    (scores * torch.tensor(FACTORS * LIVE)).sum().backward()
    return dict(model.named_parameters())


def assert_close(ours, theirs, tolerance=1e-3):
    assert np.abs(theirs).max() > 0
    assert np.abs(np.asarray(ours, "f4") - theirs).max() < tolerance * np.abs(theirs).max()


@pytest.mark.oracle
@pytest.mark.parametrize(
    "family",
    tiered(CONFIGS, quick=["llama 3"], slow=["gemma 4", "gpt-oss", FIRSTS["qwen3_5"]]),
)
def test_arrays_and_gradients_are_torchs_and_a_saved_model_loads_in_both(tmp_path, family):
    import torch

    save_with_transformers(tmp_path, family)
    tiny.write_tokenizer(tmp_path)
    llm = LLM(tmp_path, drafter=None)
    arrays = functional.get_arrays(llm)
    ours = gradients(arrays, functional.get_weights(llm))
    theirs = torch_gradients(tmp_path)
    assert all("correction_bias" in name or "scalar" in name for name in arrays.keys() ^ theirs)
    for name, parameter in theirs.items():
        np.testing.assert_allclose(arrays[name], parameter.detach(), atol=1e-6)
        if parameter.grad is None:  # of a vision tower
            assert not ours[name].any()
        else:
            assert_close(ours[name], parameter.grad.numpy())

    new = {name: x + 0.05 * RANDOM.normal(size=x.shape).astype("f4") for name, x in arrays.items()}
    short = (IDS[:1, :20], [20])
    logits, hidden = functional.forward(functional.get_weights(llm), new, *short)
    llm.update_weights(new)
    llm.save_pretrained(saved := tmp_path / "saved")
    expected = transformers_model(saved)(torch.tensor(short[0]), output_hidden_states=True)
    np.testing.assert_allclose(logits, expected.logits, atol=2e-4)
    np.testing.assert_allclose(hidden, expected.hidden_states[-1], atol=2e-4)
    again = functional.get_arrays(LLM(saved, drafter=None))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-6), again, new)


@pytest.mark.oracle
@pytest.mark.parametrize(
    "kind", tiered(["int8", "int4", "fp8 block"], quick=["int4"], slow=["int8", "fp8 block"])
)
def test_gradients_pass_through_frozen_quantized_matrices(model, tmp_path, kind):
    if " " in kind:
        llm = LLM(quantizers.quantize(model, tmp_path / "q", kind)[0], dtype="float32")
    else:
        llm = LLM(model, quantization=kind)
    llm.save_pretrained(tmp_path / "plain")
    theirs = torch_gradients(tmp_path / "plain")
    arrays = functional.get_arrays(llm, r"layers\.0\..*(k_proj|norm)")
    ours = gradients(arrays, functional.get_weights(llm))
    assert len(ours) == 3
    for name, gradient in ours.items():
        assert_close(gradient, theirs[name].grad.numpy())


@pytest.mark.oracle
@pytest.mark.parametrize("dtype", tiered(["bfloat16", "float16"], slow=["bfloat16"]))
def test_one_expert_is_trained_and_updated_in_16_bits(tmp_path, dtype):
    save_with_transformers(tmp_path, "qwen3 experts", num_experts_per_tok=8)
    tiny.write_tokenizer(tmp_path)
    llm = LLM(tmp_path, drafter=None, dtype=dtype)
    fused = "model.layers.0.mlp.experts.gate_up_proj"
    theirs = torch_gradients(tmp_path)[fused]
    one = {"model.layers.0.mlp.experts.5.up_proj.weight": theirs.detach().numpy()[5, 16:]}
    (ours,) = gradients(one, functional.get_weights(llm)).values()
    assert_close(ours, theirs.grad.numpy()[5, 16:], 0.1)
    expected = functional.get_arrays(llm)[fused].at[5, 16:].set(0)
    llm.update_weights(jax.tree.map(np.zeros_like, one))
    np.testing.assert_array_equal(functional.get_arrays(llm)[fused], expected)


def test_no_array_is_as_large_as_all_the_logits_or_scores(model_copy):
    tiny.edit_config(model_copy, max_position_embeddings=8192)
    llm = LLM(model_copy, drafter=None, max_model_len=64)
    ids = np.zeros((1, 8192), int)

    def total(arrays, weights):
        return functional.logprobs(weights, arrays, ids, [8192]).sum()

    traced = jax.jit(jax.grad(total)).lower(functional.get_arrays(llm), functional.get_weights(llm))
    text = traced.as_text()
    assert "256x8192xf32" in text and f"256x{tiny.VOCAB}xf32" in text
    large = ["8192x8192x", *(f"{rows}x{tiny.VOCAB}x" for rows in (8191, 8192, "32x256"))]
    assert [shape for shape in large if shape in text] == []


def sample(weights, key, temperature, top_k=0):
    params = SamplingParams(temperature=temperature, top_k=top_k, max_tokens=12, ignore_eos=True)
    state = functional.make_state(weights, params, batch_size=2, max_prompt_length=4)
    state = functional.prefill(weights, state, IDS[:2, :4], np.array([4, 4]), key)
    state = jax.lax.fori_loop(0, 12, lambda _, x: functional.run_round(weights, x), state)
    return functional.read(state)


@pytest.mark.wheel
@pytest.mark.parametrize("drafter", tiered(["eagle3", "ngram"], quick=["eagle3"], slow=["ngram"]))
def test_sampling_scoring_and_a_step_are_one_program(llm_with, drafter):
    @jax.jit
    def step(weights, arrays, key, temperature, top_k):
        rollouts = sample(weights, key, temperature, top_k)
        ids = jnp.concatenate([IDS[:2, :4], rollouts.token_ids], axis=1)

        def score(arrays):
            scores = functional.logprobs(weights, arrays, ids, 4 + rollouts.lengths)[:, 3:]
            return scores.sum(), scores

        slopes, scores = jax.grad(score, has_aux=True)(arrays)
        arrays = jax.tree.map(lambda x, slope: x + 0.02 * slope, arrays, slopes)
        return functional.update_weights(weights, arrays), arrays, rollouts, scores

    llm = llm_with(drafter)
    first, key = functional.get_weights(llm), jax.random.key(0)
    weights, arrays, *_ = step(first, functional.get_arrays(llm), key, 1.0, 0)
    with compilations() as events:
        newer, last, rollouts, scores = step(weights, arrays, key, 0.5, 7)
        greedy, single, refused = (
            step(weights, arrays, key, *x)[2] for x in [(0.0, 0), (1.0, 1), (-1.0, 0)]
        )
    assert events == []
    np.testing.assert_allclose(rollouts.logprobs, scores, atol=1e-4)
    assert greedy.token_ids.tolist() == single.token_ids.tolist() != rollouts.token_ids.tolist()
    assert refused.failed.all() and not rollouts.failed.any()
    outside = functional.update_weights(first, last)
    jax.tree.map(np.testing.assert_array_equal, newer, outside)
    pairs = zip(*(jax.tree.leaves(x._models, is_matrix) for x in (first, newer)), strict=True)
    changed = [not np.array_equal(*(jax.tree.leaves(y)[0] for y in x)) for x in pairs]
    assert sum(changed) == 3 + 6 * tiny.LAYERS + 2 * (drafter == "eagle3")


def test_a_bad_traced_row_gives_nan_and_leaves_the_others(llm_with):
    weights = functional.get_weights(llm_with(None))
    ids = jnp.array([[1, 2, 999], [1, 2, 999], [1, 2, 3]])
    scores = functional.logprobs(weights, {}, ids, jnp.array([2, 3, 4]))
    assert scores[0, 0] < 0 == scores[0, 1] and np.isnan(scores[1:]).all()


def test_misuse_names_the_cure(llm_with):
    llm = llm_with(None)
    weights, arrays = functional.get_weights(llm), functional.get_arrays(llm, UP)

    def sampled(arrays):
        return sample(functional.update_weights(weights, arrays), jax.random.key(0), 1.0).logprobs

    def in_python(temperature):
        llm.generate("a", SamplingParams(temperature=temperature))

    sizes = {"batch_size": 1, "max_prompt_length": 4}
    for call, message in [
        (lambda: functional.make_state(llm, SamplingParams(), **sizes), r"get_weights\(llm\)"),
        (lambda: functional.logprobs(llm, arrays, IDS, LENGTHS), r"get_weights\(llm\)"),
        (lambda: functional.run_round(weights, None), "make_state"),
        (lambda: functional.get_arrays(weights), "jspec.LLM"),
        (lambda: functional.get_arrays(llm, "lora"), "matches 'lora'"),
        (lambda: functional.logprobs(weights, None, IDS, LENGTHS), "must map names"),
        (lambda: functional.logprobs(weights, arrays, IDS[0], LENGTHS), r"\[B, T\]"),
        (lambda: functional.logprobs(weights, arrays, [[1], [1, 2]], [1, 2]), "one length"),
        (lambda: functional.logprobs(weights, arrays, IDS, LENGTHS + 1), "Each of lengths"),
        (lambda: functional.forward(weights, arrays, [[1, 300]], [2]), "Each token id"),
        (lambda: llm.update_weights(None), "must map names"),
        (lambda: llm.update_weights({}), "at least one"),
        (lambda: jax.jit(llm.update_weights)(arrays), "functional.update_weights"),
        (lambda: jax.grad(lambda x: sampled(x).sum())(arrays), "functional.logprobs"),
        (lambda: jax.jit(in_python)(0.5), "jspec.functional"),
    ]:
        with pytest.raises(JspecError, match=message):
            call()

"""The functional API inside a user's own `jit` and `scan`, on tiny random weights."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from jspec import LLM, JspecError, SamplingParams, functional
from jspec.api.llm import engine_of
from tests import tiny
from tests.helpers import compilations, draft_logits, transformers_model

PROMPTS = [list(range(256)) + [7] * 40, [5, 6, 7], [9], [300]]  # The last is past the vocabulary.
LENGTHS = np.array(list(map(len, PROMPTS)))
IDS = np.array([prompt + [-1] * (LENGTHS.max() - len(prompt)) for prompt in PROMPTS])
OPTIONS = {"temperature": 0.7, "repetition_penalty": 1.3, "min_tokens": 5, "max_tokens": 20}
PARAMS = SamplingParams(**OPTIONS, logit_bias={tiny.END: 4.0})


@jax.jit
def sample(weights, key):
    state = functional.make_state(weights, PARAMS, batch_size=4, max_prompt_length=300)
    state = functional.prefill(weights, state, IDS, LENGTHS, key)
    state, _ = jax.lax.scan(lambda x, _: (functional.run_round(weights, x), None), state, length=20)
    return functional.read(state)


@pytest.fixture(scope="module")
def weights(llm_with):
    return functional.get_weights(llm_with("tree"))


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("other"), seed=1)


@pytest.mark.wheel
def test_rows_are_what_generate_gives_for_the_same_key(weights, llm_with):
    key = jax.random.key(3)
    rollouts = jax.device_get(sample(weights, key))
    params = SamplingParams(**vars(PARAMS) | {"seed": key, "n": 3, "logprobs": 0})
    results = llm_with(None).generate(PROMPTS[:3], params)[::4]  # choice `i` of prompt `i`
    for row, result in enumerate(results):
        padding = 20 - len(result.token_ids)
        assert rollouts.token_ids[row].tolist() == result.token_ids + [-1] * padding
        values = [x.logprob for x in result.logprobs] + [0] * padding
        np.testing.assert_allclose(rollouts.logprobs[row], values, atol=1e-4)
    assert rollouts.lengths.tolist() == [*(len(x.token_ids) for x in results), 0]
    assert (rollouts.finished.all(), rollouts.failed.tolist()) == (True, [False] * 3 + [True])
    assert 5 < rollouts.lengths[:3].min() < 20


@pytest.mark.oracle
def test_new_weights_compile_nothing_and_score_as_transformers_does(weights, other):
    import torch

    reference, key = transformers_model(other), jax.random.key(0)
    before = sample(weights, key)
    arrays = {name: jnp.asarray(x.numpy()) for name, x in reference.state_dict().items()}
    new = functional.update_weights(weights, arrays)
    with compilations() as events:
        after, again = sample(new, key), sample(weights, key)
    assert events == []
    np.testing.assert_array_equal(again.token_ids, before.token_ids)
    tokens = after.token_ids[1, : after.lengths[1]].tolist()
    scores = reference(torch.tensor([PROMPTS[1] + tokens])).logits[0, 2:-1].log_softmax(-1)
    expected = scores[range(len(tokens)), tokens]
    np.testing.assert_allclose(after.logprobs[1, : len(tokens)], expected, atol=1e-4)


@pytest.mark.filterwarnings("ignore:The head in")
def test_the_drafter_borrows_from_the_new_weights(weights, other, trained_head):
    arrays = load_file(other / "model.safetensors")
    committed = {name: jax.device_put(2 * x, jax.devices()[0]) for name, x in arrays.items()}
    between = functional.update_weights(weights, committed)
    assert not any(x.committed for x in jax.tree.leaves(between))
    new = functional.update_weights(between, arrays)
    ids = np.arange(12)[None]
    expected = draft_logits(engine_of(LLM(other, drafter=trained_head)).models, ids, 10)
    models = new._model.structure.unflatten(new._leaves)
    np.testing.assert_array_equal(draft_logits(models, ids, 10), expected)


def test_a_tied_and_quantized_model_takes_a_state_dict(model, tmp_path):
    tied = shutil.copytree(model, tmp_path / "tied")
    tiny.edit_config(tied, tie_word_embeddings=True)
    tiny.edit_tensors(tied, lambda tensors: tensors.pop("lm_head.weight"))
    old = functional.get_weights(LLM(tied, quantization="int8"))
    arrays = load_file(model / "model.safetensors")
    with pytest.raises(JspecError, match="the two differ"):
        functional.update_weights(old, arrays)
    arrays["lm_head.weight"] = arrays["model.embed_tokens.weight"].copy()
    jax.tree.map(np.testing.assert_array_equal, functional.update_weights(old, arrays), old)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.update({"model.norm.weight": np.ones(3)}), r"has shape \(3,\)"),
        (lambda x: x.update({"value_head.weight": np.ones(3)}), "value_head"),
        (lambda x: x.update({"model.norm.weight": [1.0]}), "JAX or NumPy array"),
    ],
)
def test_wrong_arrays_are_named(weights, model, change, message):
    change(arrays := load_file(model / "model.safetensors"))
    with pytest.raises(JspecError, match=message):
        functional.update_weights(weights, arrays)


@pytest.mark.parametrize(
    "setting",
    [
        {"seed": 0},
        {"stop": "a"},
        {"n": 2},
        {"logprobs": 0},
        {"prompt_logprobs": 1},
        {"max_tokens": 2000},
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(weights, setting):
    with pytest.raises(JspecError, match=next(iter(setting))):
        functional.make_state(weights, SamplingParams(**setting), batch_size=1, max_prompt_length=4)


def test_prompts_of_the_wrong_shape_are_refused(weights):
    state = functional.make_state(weights, PARAMS, batch_size=4, max_prompt_length=8)
    with pytest.raises(JspecError, match="at most 8"):
        functional.prefill(weights, state, IDS, LENGTHS, jax.random.key(0))

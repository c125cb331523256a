"""The round's output against transformers, on tiny random weights."""

import copy
import dataclasses

import jax
import numpy as np
import pytest

from jspec import LLM, SamplingParams
from jspec.decoding import keys
from jspec.decoding.keys import Purpose
from jspec.drafters.copy_first import CopyFirstDrafter
from tests import tiny
from tests.helpers import chi_square_p, exact_law, sample_outputs, transformers_model

# Every pair of the 5 tokens occurs, so the n-gram drafter always has a match.
PROMPT = [0, 0, 1, 0, 2, 0, 3, 0, 4, 1, 1, 2, 1, 3, 1, 4, 2, 2, 3, 2, 4, 3, 3, 4, 4, 0]
FILTERED = SamplingParams(temperature=1.6, top_k=4, top_p=0.9, max_tokens=5)
PLAIN = SamplingParams(temperature=1.0, max_tokens=4)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A model of 5 tokens, whose whole law can be listed, and a head that knows only 3."""
    model = tiny.write_model(tmp_path_factory.mktemp("small"), vocab=5)
    return model, tiny.write_head(tmp_path_factory.mktemp("small-head"), [0, 2, 3], vocab=5)


def p_value(small, drafter, params):
    model, head = small
    chosen = head if drafter in ("eagle3", "copy first") else drafter
    llm = LLM(model, drafter=chosen, num_draft_tokens=3 if drafter else 0)
    if drafter == "copy first":
        llm._models = llm._models._replace(drafter=CopyFirstDrafter(llm._models.drafter))
    counts, accepted = sample_outputs(llm, PROMPT, params, rows=20_000)
    assert accepted > 5_000 or drafter is None
    return chi_square_p(counts, exact_law(transformers_model(model), PROMPT, params))


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("drafter", "params"),
    [
        *((drafter, FILTERED) for drafter in (None, "ngram", "eagle3")),
        *((drafter, PLAIN) for drafter in ("eagle3", "copy first")),
    ],
)
def test_the_joint_law_is_the_verifiers(small, drafter, params):
    assert p_value(small, drafter, params) > 1e-3


@pytest.mark.oracle
def test_the_same_test_fails_when_the_residual_reuses_the_drafts_noise(small, monkeypatch):
    derive = keys.derive

    def shared(seeds, length, purpose, slot=0):
        return derive(
            seeds, length, Purpose.DRAFT if purpose == Purpose.RESIDUAL else purpose, slot
        )

    monkeypatch.setattr(keys, "derive", shared)
    assert p_value(small, "eagle3", PLAIN) < 1e-6


def test_no_key_serves_twice():
    seeds = np.array([keys.request_seed(seed) for seed in (0, 1, 2**32, -1)])
    derived = [
        jax.random.key_data(keys.derive(seeds, np.full(4, length), purpose, slot))
        for length in range(4)
        for purpose in Purpose
        for slot in range(4)
    ]
    assert len(np.unique(np.concatenate(derived), axis=0)) == 4 * len(derived)


@pytest.mark.oracle
@pytest.mark.parametrize("drafter", [None, "ngram", "eagle3"])
def test_greedy_ids_and_logprobs_match_transformers(model, llm_with, drafter):
    import torch

    rng = np.random.default_rng(0)
    prompts = [rng.integers(256, size=size).tolist() for size in (1, 2, 65, 66, 330)]
    params = SamplingParams(temperature=0, max_tokens=60, logprobs=3, ignore_eos=True)
    results = llm_with(drafter).generate(prompts, params)
    reference = transformers_model(model)
    for prompt, result in zip(prompts, results, strict=True):
        logits = reference(torch.tensor([prompt + result.token_ids])).logits[
            0, len(prompt) - 1 : -1
        ]
        values, ids = logits.log_softmax(-1).topk(3)
        assert result.token_ids == ids[:, 0].tolist()
        assert [[top.token_id for top in x.top] for x in result.logprobs] == ids.tolist()
        tops = [[top.logprob for top in x.top] for x in result.logprobs]
        np.testing.assert_allclose(tops, values, atol=1e-4)
        np.testing.assert_allclose([x.logprob for x in result.logprobs], values[:, 0], atol=1e-4)
    assert drafter is None or sum(result.stats.num_accepted_tokens for result in results) > 30


@pytest.mark.oracle
def test_sampled_tokens_report_logprobs_from_before_temperature_and_filters(model, llm_with):
    import torch

    params = SamplingParams(temperature=0.5, top_k=3, max_tokens=60, logprobs=0, seed=0)
    result = llm_with("eagle3").generate([5, 6], params)[0]
    logits = transformers_model(model)(torch.tensor([[5, 6, *result.token_ids]])).logits[0, 1:-1]
    expected = logits.log_softmax(-1)[range(len(logits)), result.token_ids]
    np.testing.assert_allclose([x.logprob for x in result.logprobs], expected, atol=1e-4)
    assert 0 < result.stats.num_accepted_tokens < result.stats.num_draft_tokens


@pytest.mark.parametrize("kernels", ["tpu", "gpu"])
def test_interpreted_kernels_generate_the_same_seeded_tokens(llm_with, kernels):
    llm = llm_with("eagle3", kernels="xla")
    interpreted = copy.copy(llm)
    interpreted._plan = dataclasses.replace(llm._plan, kernels=kernels, interpret=True)
    params = [
        SamplingParams(temperature=0.6, top_k=20, top_p=0.9, max_tokens=12, seed=1),
        SamplingParams(temperature=0, max_tokens=12),
    ]
    expected, results = (x.generate(["abc", "de"], params) for x in (llm, interpreted))
    assert [x.token_ids for x in results] == [x.token_ids for x in expected]
    assert results[0].stats.num_accepted_tokens == expected[0].stats.num_accepted_tokens > 0

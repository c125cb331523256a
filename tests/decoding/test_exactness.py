"""The round's ids and logprobs against transformers, on tiny random weights."""

import dataclasses
import itertools

import numpy as np
import pytest
from oracles.reference import processors

from jspec import SamplingParams
from jspec.api.llm import engine_of
from tests import tiny
from tests.helpers import tiered, transformers_model, variant, with_tree

EVERY_SETTING = {
    "logit_bias": {3: 2.0, 40: -1.5, 72: float("-inf"), 100: 4.0},
    "repetition_penalty": 1.2,
    "presence_penalty": -0.4,
    "frequency_penalty": 0.15,
    "stop_token_ids": [100],
    "min_tokens": 40,
    "max_tokens": 60,
    "ignore_eos": True,
}


def processed_scores(model, result, params):
    """Return transformers' scores at each position of an output."""
    import torch

    prompt = result.prompt_token_ids
    ids, process = torch.tensor([prompt + result.token_ids]), processors(prompt, params, [tiny.END])
    logits = transformers_model(model)(ids).logits
    ends = range(len(prompt), ids.shape[1])
    return torch.cat([process(ids[:, :end], logits[:, end - 1]) for end in ends])


@pytest.mark.oracle
@pytest.mark.parametrize(
    "drafter", [None, "ngram", "eagle3", pytest.param("tree", marks=pytest.mark.slow)]
)
def test_every_setting_holds_at_every_position_of_a_round(model, llm_with, drafter, monkeypatch):
    monkeypatch.setattr("jspec.drafters.growth.LEAST_CHANCE", 0.0)  # so that every tree is deep
    llm = with_tree(llm_with(drafter), 24, 3, 3) if drafter == "tree" else llm_with(drafter)
    shared = EVERY_SETTING | {"logprobs": 2, "logprobs_mode": "processed"}
    greedy = SamplingParams(temperature=0, **shared)
    sampled = SamplingParams(temperature=0.4, min_p=0.02, top_k=30, top_p=0.9, seed=0, **shared)
    prompts = ["<s>u#838</s><s>a", "abab"] * 2
    results = llm.generate(prompts, [greedy, greedy, sampled, sampled])
    for result in results[:2]:
        assert result.token_ids == processed_scores(model, result, greedy).argmax(-1).tolist()
        assert {x.logprob for x in result.logprobs} == {0.0}
    for result in results[2:]:
        expected = processed_scores(model, result, sampled).log_softmax(-1)
        chosen = expected[range(len(expected)), result.token_ids]
        np.testing.assert_allclose([x.logprob for x in result.logprobs], chosen, atol=2e-4)
        tops = [[top.logprob for top in x.top] for x in result.logprobs]
        np.testing.assert_allclose(tops, expected.topk(2).values, atol=2e-4)
    assert all(len(x.token_ids) > 40 and x.finish_reason == "stop" for x in results)
    if drafter in ("eagle3", "tree"):
        assert sum(x.stats.num_accepted_by_position[-1] for x in results) > 0


@pytest.mark.oracle
@pytest.mark.slow
def test_prompt_logprobs_match_transformers_across_chunks(model, llm_with):
    import torch

    llm, rng = llm_with("eagle3"), np.random.default_rng(0)
    prompts = [rng.integers(256, size=size).tolist() for size in (1, 2, 65, 330)]
    params = SamplingParams(temperature=0.5, top_k=2, max_tokens=9, prompt_logprobs=2, seed=0)
    results = llm.generate(prompts, params)
    for prompt, result in zip(prompts, results, strict=True):
        expected = transformers_model(model)(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
        first, *records = result.prompt_logprobs
        assert (first, result.logprobs) == (None, None)
        assert [x.token_id for x in records] == prompt[1:]
        chosen = expected[list(range(len(expected))), prompt[1:]]
        np.testing.assert_allclose([x.logprob for x in records], chosen, atol=1e-4)
        assert [[top.token_id for top in x.top] for x in records] == expected.topk(2)[1].tolist()
    first, *later = llm.stream(prompts[2], params)
    assert first.prompt_logprobs == results[2].prompt_logprobs
    assert {chunk.prompt_logprobs for chunk in later} == {None}


@pytest.mark.slow
def test_under_the_coupled_rule_a_seed_fixes_the_text_for_every_drafter(llm_with):
    params = [SamplingParams(temperature=0.4, top_p=0.95, seed=i, **EVERY_SETTING) for i in (1, 2)]
    plain, *drafted = (
        llm_with(drafter, verification="coupled").generate(["abab", "abab"], params)
        for drafter in (None, "ngram", "eagle3", "tree")
    )
    assert plain[0].token_ids != plain[1].token_ids
    for results in drafted:
        assert [x.token_ids for x in results] == [x.token_ids for x in plain]
    assert sum(x.stats.num_accepted_tokens for x in drafted[-1]) > 10


@pytest.mark.oracle
@pytest.mark.parametrize("drafter", [None, "ngram", "eagle3", "tree"])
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


@pytest.mark.parametrize(
    ("kernels", "rule"),
    tiered(
        itertools.product(["tpu", "gpu"], ["auto", "coupled"]),
        slow=[("tpu", "auto"), ("gpu", "coupled")],
    ),
)
def test_interpreted_kernels_generate_the_same_seeded_tokens(llm_with, kernels, rule):
    llm = llm_with("eagle3", kernels="xla", verification=rule)
    llm = with_tree(llm) if rule == "coupled" else llm
    interpreted = variant(
        llm, plans=[dataclasses.replace(engine_of(llm).plan, kernels=kernels, interpret=True)]
    )
    params = [
        SamplingParams(temperature=0.6, top_k=20, top_p=0.9, max_tokens=12, seed=1),
        SamplingParams(temperature=0, max_tokens=12),
    ]
    expected, results = (x.generate(["abc", "de"], params) for x in (llm, interpreted))
    assert [x.token_ids for x in results] == [x.token_ids for x in expected]
    assert results[0].stats.num_accepted_tokens == expected[0].stats.num_accepted_tokens > 0

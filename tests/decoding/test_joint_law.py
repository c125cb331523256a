"""Whole sampled outputs from the jitted round against transformers, on tiny random weights."""

import functools
import itertools

import jax
import numpy as np
import pytest

from jspec import LLM, SamplingParams
from jspec.decoding import keys
from jspec.drafters.copy_first import CopyFirstDrafter
from jspec.drafters.eagle import EagleDrafter
from tests import tiny
from tests.decoding import faults
from tests.helpers import (
    chi_square_p,
    exact_law,
    sample_outputs,
    slow_but,
    transformers_model,
    with_tree,
)

pytestmark = pytest.mark.optimised
# Every pair of the 5 tokens occurs, so the n-gram drafter always has a match.
PROMPT = [0, 0, 1, 0, 2, 0, 3, 0, 4, 1, 1, 2, 1, 3, 1, 4, 2, 2, 3, 2, 4, 3, 3, 4, 4, 0]
PARAMS = SamplingParams(
    temperature=1.6,
    min_p=0.05,
    top_k=4,
    top_p=0.95,
    logit_bias={1: -0.4, 2: 0.3},
    repetition_penalty=1.2,
    presence_penalty=0.3,
    frequency_penalty=0.2,
    stop_token_ids=[4],
    min_tokens=3,
    max_tokens=5,
)
ROWS = 20_000
PASSES, FAILS = 1e-3, 1e-6


@pytest.fixture(scope="module")
def p_value(tmp_path_factory):
    """Test a model of 5 tokens, whose whole law can be listed. Its head knows only 4."""
    model = tiny.write_model(tmp_path_factory.mktemp("small"), vocab=5)
    head = tiny.write_head(tmp_path_factory.mktemp("small-head"), [0, 2, 3, 4], vocab=5)
    folders = {
        "eagle3": head,
        "copy first": head,
        "eagle1": tiny.write_eagle1(tmp_path_factory.mktemp("small-eagle1"), vocab=5),
        "model": tiny.write_model(tmp_path_factory.mktemp("smaller"), vocab=5, seed=1),
    }
    law = functools.cache(lambda: exact_law(transformers_model(model), PROMPT, PARAMS))

    def test(drafter, rule):
        chosen = folders.get(drafter, drafter)
        named = "coupled" if rule == "tree" else rule
        llm = LLM(model, drafter=chosen, num_draft_tokens=3 if drafter else 0, verification=named)
        llm = with_tree(llm) if rule == "tree" else llm
        if drafter == "copy first":
            llm._models = llm._models._replace(drafter=CopyFirstDrafter(llm._models.drafter))
        counts, accepted = sample_outputs(llm, PROMPT, PARAMS, ROWS, spare=2)
        assert accepted > ROWS / 4 or drafter is None
        p = chi_square_p(counts, law())
        print(f"p = {p:.2g} over {len(law())} outputs, with {accepted} drafts accepted")
        return p

    return test


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("drafter", "rule"),
    slow_but(
        [("eagle3", "block"), ("copy first", "tree")],
        [
            *itertools.product([None], ["auto", "coupled"]),
            *itertools.product(
                ["ngram", "eagle1", "eagle3", "copy first", "model"],
                ["block", "token", "coupled", "tree"],
            ),
        ],
    ),
)
def test_the_joint_law_is_the_verifiers(p_value, drafter, rule):
    assert p_value(drafter, rule) > PASSES


@pytest.mark.oracle
@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "rule"),
    [
        ("residual_reuses_the_uniform", "token"),
        ("residual_reuses_the_uniform", "block"),
        ("residual_reuses_the_drafts_noise", "block"),
        ("keyed_by_position", "block"),
    ],
)
def test_that_test_fails_when_noise_is_shared(p_value, monkeypatch, fault, rule):
    monkeypatch.setattr(keys, "derive", getattr(faults, fault))
    assert p_value("eagle3", rule) < FAILS


@pytest.mark.oracle
@pytest.mark.slow
def test_that_test_fails_when_an_argmax_draft_is_treated_as_sampled(p_value, monkeypatch):
    monkeypatch.setattr(EagleDrafter, "propose", faults.argmax_drafts(reported_as_sampled=False))
    assert p_value("eagle3", "block") > PASSES
    monkeypatch.setattr(EagleDrafter, "propose", faults.argmax_drafts(reported_as_sampled=True))
    assert p_value("eagle3", "block") < FAILS


def test_the_first_fault_really_reuses_the_uniform(monkeypatch):
    monkeypatch.setattr(keys, "derive", faults.residual_reuses_the_uniform)
    seeds = np.array([keys.request_seed(seed) for seed in range(8)])
    random = keys.for_round(seeds, np.full(8, 5), 3, 5)
    uniforms = np.exp(-1 / random.draw(-1).lanes[:, 0])
    np.testing.assert_allclose(uniforms, random.uniforms[:, 0], rtol=1e-5)


def test_no_key_serves_twice():
    seeds = [keys.request_seed(seed, choice) for seed in (0, 1, 2**32, -1) for choice in (0, 1)]
    positions, purposes, slots = np.indices((4, len(keys.Purpose), 4)).reshape(3, -1)
    derived = keys.derive(np.array(seeds), np.tile(positions, (len(seeds), 1)), purposes, slots)
    assert len(np.unique(jax.random.key_data(derived.ravel()), axis=0)) == derived.size

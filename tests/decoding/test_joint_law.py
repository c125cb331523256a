"""Whole sampled outputs from the jitted round against transformers, on tiny random weights."""

import itertools

import jax
import numpy as np
import pytest
from oracles.joint_law import FAILS, PASSES, JointLaw

from jspec.decoding import keys
from jspec.drafters.eagle import EagleDrafter
from tests import tiny_hybrid
from tests.decoding import faults
from tests.helpers import (
    tiered,
)

pytestmark = pytest.mark.optimised


@pytest.fixture(scope="module")
def p_value(tmp_path_factory):
    return JointLaw(tmp_path_factory.mktemp("small")).p_value


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("drafter", "rule"),
    tiered(
        [
            *itertools.product([None], ["auto", "coupled"]),
            *itertools.product(
                ["ngram", "eagle1", "eagle3", "dspark", "copy first", "model", "self"],
                ["block", "token", "coupled", "tree"],
            ),
        ],
        quick=[("eagle3", "block")],
        slow=[("copy first", "tree"), ("ngram", "token"), ("dspark", "block"), ("ngram", "tree")],
    ),
)
def test_the_joint_law_is_the_verifiers(p_value, drafter, rule):
    assert p_value(drafter, rule) > PASSES


@pytest.mark.oracle
@pytest.mark.parametrize("rule", tiered(["block", "token", "coupled"], slow=["block"]))
def test_the_joint_law_holds_with_recurrent_layers_and_an_mtp_head(tmp_path, rule):
    assert JointLaw(tmp_path, tiny_hybrid.write_for_law).p_value("mtp", rule) > PASSES


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("fault", "rule"),
    tiered(
        [
            ("residual_reuses_the_uniform", "token"),
            ("residual_reuses_the_uniform", "block"),
            ("residual_reuses_the_drafts_noise", "block"),
            ("keyed_by_position", "block"),
        ],
        slow=[("keyed_by_position", "block")],
    ),
)
def test_that_test_fails_when_noise_is_shared(p_value, monkeypatch, fault, rule):
    monkeypatch.setattr(keys, "derive", getattr(faults, fault))
    assert p_value("eagle3", rule) < FAILS


@pytest.mark.oracle
@pytest.mark.sweep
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

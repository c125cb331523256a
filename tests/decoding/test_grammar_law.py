"""Sampled outputs under a grammar or with a prediction, from the engine, against transformers."""

import itertools
from collections import Counter
from dataclasses import replace

import pytest
import regex
from oracles.joint_law import FAILS, PARAMS, PASSES, PROMPT, JointLaw
from oracles.reference import exact_law
from oracles.sampling import chi_square_p

from jspec import SamplingParams
from jspec.engine.guidance import Guidance
from tests import tiny
from tests.helpers import tiered, transformers_model

pytestmark = [pytest.mark.optimised, pytest.mark.oracle]

LETTERS, END, ROWS = "abcd", 4, 3000
PATTERN = "(bc|[acd])[ab](ad|[cd])[bd]?"  # "b" forces a "c" at the start, and "a" a "d" later on.
GUIDED: SamplingParams = replace(
    PARAMS, min_tokens=0, max_tokens=6, structured_outputs={"regex": PATTERN}
)


def allowed(output):
    text = "".join(LETTERS[token] for token in output)
    longer = [regex.fullmatch(PATTERN, text + letter, partial=True) for letter in LETTERS]
    return [match is not None for match in (*longer, regex.fullmatch(PATTERN, text))]


@pytest.fixture(scope="module")
def p_value(tmp_path_factory):
    models = JointLaw(tmp_path_factory.mktemp("letters"))
    for folder in (models.model, models.drafters["model"]):
        tiny.write_letters(folder, LETTERS)
    reference = transformers_model(models.model)
    laws = {
        GUIDED: exact_law(reference, PROMPT, GUIDED, allowed),
        PARAMS: exact_law(reference, PROMPT, PARAMS),
    }

    def measure(drafter, rule, params=GUIDED, prediction=None):
        llm = models.load(drafter, rule, max_num_seqs=128, max_model_len=48)
        results = llm.generate(PROMPT, replace(params, n=ROWS, seed=0, prediction=prediction))
        assert (
            sum(x.stats.num_accepted_tokens for x in results) > ROWS / (1 + bool(prediction))
            or drafter is None
        )
        return chi_square_p(Counter(tuple(x.token_ids) for x in results), laws[params])

    return measure


@pytest.mark.parametrize(
    ("drafter", "rule"),
    tiered(
        [
            *itertools.product([None], ["auto", "coupled"]),
            *itertools.product(
                ["ngram", "eagle1", "eagle3", "dspark", "copy first", "model"],
                ["block", "token", "coupled", "tree"],
            ),
        ],
        slow=[("model", "block"), ("copy first", "tree")],
    ),
)
def test_the_joint_law_is_that_of_plain_decoding_under_the_masks(p_value, drafter, rule):
    assert p_value(drafter, rule) > PASSES


PREDICTED = list(itertools.product(["self", "eagle3"], ["block", "tree"], [False, True]))


@pytest.mark.parametrize(
    ("drafter", "rule", "guided"), tiered(PREDICTED, slow=PREDICTED[:1] + PREDICTED[3:4])
)
def test_a_prediction_leaves_the_joint_law(p_value, drafter, rule, guided):
    assert p_value(drafter, rule, GUIDED if guided else PARAMS, "cacbd") > PASSES


@pytest.mark.slow
def test_the_law_breaks_when_a_forbidden_draft_is_cut(p_value, monkeypatch):
    sampled = Guidance._sampled

    def cut(self, row, chain):
        return [node for node in sampled(self, row, chain) if row.guide.allows(node.path)]

    monkeypatch.setattr(Guidance, "_sampled", cut)
    assert p_value("model", "block") < FAILS

import warnings

import pytest

from jspec import LLM, SamplingParams
from tests import tiny

PARAMS = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
PROMPTS = [f"{letter}{number}" for letter in "abcd" for number in (1, 22, 333)]


def warnings_of(llm):
    with warnings.catch_warnings(record=True, action="always") as caught:
        llm.generate(PROMPTS, PARAMS)
    return [str(warning.message) for warning in caught if "accepted" in str(warning.message)]


@pytest.mark.slow
def test_a_useless_head_gets_one_warning(model, tmp_path):
    llm = LLM(model, drafter=tiny.write_eagle1(tmp_path), num_draft_tokens=2, max_num_seqs=4)
    (message,) = warnings_of(llm)
    assert "jspec doctor" in message
    assert not warnings_of(llm)


@pytest.mark.parametrize("drafter", ["eagle3", "ngram", None])
def test_other_drafters_get_none(llm_with, drafter):
    llm = llm_with(drafter)
    assert not warnings_of(llm._with())

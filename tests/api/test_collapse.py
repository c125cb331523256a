import warnings

import pytest

from jspec import LLM, SamplingParams
from jspec.api.collapse import ROUNDS
from jspec.api.llm import engine_of
from jspec.api.outputs import total
from jspec.loading.head_trials import FLOOR
from tests import tiny
from tests.helpers import variant

PARAMS = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
PROMPTS = [f"{letter}{number}" for letter in "abcd" for number in (1, 22, 333)]


def watch(llm, prompts=PROMPTS, params=PARAMS):
    """Return the warnings about acceptance, and the statistics."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        stats = total(result.stats for result in llm.generate(prompts, params))
    return [str(x.message) for x in caught if "accepted" in str(x.message)], stats


@pytest.mark.slow
def test_a_useless_head_gets_one_warning(model, tmp_path):
    llm = LLM(model, drafter=tiny.write_eagle1(tmp_path), num_draft_tokens=2, max_num_seqs=4)
    (message,), _ = watch(llm)
    assert "jspec doctor" in message
    assert not watch(llm)[0]


def test_a_good_head_gets_none(llm_with):
    messages, stats = watch(variant(llm_with("eagle3")))
    assert stats.num_drafts > ROUNDS
    assert not messages


def test_n_grams_get_none_however_badly_they_guess(llm_with):
    """The prompts hold every pair of 10 tokens, and the answers are those tokens at random."""
    pairs = [token for a in range(10) for b in range(10) for token in (a, b)]
    bias = dict.fromkeys(range(10, tiny.VOCAB), float("-inf"))
    noisy = SamplingParams(temperature=50, max_tokens=50, logit_bias=bias, seed=0, n=4)
    messages, stats = watch(variant(llm_with("ngram")), pairs, noisy)
    assert stats.num_drafts > ROUNDS
    assert stats.acceptance_by_position[0] < FLOOR
    assert not messages


def test_rounds_without_drafts_do_not_count_against_a_watched_head(llm_with):
    llm = variant(llm_with(None))
    engine_of(llm).watch = engine_of(variant(llm_with("eagle3"))).watch
    messages, stats = watch(llm)
    assert stats.num_rounds_by_draft_size[0] > ROUNDS
    assert not messages

"""A drafter that is off, in the real engine. Tiny random weights and a simulated clock."""

import jax
import numpy as np
import pytest

from jspec import LLM, SamplingParams
from jspec.api.llm import engine_of
from jspec.engine.draft_sizer import DraftSizer
from tests import tiny
from tests.helpers import steer, variant

PROMPT = list(range(40, 110))
PARAMS = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True)


def test_a_useless_head_is_switched_off_with_its_reason_and_stays_off(model, tmp_path, own_cache):
    head = tiny.write_eagle1(tmp_path / "head")
    for rounds_with_drafts in (range(1, 150), [0]):  # The second load has the first's measurements.
        llm = LLM(model, drafter=head, max_num_seqs=1)
        with pytest.warns(UserWarning, match="switched off for batches of 1.*seldom.*jspec doctor"):
            (result,) = llm.generate("a", SamplingParams(max_tokens=600, ignore_eos=True, seed=0))
        assert 600 - result.stats.num_rounds_by_draft_size[0] in rounds_with_drafts
    assert not any(x.any() for x in jax.tree.leaves(engine_of(llm).core.runner.state.drafter))
    (note,) = (own_cache / "notes").iterdir()
    note.write_text('{"format_version": 1, "acceptance": 3}')
    assert not engine_of(LLM(model, drafter=head, max_num_seqs=1)).core.sizer.measured.costs


def test_named_n_grams_that_go_unused_say_why(model, own_cache):
    llm = LLM(model, drafter="ngram", max_num_seqs=1)
    noise = SamplingParams(temperature=100, max_tokens=600, ignore_eos=True, seed=0)
    with pytest.warns(UserWarning, match="switched off.*N-grams return once the text repeats"):
        llm.generate("a", noise)


def test_pages_that_lack_the_drafters_entries_never_lower_acceptance(
    model, trained_head, monkeypatch
):
    llm = LLM(model, drafter=trained_head, max_num_seqs=1)
    steer(monkeypatch, lambda sizer: sizer.plans[-1])
    (expected,) = variant(llm).generate(PROMPT, PARAMS)
    results = []
    for on in (False, False, True, False, True):
        monkeypatch.setattr(DraftSizer, "uses_weights", lambda *_, on=on: on)
        results += llm.generate(PROMPT, PARAMS)
        assert results[-1].token_ids == expected.token_ids
        assert results[-1].origins == (expected.origins if on else ["plain"] * 60)
    assert [x.stats.num_cached_tokens for x in results] == [0, 64, 0, 64, 64]
    assert np.mean([x == "accepted" for x in expected.origins]) > 0.3

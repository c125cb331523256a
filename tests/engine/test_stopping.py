"""Wherever a request ends within a round, it ends as plain decoding does."""

import dataclasses
import shutil

import numpy as np
import pytest

from jspec import LLM, SamplingParams
from jspec.text.stream import TextStream
from tests import tiny

PROMPT = "<s>u#838</s><s>a"  # The head has learnt its answer, so rounds are long.
GREEDY = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True, logprobs=0)


def variant(**changes):
    return dataclasses.replace(GREEDY, **changes)


@pytest.fixture(scope="module")
def whole(llm_with):
    result = llm_with("eagle3").generate(PROMPT, GREEDY)[0]
    assert result.stats.num_accepted_by_position[-1] > 0
    return result


def run_both(llm_with, params):
    """Return the speculative completion, having checked it against plain decoding and a stream."""
    result, plain = (llm_with(x).generate(PROMPT, params)[0] for x in ("eagle3", None))
    chunks = list(llm_with("eagle3").stream(PROMPT, params))
    assert result.text == plain.text == "".join(chunk.text for chunk in chunks)
    assert result.token_ids == plain.token_ids == [i for c in chunks for i in c.token_ids]
    assert result.finish_reason == plain.finish_reason == chunks[-1].finish_reason
    assert [record.token_id for record in result.logprobs] == result.token_ids
    for stats in (result.stats, chunks[-1].stats):
        assert stats.num_output_tokens == len(result.token_ids)
        # A round returns its accepted drafts and one more token, which the last may have lost.
        assert stats.num_accepted_tokens + stats.num_drafts - len(result.token_ids) in (0, 1)
    return result


def test_max_tokens_at_every_position(llm_with, whole):
    for count in range(1, 20):
        result = run_both(llm_with, variant(max_tokens=count))
        assert (result.token_ids, result.finish_reason) == (whole.token_ids[:count], "length")


def test_a_stop_token_at_every_position(llm_with, whole):
    for token in set(whole.token_ids):
        result = run_both(llm_with, variant(stop_token_ids=[token]))
        assert result.token_ids == whole.token_ids[: whole.token_ids.index(token) + 1]
        assert result.finish_reason == "stop"
        kept = [x.bytes for x in result.logprobs[:-1] if x.token_id < 256]
        assert result.text == b"".join(kept).decode(errors="replace")


def test_min_tokens_at_every_position(llm_with, whole):
    for count in range(1, 12):
        token = whole.token_ids[count]
        params = variant(stop_token_ids=[token], min_tokens=count + 1)
        assert token not in run_both(llm_with, params).token_ids[: count + 1]
        params = variant(logit_bias={token: 99}, stop_token_ids=[token], min_tokens=count)
        assert run_both(llm_with, params).token_ids[count:] == [token]


def test_a_stop_string_counts_only_if_completed_after_min_tokens(llm_with):
    (letter,) = llm_with(None)._encode("a")
    for count in range(8):
        result = run_both(llm_with, variant(logit_bias={letter: 99}, stop="aa", min_tokens=count))
        length = max(count + 1, 2)
        assert (result.token_ids, result.text) == ([letter] * length, "a" * (length - 2))


def test_a_stop_string_at_every_position(llm_with, whole):
    for start in range(len(whole.text) - 3):
        stop = whole.text[start : start + 2]
        result = run_both(llm_with, variant(stop=stop))
        assert (result.text, result.finish_reason) == (whole.text.partition(stop)[0], "stop")


def test_any_of_several_end_tokens_stops(model_copy, trained_head, whole):
    ends = [tiny.END, whole.token_ids[3]]
    tiny.write_json(model_copy / "generation_config.json", {"eos_token_id": ends})
    result = LLM(model_copy, drafter=trained_head, num_draft_tokens=3).generate(
        PROMPT, variant(ignore_eos=False)
    )[0]
    assert result.token_ids == whole.token_ids[: whole.token_ids.index(ends[1]) + 1]


@pytest.mark.parametrize(
    "drafter", [pytest.param("ngram", marks=pytest.mark.slow), "eagle3", "tree"]
)
def test_generation_runs_right_up_to_the_end_of_the_cache(llm_with, drafter):
    prompts = [[5, 6, 7] * 70 + [8] * size for size in (1, 42, 44, 45)]
    results = llm_with(drafter, max_model_len=256).generate(prompts, variant(max_tokens=None))
    for prompt, result in zip(prompts, results, strict=True):
        roomy = llm_with(None).generate(prompt, variant(max_tokens=60))[0]
        assert result.token_ids == roomy.token_ids[: 256 - len(prompt)]
        assert result.finish_reason == "length"


def test_nan_logits_fail_one_request_and_invent_no_token(model_copy, trained_head, whole):
    poison = next(i for i in range(200, 256) if i not in whole.token_ids)
    tiny.edit_tensors(model_copy, lambda t: t["model.embed_tokens.weight"][poison].fill(np.nan))
    llm = LLM(model_copy, drafter=trained_head, num_draft_tokens=3, max_num_seqs=4)
    failed, *others = llm.generate([[1, poison, 2], PROMPT, PROMPT], GREEDY)
    assert (failed.finish_reason, failed.token_ids, failed.logprobs) == ("error", [], [])
    assert "NaN" in failed.error
    assert [(x.token_ids, x.error) for x in others] == [(whole.token_ids, None)] * 2


@pytest.mark.parametrize("drafts", [3, pytest.param("auto", marks=pytest.mark.slow)])
def test_a_broken_drafter_only_costs_speed(model, trained_head, tmp_path, whole, drafts):
    head = shutil.copytree(trained_head, tmp_path / "head")
    tiny.edit_tensors(head, lambda tensors: tensors["fc.weight"].fill(np.nan))
    assert (
        LLM(model, drafter=head, num_draft_tokens=drafts).generate(PROMPT, GREEDY)[0].token_ids
        == whole.token_ids
    )


def test_text_waits_for_a_whole_character_and_for_a_possible_stop():
    stream = TextStream(["END"])
    pieces = [b"a\xf0\x9f", b"\x99\x82E", b"N", b"x E"]
    assert [stream.push(piece) for piece in pieces] == ["a", "🙂", "", "ENx "]
    assert stream.finish() == "E"


def test_the_stop_string_that_ends_first_wins():
    assert TextStream(["abcd", "bc"]).push(b"xabcd") == "xa"

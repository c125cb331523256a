"""Wherever a request ends within a round, it ends as plain decoding does."""

import dataclasses

import pytest

from jspec import LLM, SamplingParams
from jspec.api.llm import engine_of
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
    (letter,) = engine_of(llm_with(None)).requests.encode("a")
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


def test_a_special_token_as_a_stop_string_or_in_the_text(llm_with):
    forced = {"logit_bias": {256: 99}, "max_tokens": 3}
    for changes, text, count in [
        ({"stop": "<s>"}, "", 1),
        ({"stop": "<s><s>", "include_stop_str_in_output": True}, "<s><s>", 2),
        ({"skip_special_tokens": False}, "<s>" * 3, 3),
        ({"skip_special_tokens": False, "stop_token_ids": [256]}, "", 1),
    ]:
        result = run_both(llm_with, variant(**forced, **changes))
        assert (result.text, result.token_ids) == (text, [256] * count)


def test_what_stopped_the_text_can_stay_in_it(llm_with, whole):
    stop, (letter,) = whole.text[5:7], engine_of(llm_with(None)).requests.encode("a")
    result = run_both(llm_with, variant(stop=stop, include_stop_str_in_output=True))
    assert result.text == "".join(whole.text.partition(stop)[:2])
    for token, skip, text in [(letter, True, "a"), (tiny.END, True, ""), (tiny.END, False, "</s>")]:
        ending = {"logit_bias": {token: 99}, "stop_token_ids": [token], "skip_special_tokens": skip}
        assert run_both(llm_with, variant(**ending, include_stop_str_in_output=True)).text == text


def test_ignored_end_tokens_stay_masked_until_min_tokens(llm_with):
    ids = run_both(
        llm_with, variant(logit_bias={tiny.END: 99}, min_tokens=16, max_tokens=20)
    ).token_ids
    assert tiny.END not in ids[:16]
    assert ids[16:] == [tiny.END] * 4


def test_the_tokenizers_own_end_token_stops_too(model_copy):
    tiny.edit_config(model_copy, "tokenizer_config.json", eos_token="<s>")
    tiny.write_json(model_copy / "generation_config.json", {"eos_token_id": [9, 151645]})
    params = [variant(logit_bias={token: 99}, ignore_eos=False) for token in (9, 256, 9)]
    results = LLM(model_copy, drafter=None, max_num_seqs=4).generate([PROMPT] * 3, params)
    assert [(x.token_ids, x.finish_reason) for x in results[:2]] == [([9], "stop"), ([256], "stop")]


def test_no_new_tokens_scores_a_prompt_that_may_fill_the_context(llm_with):
    llm, prompts = llm_with("eagle3", max_model_len=256), [PROMPT, [7], [5, 6] * 128, PROMPT]
    params = [variant(max_tokens=count, prompt_logprobs=1) for count in (0, 0, 0, 5)]
    scored, single, full, usual = llm.generate(prompts, params)
    assert (scored.text, scored.token_ids, scored.logprobs, scored.finish_reason) == (
        "",
        [],
        [],
        "length",
    )
    assert scored.prompt_logprobs == usual.prompt_logprobs
    assert (single.prompt_logprobs, len(full.prompt_logprobs)) == ([None], 256)
    (chunk,) = llm.stream(PROMPT, params[0])
    assert (len(chunk.prompt_logprobs), chunk.finish_reason) == (
        len(scored.prompt_logprobs),
        "length",
    )

"""Predicted outputs. The engine's tests have tiny random weights."""

import difflib
import random
from dataclasses import replace

import pytest

from jspec import LLM, JspecError, SamplingParams
from jspec.api.llm import engine_of
from jspec.engine.prediction import Follower
from tests.helpers import tiered


def edited(seed):
    """Return 100 lines that often start alike, and the same with a tenth of them changed."""
    rng = random.Random(seed)

    def line():
        return [1, rng.randrange(2, 6), *(rng.randrange(6, 200) for _ in range(7)), 0]

    before = [line() for _ in range(100)]
    after = [
        rng.choice([[], line(), line() + x]) if i % 10 == 5 else x for i, x in enumerate(before)
    ]
    return ([token for x in lines for token in x] for lines in (before, after))


def rounds_for(prediction, output):
    follower, done, rounds = Follower(prediction), 0, 0
    while done < len(output):
        follower.follow(output[:done])
        pairs = zip([*follower.draft(31)[0], None], output[done:], strict=False)
        done += next((i for i, (x, y) in enumerate(pairs) if x != y), len(output)) + 1
        rounds += 1
    follower.follow(output)
    return rounds, follower.num_accepted


@pytest.mark.parametrize("seed", range(5))
def test_the_text_is_found_again_after_each_edit(seed):
    prediction, output = edited(seed)
    rounds, accepted = rounds_for(prediction, output)
    blocks = difflib.SequenceMatcher(None, prediction, output, False).get_matching_blocks()
    shared = sum(x.size for x in blocks)
    assert rounds < len(output) - shared + 80
    assert abs(accepted - shared) <= 10


def test_of_equal_passages_the_nearest_one_ahead_is_taken():
    passage = [1, 2, 3, 4]
    text = [*passage, 5, *range(10, 30), *range(50, 60), *passage, 6, *range(60, 99), *passage, 7]
    follower = Follower(text)
    follower.follow([*text[:25], *passage])
    assert follower.draft(1)[0] == [6]


def test_the_counts_of_a_right_and_a_wrong_prediction():
    assert rounds_for([*range(96)], [*range(96)]) == (3, 96)
    assert rounds_for([7, 8], [7, 8])[1] == 2
    assert rounds_for([*range(50)], [*range(49, 0, -1)])[1] == 0


def test_chance_matches_with_a_wrong_prediction_soon_draft_nothing():
    rng = random.Random(0)
    prediction, output = (rng.choices(range(100), k=500) for _ in range(2))
    follower, drafting = Follower(prediction), []
    for done in range(len(output)):
        follower.follow(output[:done])
        drafting += [done] * bool(follower.draft(1)[0])
    assert 0 < max(drafting) < 30


LETTERS = dict.fromkeys(range(64, 90), 30.0)  # So the text is encoded to the same ids again.
PARAMS = SamplingParams(temperature=1.5, seed=3, max_tokens=96, logit_bias=LETTERS)
WAYS = [
    (None, "auto", "auto"),
    ("auto", "auto", "auto"),
    ("head", "auto", "xla"),
    ("self", "auto", "auto"),
    ("head", 3, "auto"),
]


@pytest.mark.parametrize(("drafter", "drafts", "kernels"), tiered(WAYS, WAYS[1:2], WAYS[::2]))
def test_a_prediction_shortens_the_work_and_leaves_the_text(
    model, trained_head, drafter, drafts, kernels
):
    drafter = trained_head if drafter == "head" else drafter
    params = PARAMS if drafts == "auto" else replace(PARAMS, temperature=0)
    llm = LLM(model, drafter=drafter, num_draft_tokens=drafts, kernels=kernels, max_num_seqs=2)
    (plain,) = llm.generate("a", params)
    text = plain.text
    guesses = (text, text[:30] + "123" + text[40:], "0" * 50, None)
    each = [replace(params, prediction=x, cache_salt=str(i)) for i, x in enumerate(guesses)]
    results = llm.generate(["a"] * 4, each)
    assert [x.token_ids for x in results] == [plain.token_ids] * 4
    right, edit, wrong, _ = (x.stats for x in results)
    depth = engine_of(llm).core.sizer.predicting(2, 2).plan.shape.depth
    assert sum(right.num_rounds_by_draft_size.values()) <= 96 / (depth + 1) + 1
    assert edit.num_accepted_tokens > 50
    counts = [
        (x.num_accepted_prediction_tokens, x.num_rejected_prediction_tokens) for x in (right, wrong)
    ]
    assert counts == [(96, 0), (0, 50)]


@pytest.mark.slow
@pytest.mark.parametrize("drafts", ["auto", 3])
def test_under_a_grammar_a_prediction_is_drafted_too(model, drafts):
    llm = LLM(model, num_draft_tokens=drafts)
    params = SamplingParams(temperature=0, structured_outputs={"regex": "([a-z]{5}12){8}"})
    (plain,) = llm.generate("a", params)
    (result,) = llm.generate("a", replace(params, prediction=plain.text, cache_salt="new"))
    assert result.token_ids == plain.token_ids
    assert result.stats.num_accepted_tokens >= 41


def test_a_prediction_that_cannot_be_used_is_refused(llm_with, model):
    with pytest.raises(JspecError, match="prediction must be a string"):
        SamplingParams(prediction=[1, 2])
    for text, cause in (("a" * 10**6, "far longer"), ("\ud800", "not valid Unicode")):
        with pytest.raises(JspecError, match=f"prediction cannot be used: it is {cause}"):
            llm_with(None).generate("a", SamplingParams(prediction=text))
    llm = LLM(model, drafter=None, verification="block")
    with pytest.raises(JspecError, match='prediction needs verification="coupled"'):
        llm.generate("a", SamplingParams(prediction="b"))


@pytest.mark.slow
def test_forced_text_has_its_pages_beside_a_neighbours_prediction(model):
    llm = LLM(model, drafter=None, max_num_seqs=2, enable_prefix_caching=False)
    pattern = {"regex": "[a-z] and this long text is all forced, to its end[a-z]{9}"}
    guided = SamplingParams(temperature=0, logprobs=0, structured_outputs=pattern)
    predicting = replace(PARAMS, prediction=llm.generate("a", PARAMS)[0].text)
    (alone,) = llm.generate("b", guided)
    _, beside = llm.generate(["a", "b"], [predicting, guided])
    assert (beside.logprobs, beside.stats.num_accepted_tokens > 20) == (alone.logprobs, True)

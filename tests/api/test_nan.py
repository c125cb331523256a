"""A NaN that is masked changes nothing, and a drafter's own is reported."""

import shutil
import warnings
from dataclasses import replace

import numpy as np
import pytest

from jspec import LLM, SamplingParams
from tests import tiny
from tests.helpers import with_tree

PROMPT = "<s>u#838</s><s>a"
GREEDY = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)


def load(model, head, tree):
    llm = LLM(model, drafter=head, num_draft_tokens=3, max_num_seqs=4)
    return with_tree(llm) if tree else llm


@pytest.fixture(scope="module")
def expected(llm_with):
    return llm_with(None).generate(PROMPT, GREEDY)[0]


@pytest.mark.parametrize("tree", [False, True])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_broken_embedding_fails_only_a_text_that_holds_it(
    model_copy, trained_head, expected, tree, value
):
    """Every token outside the answer is broken, so wrong drafts and padding all are."""
    broken = sorted({*range(tiny.VOCAB)} - {*expected.prompt_token_ids, *expected.token_ids})
    assert 0 in broken
    tiny.edit_tensors(
        model_copy, lambda x: x["model.embed_tokens.weight"].__setitem__(broken, value)
    )
    llm, poisoned = (
        load(model_copy, trained_head, tree),
        [5, broken[-1], *expected.prompt_token_ids],
    )
    with warnings.catch_warnings(action="error"):
        # The later prompts take the slots of those that failed.
        results = llm.generate([poisoned] * 4 + [PROMPT] * 2, GREEDY)
    assert [(x.finish_reason, x.token_ids) for x in results[:4]] == [("error", [])] * 4
    assert "NaN" in results[0].error
    assert [x.token_ids for x in results[4:]] == [expected.token_ids] * 2
    assert results[4].stats.num_draft_tokens > results[4].stats.num_accepted_tokens + 3
    scoring = replace(GREEDY, max_tokens=0, prompt_logprobs=0)
    assert [x.finish_reason for x in llm.generate([poisoned, PROMPT, PROMPT], scoring)] == [
        "error",
        "length",
        "length",
    ]


CASES = [(tensor, tree) for tensor in ("fc.weight", "norm.weight") for tree in (False, True)]


@pytest.mark.parametrize(("tensor", "tree"), CASES)
def test_a_drafter_that_gives_nan_gets_one_warning(
    model, trained_head, tmp_path, expected, tensor, tree
):
    head = shutil.copytree(trained_head, tmp_path / "head")
    tiny.edit_tensors(head, lambda tensors: tensors[tensor].fill(np.nan))
    llm = load(model, head, tree)
    with pytest.warns(UserWarning, match="drafter's logits hold NaN") as caught:
        results = [llm.generate(PROMPT, replace(GREEDY, max_tokens=n))[0] for n in (2, 40)]
    assert len(caught) == 1
    assert results[1].token_ids == expected.token_ids

"""A whole model as the drafter, on tiny random weights."""

import json

import numpy as np
import pytest

from jspec import LLM, JspecError, SamplingParams
from jspec.api.llm import engine_of
from tests import tiny
from tests.helpers import draft_logits, transformers_model


@pytest.mark.oracle
@pytest.mark.parametrize("vocab", [tiny.VOCAB - 20, tiny.VOCAB + 20])
def test_drafts_are_the_small_models_own_however_it_pads_its_vocabulary(model, tmp_path, vocab):
    import torch

    small, ids = tiny.write_model(tmp_path, vocab, seed=3), np.arange(40, 62)[None]
    logits = draft_logits(engine_of(LLM(model, drafter=small)).models, ids, 20)
    expected = transformers_model(small)(torch.tensor(ids)).logits[0, 19:, : tiny.VOCAB]
    np.testing.assert_allclose(logits[:, :vocab], expected, atol=1e-4)
    assert np.isneginf(logits[:, vocab:]).all()


@pytest.mark.slow
def test_a_model_accepts_every_draft_of_its_own(model):
    """So the drafter's cache is right after each round, and after a prompt of several chunks."""
    llm = LLM(model, drafter=model, num_draft_tokens=3)
    params = SamplingParams(max_tokens=40, seed=0, ignore_eos=True)
    for result in llm.generate([[5, 6], list(range(150))], params):
        assert result.stats.num_accepted_by_position == [10, 10, 10]


def test_another_tokenizer_is_refused(model, model_copy):
    written = json.loads((model_copy / "tokenizer.json").read_text())
    ids = written["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    tiny.write_json(model_copy / "tokenizer.json", written)
    with pytest.raises(JspecError, match="another tokenizer"):
        LLM(model, drafter=model_copy)

"""`LLM.train_drafter`, on tiny random weights."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jspec import LLM, JspecError, SamplingParams
from jspec.api.llm import engine_of
from jspec.api.outputs import total
from jspec.distillation import following
from jspec.distillation.learner import Learner
from tests import tiny, tiny_hybrid
from tests.helpers import assert_same_weights, compilations, tiered, variant

pytestmark = pytest.mark.filterwarnings("ignore:The drafter's first token")
GREEDY = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
PROMPTS = np.random.default_rng(0).integers(256, size=(48, 6)).tolist()
SIZES = {"num_draft_tokens": 3, "max_num_seqs": 4, "max_model_len": 64}


def fresh(llm):
    results = llm.generate(PROMPTS[40:], GREEDY)
    return [x.token_ids for x in results], total(x.stats for x in results).mean_acceptance_length


HEADS = {
    "few tokens": lambda x: tiny.write_head(x, range(0, tiny.VOCAB, 2)),
    "own tables": lambda x: tiny.write_head(x, range(tiny.VOCAB), own_rows=True),
    "eagle1": tiny.write_eagle1,
    "dspark": lambda x: tiny.write_dspark(x, range(tiny.VOCAB)),
    "mtp": lambda x: tiny_hybrid.write(x, "moe"),
}


@pytest.mark.parametrize("kind", tiered(HEADS, quick=["few tokens"], slow=["mtp"]))
def test_a_head_learns_the_models_text_and_is_saved(model, tmp_path, monkeypatch, kind):
    """These heads start at random, so they need a higher rate than one that already fits."""
    recipe = replace(following.RECIPE, learning_rate=0.012, loss="hybrid", batch_size=4)
    monkeypatch.setattr(following, "RECIPE", recipe)
    folder = HEADS[kind](tmp_path / "head")
    if kind == "mtp":  # As in the other tiny model, the last token must matter most.
        tables = {"model.embed_tokens.weight": 100, "lm_head.weight": 3}
        tiny.edit_tensors(folder, lambda x: x.update({k: n * x[k] for k, n in tables.items()}))
    llm = LLM(folder, **SIZES) if kind == "mtp" else LLM(model, drafter=folder, **SIZES)
    completions = llm.generate(PROMPTS[:40], GREEDY)
    ids, before = fresh(llm)
    first = llm.train_drafter(completions, steps=60)
    with compilations() as events:
        second = llm.train_drafter(completions, steps=60)
        same, after = fresh(llm)
    assert (events, same) == ([], ids)
    assert first.kept and first.before < first.after == second.before
    assert engine_of(llm)._follower._learner.step == 60 * (1 + second.kept)
    assert after > 1.15 * before
    llm.save_pretrained(tmp_path / "saved")
    again = LLM(tmp_path / "saved", **SIZES)
    assert fresh(again)[0] == ids
    assert_same_weights(llm, again, atol=1e-6)


@pytest.mark.slow
def test_a_worse_head_is_dropped_with_its_optimisers_state(llm_with, monkeypatch):
    llm = variant(llm_with("eagle3"))
    completions = llm.generate(PROMPTS[:16], GREEDY)
    learn = Learner.learn

    def forget(learner, *arguments):
        learner.weights = jax.tree.map(lambda x: x[::-1], learner.weights)
        return learn(learner, *arguments)

    monkeypatch.setattr(Learner, "learn", forget)
    report = llm.train_drafter(completions, steps=1)
    assert report.after < report.before and not report.kept
    assert_same_weights(llm, llm_with("eagle3"))
    assert llm.train_drafter(completions, steps=1) == report


def test_misuse_names_the_cure(llm_with):
    llm = llm_with("eagle3")
    two = llm.generate(PROMPTS[:2], GREEDY)
    for call, message in [
        (lambda: llm_with("ngram").train_drafter(two), "needs a head"),
        (lambda: llm.train_drafter(["some text", "more"]), "generate or chat"),
        (lambda: llm.train_drafter(two[:1]), "at least two"),
        (lambda: llm.train_drafter(two, steps=0), "steps"),
        (lambda: llm.train_drafter([two[0], replace(two[1], token_ids=[1, 999])]), "token id"),
    ]:
        with pytest.raises(JspecError, match=message):
            call()

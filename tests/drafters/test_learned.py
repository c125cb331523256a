"""What n-grams keep between requests, and whom it serves. The engine has tiny random weights."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec import LLM, SamplingParams
from jspec.api.llm import engine_of
from jspec.drafters.learned import ANSWER_TOKENS, NO_SCOPE, Learned, Recall
from jspec.engine.scopes import NO_ENTRY, Scopes
from tests.helpers import steer, variant

PARAMS = SamplingParams(temperature=1.2, seed=0, max_tokens=48, ignore_eos=True)


def test_an_answer_is_copied_to_its_end_across_the_rings_end_and_only_in_its_scope():
    learned = Learned.empty(2, successors=False)._replace(ends=jnp.full(2, ANSWER_TOKENS - 9))
    text = jnp.array([1, 2, 3, 4, 5, 6, -1, 9, 9, 3, 4, 7, 8, -1, 5, 5])
    learned = jax.jit(Learned.with_answers)(learned, 1, text, 14)
    endings = jnp.array([[1, 2, 3, 4], [0, 0, 3, 4], [0, 0, 5, 5], [1, 2, 3, 4], [1, 2, 3, 4]])
    recall = Recall(learned, jnp.array([1, 1, 1, 0, NO_SCOPE]))
    tokens, matched = jax.jit(Recall.copy, static_argnums=2)(recall, endings, 4)
    assert tokens.tolist() == [[5, 6, -1, -1], [7, 8, -1, -1], *[[-1] * 4] * 3]
    assert matched.tolist() == [4, 2, 0, 0, 0]


def test_every_live_node_teaches_its_successors_and_a_pair_outweighs_its_last_token():
    pairs = jnp.array([[[1, 2], [3, 2], [1, 2], [4, 5]]])
    logits = 9.0 * jax.nn.one_hot(jnp.array([[6, 7, 8, 9]]), 10)
    recall = Recall(Learned.empty(2, successors=True), jnp.array([1]))
    learned = jax.jit(Recall.noting)(recall, pairs, logits, jnp.array([[True, True, True, False]]))

    def best(scope):
        asked = jnp.array([[[1, 2], [3, 2], [0, 2], [4, 5]]])
        ids, chances = jax.jit(Recall.successors)(Recall(learned, jnp.array([scope])), asked)
        return [
            int(x[y.argmax()]) if y.max() > 0.1 else None
            for x, y in zip(*ids, *chances, strict=True)
        ]

    assert (best(1), best(0)) == ([6, 7, 6, None], [None] * 4)


def test_a_scope_changes_hands_only_when_idle_and_is_then_emptied():
    scopes = Scopes(2)
    a, b = (scopes.enter(salt, ()) for salt in "ab")
    scopes.add_answer("a", [0, 1, 2, 3, 4, 5, 6], prompt_length=5)
    scopes.add_answer("b", [7, 8], prompt_length=1)
    assert scopes.enter("c", {"a", "b"}) == NO_ENTRY
    assert scopes.enter("a", ()) == (a.scope, False, [1, 2, 3, 4, 5, 6, -1])
    assert scopes.enter("c", ()) == (b.scope, True, [])
    assert scopes.enter("b", {"c"}) == (a.scope, True, [])


@pytest.fixture(scope="module")
def llm(model):
    return LLM(model, drafter="ngram", max_num_seqs=1, enable_prefix_caching=False)


def test_what_one_salt_teaches_serves_no_other(llm, monkeypatch):
    """There are two scopes, so the third salt takes over the first one's."""
    steer(monkeypatch, lambda sizer: sizer.plans[-1])
    llm = variant(llm)
    size = None
    results = {}
    for name in ("a1", "a2", "b1", "c1", "c2", "a3"):
        (results[name],) = llm.generate("x", replace(PARAMS, cache_salt=name[0]))
        held = sum(x.nbytes for x in jax.tree.leaves(engine_of(llm).core.runner.state.learned))
        assert held == (size := size or held)
    first = results["a1"]
    assert all(x.token_ids == first.token_ids for x in results.values())
    assert all(results[x].origins == first.origins for x in ("b1", "c1", "a3"))
    assert results["a2"].origins == results["c2"].origins
    assert first.stats.num_accepted_tokens < 20 and results["a2"].stats.num_accepted_tokens > 34


def test_successors_raise_acceptance_on_texts_that_it_has_not_seen(llm, monkeypatch):
    steer(monkeypatch, lambda sizer: sizer.plans[-1])
    monkeypatch.setattr(Scopes, "add_answer", lambda *_: None)
    llm = variant(llm)
    each = [replace(PARAMS, temperature=0.4, seed=seed) for seed in range(30)]
    accepted = [x.stats.num_accepted_tokens for x in llm.generate([[x] for x in range(30)], each)]
    assert np.mean(accepted[-10:]) > accepted[0] + 10


def test_under_the_block_rule_a_seeds_text_does_not_depend_on_earlier_requests(llm_with):
    llm = variant(llm_with("ngram"))
    params = replace(PARAMS, temperature=0.5, max_tokens=150)
    first, second = (llm.generate("x", params)[0] for _ in range(2))
    assert (first.token_ids, first.origins) == (second.token_ids, second.origins)
    assert first.stats.num_draft_tokens > 0


def test_filters_that_leave_one_token_keep_the_tree_in_order(llm, llm_with, monkeypatch):
    """A candidate then has a share of exactly 1, which rounding must not lift above its parent."""
    steer(monkeypatch, lambda sizer: sizer.plans[-1])
    each = [replace(PARAMS, temperature=0.6, top_p=0.3, seed=x, logprobs=0) for x in range(24)]
    ours, plain = (
        x.generate([[x] for x in range(24)], each) for x in (variant(llm), llm_with(None))
    )
    assert [x.logprobs for x in ours] == [x.logprobs for x in plain]

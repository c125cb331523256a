import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec import LLM, SamplingParams
from jspec.api.llm import engine_of
from jspec.drafters.tree import Shape, Tree, lineage
from tests.helpers import after_rounds, draft_logits, tiered, with_tree


def paths(tree):
    """Return the first row's nodes as {tokens from the root: chance}."""
    found = []
    for token, parent in zip(tree.tokens[0].tolist(), tree.parents[0].tolist(), strict=True):
        found.append((*(found[parent] if parent >= 0 else ()), token))
    return {x: float(c) for x, c in zip(found, tree.chances[0], strict=True) if x[-1] >= 0}


@pytest.mark.parametrize("count", [1, 2, 3, 6, 17])
def test_a_lineage_holds_every_ancestor(count):
    rng = np.random.default_rng(count)
    parents = np.array([np.arange(count) - 1, [rng.integers(-1, i) for i in range(count)]])
    expected = np.tile(np.eye(count, dtype=bool), (2, 1, 1))
    for row, node in np.argwhere(parents >= 0):
        expected[row, node] |= expected[row, parents[row, node]]
    np.testing.assert_array_equal(lineage(jnp.asarray(parents)), expected)


def test_a_copy_joins_the_tree_without_repeating_a_node():
    tree = Tree(
        jnp.array([[1, 2, 3, 4]]), jnp.array([[-1, -1, 0, 1]]), jnp.array([[0.6, 0.2, 0.3, 0.1]])
    )
    copy = Tree.chain(jnp.array([[2, 4, 5, -1]]), jnp.array([[0.5, 0.4, 0.35, 0.2]]))
    merged = {(1,): 0.6, (2,): 0.6, (2, 4): 0.46, (2, 4, 5): 0.35, (1, 3): 0.3}
    assert paths(tree.merged(copy).best(8)) == pytest.approx(merged)
    assert list(paths(tree.merged(copy).best(4)))[2:] == [(2, 4), (2, 4, 5)]


@pytest.mark.parametrize("kind", tiered(["head", "model"], quick=["head"], slow=["model"]))
def test_each_node_is_scored_as_its_own_chain_would_be(model, trained_head, kind, monkeypatch):
    """A wrong mask or position in the drafter would only lower acceptance."""
    monkeypatch.setattr("jspec.drafters.draft_model.ModelDrafter.sharpness", 1.0)
    llm = LLM(model, drafter=trained_head if kind == "head" else model, num_draft_tokens=1)
    prompt = list(range(40, 52))
    state, _ = after_rounds(llm, engine_of(llm).requests.build(prompt, SamplingParams()), 0)

    @jax.jit
    def grow(drafter, state):
        def rank(logits, ids, depth):
            return jnp.exp(logits / 50 - 0.3)  # below 1, and flat enough for the tree to branch

        return drafter.grow(state.drafter, state.context, Shape(30, 4, 3), rank)[0]

    with engine_of(llm).models.verifier.kernels.in_use():
        nodes = paths(grow(engine_of(llm).models.drafter, state))
    assert len({x[:-1] for x in nodes if len(x) == 3}) > 1
    for path, chance in nodes.items():
        ids = np.array([[*prompt, *path, *[0] * (4 - len(path))]])
        logits = draft_logits(engine_of(llm).models, ids, len(prompt))[range(len(path)), path]
        assert chance == pytest.approx(np.exp(logits / 50 - 0.3).prod(), rel=1e-4)


@pytest.mark.slow
def test_a_drafter_that_is_the_model_guesses_its_sampled_draws(model):
    llm = with_tree(LLM(model, drafter=model), nodes=3, depth=3, width=1)
    params = SamplingParams(top_k=20, top_p=0.9, max_tokens=200, seed=0, ignore_eos=True)
    assert llm.generate("abc", params)[0].stats.mean_acceptance_length == 4


def test_pruning_keeps_the_nodes_that_meet_the_price():
    chances = jnp.array([[0.9, 0.6, 0.4, 0.3], [0.9, 0.3, 0.2, 0.1], [0.05, 0.04, 0.0, 0.0]])
    tree = Tree.chain(jnp.ones((3, 4), jnp.int32), chances).pruned(jnp.float32(0.3))
    assert tree.tokens.tolist() == [[1, 1, 1, 1], [1, 1, -1, -1], [-1, -1, -1, -1]]


def test_each_nodes_ending_goes_through_its_ancestors_into_the_text():
    tree = Tree(jnp.array([[5, 6, 7]]), jnp.array([[-1, -1, 1]]), jnp.ones((1, 3)))
    endings = tree.endings(jnp.array([[1, 2, 3]]))
    assert endings.tolist() == [[[1, 2, 3], [2, 3, 5], [2, 3, 6], [3, 6, 7]]]

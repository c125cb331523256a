"""A DSpark head that `jspec train` made for the tiny model, through the whole engine."""

import json
import re
import shutil
from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jspec import LLM, JspecError, SamplingParams
from jspec.api.llm import engine_of
from jspec.api.outputs import total
from jspec.cli.main import run
from jspec.distillation import batches, bigram, block_start, losses
from jspec.distillation.weights import new_weights
from jspec.drafters.unrolled import unroll
from jspec.drafters.unrolled.steps import Borrowed
from jspec.ops.matrices import Dense
from jspec.training.answers import AnswerStore
from tests import tiny
from tests.helpers import blinded, small_pool, train_arguments, with_tree
from tests.test_sharding import OVER_8, compare

pytestmark = pytest.mark.slow
GREEDY = SamplingParams(temperature=0, max_tokens=30)


@pytest.fixture(scope="module")
def llm(model, trained_block):
    return LLM(model, drafter=trained_block, num_draft_tokens=4, max_num_seqs=4)


@pytest.fixture(scope="module")
def store(trained_block):
    return AnswerStore(trained_block / "training")


@pytest.fixture(scope="module")
def prompts(store):
    return [store.read(number, "prompt").tolist() for number in range(2, 10, 2)]


def outcome(llm, prompts, params=GREEDY):
    results = llm.generate(prompts, params)
    return [x.token_ids for x in results], total(x.stats for x in results).mean_acceptance_length


def test_chains_and_trees_give_plain_decodings_ids_in_fewer_rounds(llm, llm_with, store):
    """A tree ends early where the head is unsure, so on a few prompts a chain can beat it."""
    prompts = [store.read(number, "prompt").tolist() for number in range(0, 60, 2)]
    assert "DSpark head" in repr(llm)
    (expected, _), (ids, chain) = outcome(llm_with(None), prompts), outcome(llm, prompts)
    assert ids == expected and chain > 2
    ids, tree = outcome(with_tree(llm, nodes=10), prompts)
    assert ids == expected and tree > chain
    assert outcome(blinded(llm), prompts)[1] < chain


def test_a_tree_that_never_ends_early_drafts_the_whole_block(llm, prompts, monkeypatch):
    monkeypatch.setattr("jspec.drafters.growth.LEAST_CHANCE", 0.0)
    results = with_tree(llm, nodes=12).generate(prompts, GREEDY)
    (expected, chain), stats = outcome(llm, prompts), total(x.stats for x in results)
    assert [x.token_ids for x in results] == expected
    assert stats.mean_acceptance_length > chain and stats.num_accepted_by_position[3] > 0


@pytest.mark.parametrize("options", [{"kernels": "xla"}, {"drafter_quantization": "int8"}], ids=str)
def test_it_drafts_as_well_on_xla_and_quantized(model, trained_block, llm, prompts, options):
    other = LLM(model, drafter=trained_block, num_draft_tokens=4, max_num_seqs=4, **options)
    (ids, length), (expected, usual) = outcome(other, prompts), outcome(llm, prompts)
    assert ids == expected and length == pytest.approx(usual, abs=0.3 * ("kernels" not in options))


def test_reused_prefixes_and_pauses_change_neither_tokens_nor_drafts(llm, prompts):
    longer = [
        prompt + ids[:26] for prompt, ids in zip(prompts, outcome(llm, prompts)[0], strict=True)
    ]
    paused = small_pool(llm, 128, prefix_caching=False)
    assert outcome(llm, longer) == outcome(small_pool(llm, 512, prefix_caching=False), longer)
    assert llm.generate(longer, GREEDY)[0].stats.num_cached_tokens >= 16
    assert outcome(paused, longer)[0] == outcome(llm, longer)[0]


def test_a_short_draft_still_has_pages_for_the_whole_block(model, trained_block, llm):
    one = engine_of(LLM(model, drafter=trained_block, num_draft_tokens=1))
    assert one.core.scheduler._lookahead == 4
    with pytest.raises(JspecError, match="at most 4 tokens"):
        LLM(model, drafter=trained_block, num_draft_tokens=5)


def test_it_drafts_after_the_text_that_a_grammar_forces(llm, llm_with, prompts):
    params = SamplingParams(temperature=0, structured_outputs={"regex": "([a-z]{2}, ){9}"})
    expected, _ = outcome(llm_with(None), prompts, params)
    for own in (llm, with_tree(llm)):
        ids, length = outcome(own, prompts, params)
        assert ids == expected and length > 1.5


def test_the_confidence_head_decides_how_long_each_rows_draft_is(
    model, trained_block, prompts, tmp_path
):
    def drafts_a_round(bias):
        head = shutil.copytree(trained_block, tmp_path / str(bias))
        tiny.edit_tensors(head, lambda x: x["confidence_head.proj.bias"].fill(bias))
        llm = with_tree(LLM(model, drafter=head, max_num_seqs=1), nodes=16, width=2)
        stats = total(x.stats for x in llm.generate(prompts, GREEDY))
        return stats.num_draft_tokens / stats.num_drafts

    assert drafts_a_round(-20) < 0.8 * drafts_a_round(20)


def test_the_loss_and_its_gradient_are_those_of_its_formula(model, trained_block, store):
    verifier, drafter = engine_of(LLM(model, drafter=trained_block, kernels="xla")).models
    borrowed, examples = Borrowed.of(drafter, verifier.norm), batches.load(store, [[1, 2]], 1, 100)

    def plain(head):
        final = borrowed.norm(jnp.asarray(examples.features[:, :, -1]))
        target, means = jax.nn.softmax(borrowed.lm_head.project(final)), []
        for depth, step in enumerate(unroll.unroll(head, borrowed, examples, 2)):
            p, log_q = (
                jnp.roll(target, -1 - depth, 1),
                jax.nn.log_softmax(step.logits(head, borrowed)),
            )
            acceptance = jax.lax.stop_gradient(jnp.minimum(p, jnp.exp(log_q)).sum(-1))
            doubt = optax.sigmoid_binary_cross_entropy(step.confidence, acceptance)
            means.append((doubt - (p * log_q).sum(-1)).mean(where=step.valid))
        return (means[0] + 0.8 * means[1]) / 1.8

    def ours(head):
        return losses.loss(head, borrowed, examples, 2, "cross-entropy")

    found, expected = (jax.jit(jax.value_and_grad(x))(drafter.head) for x in (ours, plain))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)


def test_the_markov_head_starts_as_the_mean_logits_after_each_token(
    model, trained_block, store, monkeypatch
):
    verifier, drafter = engine_of(LLM(model, drafter=trained_block, kernels="xla")).models
    borrowed, after = Borrowed.of(drafter, verifier.norm), defaultdict(list)
    for number in (1, 2, 3):
        text = [*store.read(number, "prompt"), *store.read(number, "answer")]
        final = verifier.norm(jnp.asarray(store.read(number, "features")[:, -1], jnp.float32))
        for token, logits in zip(text[1:-1], borrowed.lm_head.project(final[1:]), strict=True):
            after[token].append(logits - logits.mean())
    monkeypatch.setattr(bigram, "PRIOR_COUNT", 1e-6)
    examples, config = [batches.load(store, [[1, 2], [3]], 3, 100)], verifier.config
    table, rows = bigram.fit(borrowed, examples, config.vocab_size, config.hidden_size)
    assert max(map(len, after.values())) > 1
    means = np.array([np.mean(x, axis=0) for x in after.values()])
    np.testing.assert_allclose(table[list(after)] @ rows.T, means, atol=2e-3)

    # At a low rank, the weighted error is that of a truncated SVD.
    table, rows = bigram.fit(borrowed, examples, config.vocab_size, 3)
    of_drafts = [len(after.get(token, ())) + 1 for token in borrowed.token_ids.tolist()]
    weights = np.outer([len(x) for x in after.values()], of_drafts) ** 0.25
    error = np.linalg.norm(weights * (table[list(after)] @ rows.T - means))
    assert error == pytest.approx(np.linalg.norm(np.linalg.svdvals(weights * means)[3:]), rel=1e-3)


def test_unused_embedding_rows_may_hold_anything(model, trained_block, store):
    verifier, drafter = engine_of(LLM(model, drafter=trained_block, kernels="xla")).models
    borrowed, examples = Borrowed.of(drafter, verifier.norm), batches.load(store, [[1]], 1, 100)
    unused = np.setdiff1d(borrowed.token_ids, examples.next_tokens)[:2]
    spoiled = verifier.embedding.weight[...].at[unused].set(jnp.array([[np.nan], [np.inf]]))
    weights = new_weights(drafter.head.config, verifier, 0)
    weights = block_start.started(weights, borrowed._replace(embedding=Dense(spoiled)), [examples])
    assert all(np.isfinite(x).all() for x in weights.values())


def test_a_run_resumes_and_its_export_drafts_alike(
    model, prompts_file, trained_block, prompts, tmp_path, capsys
):
    head, out = shutil.copytree(trained_block, tmp_path / "head"), tmp_path / "out"
    flags = ["--method", "DSpark", "--unroll-steps", "4", "--epochs", "41"]
    assert run([*train_arguments(model, prompts_file, head), *flags]) == 0
    assert "Resuming at step" in capsys.readouterr().err
    assert run(["export", "--model", str(model), "--drafter", str(head), "--out", str(out)]) == 0
    assert "lm_head.weight added" in capsys.readouterr().out
    first, second = (
        outcome(LLM(model, drafter=x, num_draft_tokens=4), prompts) for x in (head, out)
    )
    assert first == second


def test_doctor_finds_shifted_taps_and_the_wrong_first_slot(
    model_copy, prompts_file, tmp_path, capsys
):
    def louder_layers(tensors):  # As they are, the layers hardly change the residual stream.
        tensors |= {name: 20 * x for name, x in tensors.items() if "down_proj" in name}

    model, head = model_copy, tmp_path / "head"
    tiny.edit_tensors(model, louder_layers)
    flags = ["--method", "dspark", "--unroll-steps", "3"]
    assert run([*train_arguments(model, prompts_file, head), *flags]) == 0
    right = {"aux_hidden_state_layer_ids": [0, 1, 2], "sample_from_anchor": True}
    tiny.edit_config(head, aux_hidden_state_layer_ids=[1, 2, 3], sample_from_anchor=False)
    assert run(["doctor", "--model", str(model), "--drafter", str(head)]) == 0
    found = re.search("--drafter-overrides '(.*)'", capsys.readouterr().out)
    assert json.loads(found[1]) == right


def test_it_drafts_alike_over_a_mesh(model, trained_block):
    (report,) = compare(OVER_8, model=model, drafter=trained_block)
    assert sum(accepted for _, accepted in report["outputs"]) > 10

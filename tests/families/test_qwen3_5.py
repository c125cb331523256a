"""Qwen3.5 and Qwen3-Next, on tiny random weights."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from jspec import LLM, JspecError, SamplingParams, functional
from jspec.api.llm import engine_of
from jspec.cli.main import run
from jspec.decoding import programs
from jspec.families.checkpoint import Checkpoint
from jspec.ops.attention import consecutive_pages
from jspec.stores.base import Placement
from tests import quantizers, tiny, tiny_hybrid
from tests.conftest import made_once
from tests.helpers import (
    assert_bfloat16_logits,
    model_logits,
    small_pool,
    tiered,
    train_arguments,
    transformers_model,
    variant,
    with_tree,
)

pytestmark = pytest.mark.oracle

GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
IDS = np.random.default_rng(0).integers(256, size=(2, 300))


@pytest.fixture(scope="module")
def folder():
    return made_once("hybrid", tiny_hybrid.write)


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, max_num_seqs=4)


@pytest.fixture(scope="module")
def expected(folder):
    reference = transformers_model(folder)
    return lambda prompt, count=GREEDY.max_tokens: greedy(reference, prompt, count)


def greedy(reference, prompt, count):
    import torch

    ids = reference.generate(
        torch.tensor([prompt]), do_sample=False, max_new_tokens=count, eos_token_id=None
    )
    return ids[0, len(prompt) :].tolist()


@pytest.mark.parametrize("family", tiny_hybrid.FAMILIES)
def test_logits_match_transformers(tmp_path, family):
    import torch

    tiny_hybrid.write(tmp_path, family)
    ours = model_logits(Checkpoint.open(tmp_path).load(), IDS[:, :40])
    theirs = transformers_model(tmp_path)(torch.tensor(IDS[:, :40])).logits
    np.testing.assert_allclose(ours, theirs, atol=2e-4)


@pytest.mark.slow
def test_bfloat16_logits_match_transformers(folder, tmp_path):
    transformers_model(folder, "bfloat16").save_pretrained(tmp_path)
    ours = model_logits(Checkpoint.open(tmp_path, "bfloat16").load(), IDS[:, :24])
    assert_bfloat16_logits(tmp_path, IDS[:, :24], ours)


@pytest.mark.parametrize(
    ("family", "kernels"),
    tiered([("dense", "xla"), ("moe", "auto"), ("next", "auto")], slow=[("dense", "xla")]),
)
def test_greedy_ids_match_transformers_over_thousands_of_tokens(tmp_path, family, kernels):
    import torch

    tiny_hybrid.write(tmp_path, family)
    # The bias keeps the text among a few tokens, so that n-gram drafts are often partly right.
    bias = dict.fromkeys(range(6), 50.0)
    params = SamplingParams(temperature=0, max_tokens=3000, logit_bias=bias)
    llm = LLM(tmp_path, drafter="ngram", num_draft_tokens=4, kernels=kernels)
    (result,) = llm.generate(prompt := IDS[0].tolist(), params)
    logits = transformers_model(tmp_path)(torch.tensor([prompt + result.token_ids])).logits
    assert result.token_ids == logits[0, len(prompt) - 1 : -1, :6].argmax(-1).tolist()
    assert 300 < result.stats.num_accepted_tokens < result.stats.num_draft_tokens - 300


def test_prompts_of_any_length_share_a_batch_and_its_slots(llm, expected):
    prompts = [IDS[0, :length].tolist()[::-1] for length in (1, 2, 17, 300, 33, 1, 64)]
    results = llm.generate(prompts, GREEDY)
    assert [x.token_ids for x in results] == list(map(expected, prompts))
    assert "MTP head" in engine_of(llm).setup.description


def test_a_prefix_is_reused_from_where_its_state_was_saved(llm, expected):
    document = IDS[1, :100].tolist()
    first, second, third = (document + IDS[0, x : x + 70].tolist() for x in (0, 70, 140))
    # The second question finds where they part, and the third starts there. The rest start later.
    prompts = [first, second, third, third, [*third[:-1], 7]]
    for batches in ([[x] for x in prompts], [prompts]):
        own = variant(llm)
        results = [x for batch in batches for x in own.generate(batch, GREEDY)]
        assert [x.token_ids for x in results] == list(map(expected, prompts))
        assert [x.stats.num_cached_tokens for x in results] == [0, 0, 96, 160, 160]


@pytest.mark.slow
def test_a_single_slot_keeps_a_document_that_many_questions_share(llm):
    llm = variant(llm, limits=replace(engine_of(llm).setup.limits, slots=1))
    prompts = [[*IDS[1, :100].tolist(), *[token] * 80] for token in range(5)]
    cached = [llm.generate(x, GREEDY)[0].stats.num_cached_tokens for x in prompts]
    assert cached == [0, 0, 96, 96, 96]


def test_a_prefix_whose_state_was_evicted_is_read_again(llm, expected):
    llm, prompts = variant(llm), [IDS[0, start : start + 40].tolist() for start in range(5)]
    llm.generate(prompts, GREEDY)  # Four states are kept.
    results = llm.generate([prompts[4], prompts[0]], GREEDY)
    assert [x.stats.num_cached_tokens for x in results] == [32, 0]
    assert [x.token_ids for x in results] == [expected(prompts[4]), expected(prompts[0])]


@pytest.mark.slow
def test_a_paused_request_goes_on_as_it_would_have(llm, expected, monkeypatch):
    llm, paused = small_pool(llm, 192), []
    scheduler = engine_of(llm).core.scheduler
    pause = scheduler.pause
    monkeypatch.setattr(scheduler, "pause", lambda row: (paused.append(row), pause(row)))
    prompts = [IDS[0, start : start + 20].tolist() for start in range(4)]
    results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=80, ignore_eos=True))
    assert [x.token_ids for x in results] == [expected(x, 80) for x in prompts]
    assert paused


@pytest.mark.slow
def test_a_grammar_gives_plain_decodings_text(llm):
    llm = variant(llm, plans=[engine_of(llm).plan])  # A head this large would never be run.
    params = SamplingParams(seed=1, structured_outputs={"regex": "[a-z]{6}, and then [0-9]{5}"})
    plain = variant(llm, plans=engine_of(llm).without_drafter().setup.plans)
    (ours,), (theirs,) = (x.generate([5, 6, 7], params) for x in (llm, plain))
    assert (ours.token_ids, ours.stats.num_accepted_tokens > 0) == (theirs.token_ids, True)


@pytest.mark.slow
def test_the_functional_api_starts_each_row_afresh(llm, expected):
    weights, lengths = functional.get_weights(llm), np.array([300, 9])
    state = functional.make_state(weights, GREEDY, batch_size=2, max_prompt_length=300)
    for ids in (IDS[::-1], IDS):
        state = functional.prefill(weights, state, ids, lengths, jax.random.key(0))
        while not functional.read(state).finished.all():
            state = functional.run_round(weights, state)
    prompts = [row[:length].tolist() for row, length in zip(IDS, lengths, strict=True)]
    assert functional.read(state).token_ids.tolist() == list(map(expected, prompts))


@pytest.mark.slow
def test_new_weights_reach_the_recurrent_layers(folder, tmp_path):
    other, _ = tiny_hybrid.random_models("dense", noise=0.3)
    llm, prompt = LLM(folder, drafter=None), IDS[0, :40].tolist()
    llm.generate(prompt, GREEDY)  # This saves a state, which the new weights must not use.
    llm.update_weights({name: x.numpy() for name, x in other.state_dict().items()})
    llm.update_weights({"mtp.norm.weight": np.zeros(tiny.HIDDEN)})  # No head drafts here.
    assert llm.generate(prompt, GREEDY)[0].token_ids == greedy(other, prompt, GREEDY.max_tokens)


@pytest.mark.slow
def test_an_fp8_checkpoint_runs_as_its_dequantized_twin(folder, tmp_path):
    skip = ("embed_tokens", "conv1d", "in_proj_a", "in_proj_b", "fc")
    fp8, twin = quantizers.quantize(folder, tmp_path / "fp8", "fine-grained fp8", skip)
    ours, theirs = (
        LLM(x, num_draft_tokens=2, dtype="float32").generate(IDS[0, :40].tolist(), GREEDY)[0]
        for x in (fp8, twin)
    )
    assert ours.token_ids == greedy(transformers_model(twin), IDS[0, :40].tolist(), 24)
    assert ours.stats.num_accepted_tokens == theirs.stats.num_accepted_tokens


@pytest.mark.slow
def test_a_head_can_be_trained_for_it(folder, prompts_file, tmp_path, expected):
    assert run(train_arguments(folder, prompts_file, tmp_path / "head")) == 0
    llm = LLM(folder, drafter=tmp_path / "head", num_draft_tokens=2)
    (result,) = llm.chat([{"role": "user", "content": "a12"}], GREEDY)
    assert result.token_ids == expected(result.prompt_token_ids)
    assert result.stats.num_accepted_tokens > 0


def test_a_nan_reaches_only_the_tokens_after_it(folder):
    decoder = Checkpoint.open(folder).load()
    tables, pages = consecutive_pages(1, 8)
    at, x = Placement.chain(tables, jnp.zeros(1, int), 8), decoder.embed(IDS[:1, :8])
    first = jax.jit(lambda x: decoder(x, at, decoder.empty_cache(pages), [1]).features[0][0])
    sound, broken = first(x), first(x.at[0, 2].set(jnp.nan))
    np.testing.assert_array_equal(broken[:2], sound[:2])
    assert np.isnan(broken[2:]).all()  # also past the convolution's reach


@pytest.mark.slow
def test_no_program_copies_the_pool_of_states(llm):
    engine = engine_of(llm)
    model, weights = programs.ModelDef.of(engine.models)
    with engine.models.verifier.kernels.in_use():
        pool, _ = cache = jax.eval_shape(lambda: engine.models.verifier.empty_cache(9, 8192))
    state = programs.empty.eval_shape(model, weights, 4, 64, 9)._replace(cache=cache)
    batch = programs.Batch(np.zeros((1, 4), np.int32), np.zeros((1, 4, 4), np.int32))
    calls = [
        programs.rounds.lower(model, weights, state, batch, np.ones(1, np.int32), engine.plan),
        programs.prefill.lower(model, weights, state, batch, batch.slots, None, 16),
    ]
    for call in calls:
        assert call.compile().memory_analysis().temp_size_in_bytes < pool.matrices.size


def test_the_published_layout_loads_without_a_tower_and_then_refuses_images(tmp_path):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    text = tiny_hybrid.config_of("dense").to_dict()
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config).requires_grad_(False)
    model.save_pretrained(tmp_path)
    tiny.write_tokenizer(tmp_path)
    tiny.edit_tensors(tmp_path, lambda x: [x.pop(name) for name in list(x) if "visual" in name])
    ours = model_logits(Checkpoint.open(tmp_path).load(), IDS[:, :8])
    np.testing.assert_allclose(ours, model(torch.tensor(IDS[:, :8])).logits, atol=1e-5)
    image = {"type": "image", "image": Image.new("RGB", (32, 32))}
    with pytest.raises(JspecError, match="no vision tower"):
        LLM(tmp_path).chat([{"role": "user", "content": [image]}])


def test_it_cannot_be_a_draft_model(model, folder):
    with pytest.raises(JspecError, match="Gated DeltaNet layers cannot be a draft model"):
        LLM(model, drafter=folder)


@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_the_engine_chooses_only_among_chains(folder, kernels):
    plans = engine_of(LLM(folder, kernels=kernels)).setup.plans
    assert len(plans) > 1 and not any(plan.shape.branches for plan in plans)


@pytest.mark.slow
def test_the_single_draft_of_a_batch_gives_transformers_ids(llm, expected):
    prompts = IDS[:, :9].tolist()
    results = variant(llm, plans=[engine_of(llm).setup.plans[1]]).generate(prompts, GREEDY)
    assert [x.token_ids for x in results] == list(map(expected, prompts))
    assert list(results[0].stats.num_rounds_by_draft_size) == [1]


def test_a_tree_is_refused(llm):
    with pytest.raises(JspecError, match="Recurrent layers can verify a chain"):
        with_tree(llm).generate([1, 2], GREEDY)

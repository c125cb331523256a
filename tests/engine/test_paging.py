"""Reused prefixes and a pool that runs out, on tiny random weights in float32."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jspec import LLM, JspecError, SamplingParams
from jspec.api.llm import engine_of
from jspec.cpu.calls import padded_channels
from jspec.engine.runner import Runner
from jspec.engine.scheduler import Scheduler, extend_keys
from jspec.stores.page_pool import PagePool
from tests import tiny
from tests.helpers import assert_no_page_is_held, small_pool, tiered, variant

TEXT = np.random.default_rng(0).integers(256, size=1000).tolist()
SEEDED = SamplingParams(temperature=0.5, seed=1, max_tokens=40, ignore_eos=True)


def story(result):
    """The tokens, and which of them were accepted drafts."""
    return result.token_ids, result.origins, result.stats.num_draft_tokens


@pytest.fixture
def pauses(monkeypatch):
    seen, pause = [], Scheduler.pause
    monkeypatch.setattr(Scheduler, "pause", lambda *x: seen.append(x[1]) or pause(*x))
    return seen


@pytest.mark.parametrize(
    "drafter",
    tiered([None, "ngram", "eagle3", "tree", "model"], ["eagle3", "tree"], ["model", "ngram"]),
)
def test_a_reused_prefix_gives_the_same_tokens_and_the_same_drafts(llm_with, model, drafter):
    llm = variant(llm_with(model if drafter == "model" else drafter))
    (first,) = llm.generate(TEXT[:70], SEEDED)
    # The next turn, then texts that part inside a page, at its end, and one token after that.
    prompts = [TEXT[:70] + first.token_ids + [7], *([*TEXT[:n], 299, 5] for n in (40, 48, 49))]
    ours = [llm.generate(prompt, SEEDED)[0] for prompt in prompts]
    without = variant(llm, prefix_caching=False)
    fresh = [without.generate(prompt, SEEDED)[0] for prompt in prompts]
    assert [x.stats.num_cached_tokens for x in (first, *ours)] == [0, 96, 32, 32, 48]
    assert [x.stats.num_cached_tokens for x in fresh] == [0] * 4
    assert list(map(story, ours)) == list(map(story, fresh))
    assert drafter in (None, "ngram") or sum(x.stats.num_accepted_tokens for x in ours) > 10


def test_the_drafters_pages_hold_what_it_would_compute_itself(llm_with):
    """Acceptance barely shows one wrong entry, so this compares the first draft's state."""

    def state(llm, prompt):
        llm.generate(prompt, replace(SEEDED, max_tokens=1))
        return np.asarray(engine_of(llm).core.runner.state.drafter.output[0])

    llm, fresh = (variant(llm_with("eagle3"), prefix_caching=x) for x in (True, False))
    llm.generate(TEXT[:70], SEEDED)
    for prompt in ([*TEXT[:n], 299, 5] for n in (47, 48, 49)):
        np.testing.assert_allclose(state(llm, prompt), state(fresh, prompt), atol=1e-4)


def test_n_samples_read_their_prompt_once(llm_with):
    llm, params = variant(llm_with("eagle3")), replace(SEEDED, n=6)
    ours, fresh = (
        x.generate(TEXT[:600], params) for x in (llm, variant(llm, prefix_caching=False))
    )
    assert [x.stats.num_cached_tokens for x in ours] == [0] + [592] * 5
    assert list(map(story, ours)) == list(map(story, fresh))
    assert len({tuple(x.token_ids) for x in ours}) == 6


def test_prompt_logprobs_cover_a_prompt_that_is_cached(llm_with):
    llm, params = variant(llm_with("eagle3")), replace(SEEDED, prompt_logprobs=1, max_tokens=1)
    first, (_, second) = (
        llm.generate(TEXT[:300], params),
        llm.generate([[5] * 9, TEXT[:300]], params),
    )
    values = [[x.logprob for x in result.prompt_logprobs[1:]] for result in (*first, second)]
    assert (len(values[1]), second.stats.num_cached_tokens) == (299, 0)
    np.testing.assert_allclose(*values, atol=1e-4)
    assert llm.generate(TEXT[:300], SEEDED)[0].stats.num_cached_tokens == 288


@pytest.mark.slow
@pytest.mark.parametrize("caching", [True, False])
def test_paused_requests_resume_with_the_same_tokens(llm_with, pauses, caching):
    llm = small_pool(llm_with("eagle3"), 192, prefix_caching=caching)
    penalties = {"frequency_penalty": 0.5, "repetition_penalty": 1.2, "logprobs": 0}
    params = replace(SEEDED, max_tokens=120, prompt_logprobs=0, **penalties)
    prompts = [TEXT[i : i + 20] for i in range(0, 100, 20)]
    together = llm.generate(prompts, params)
    assert len(pauses) >= 3
    for ours, (alone,) in zip(together, (llm.generate(x, params) for x in prompts), strict=True):
        assert (story(ours), len(ours.prompt_logprobs)) == (story(alone), 20)
        assert ours.cumulative_logprob == pytest.approx(alone.cumulative_logprob, abs=1e-2)
    assert_no_page_is_held(engine_of(llm))


def with_first_pool(llm, pages):
    return variant(llm, limits=replace(engine_of(llm).setup.limits, first_pages=pages))


@pytest.mark.slow
def test_the_pool_grows_when_requests_need_it(llm_with, pauses, monkeypatch):
    monkeypatch.setattr("jspec.engine.cache_memory.POOL_GROWTH", 100)  # to a size that is compiled
    llm, params = llm_with("eagle3"), replace(SEEDED, max_tokens=200)
    expected, growing = llm.generate(TEXT[:20], params), with_first_pool(llm, 13)
    assert story(*growing.generate(TEXT[:20], params)) == story(*expected)
    assert (engine_of(growing).core.scheduler.pool_size, len(pauses)) == (257, 1)


@pytest.mark.slow
def test_a_pool_that_memory_no_longer_holds_gives_way_to_a_smaller(llm_with, monkeypatch, caplog):
    allocate, most = Runner.allocate, {"pages": 13}

    def limited(runner, pages):
        if pages > most["pages"]:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return allocate(runner, pages)

    monkeypatch.setattr(Runner, "allocate", limited)
    llm = with_first_pool(llm_with("eagle3"), 13)
    with pytest.raises(JspecError, match=r"no memory left for a cache of .* kv_cache_memory_bytes"):
        llm.generate(TEXT[:500], SEEDED)
    assert llm.generate(TEXT[:20], SEEDED)[0].finish_reason == "length"
    most["pages"] = 70
    engine = engine_of(llm)
    engine.core.memory.take_all()
    assert (engine.core.scheduler.pool_size, "cache of only 1024 tokens" in caplog.text) == (
        65,
        True,
    )


def test_a_containers_limit_bounds_the_pool(model, monkeypatch, tmp_path):
    monkeypatch.setattr("jspec.loading.limits.CONTAINER_MEMORY", limit := tmp_path / "memory.max")
    sizes = []
    for text in ("max\n", "4000000\n"):
        limit.write_text(text)
        sizes.append(engine_of(LLM(model, drafter=None)).setup.limits.pages)
    assert sizes[0] == 513 > 4_000_000 / 2 / 6144 >= sizes[1]


@pytest.mark.slow
def test_a_request_of_32k_tokens_runs_beside_63_short_ones(model_copy, pauses):
    """Slots of equal size would need 64 times 32k tokens, and this pool has 40k."""
    tiny.edit_config(model_copy, max_position_embeddings=2**15)
    token_bytes = tiny.LAYERS * 2 * tiny.KV_HEADS * padded_channels(tiny.HEAD_DIM) * 4
    llm = LLM(model_copy, drafter=None, max_num_seqs=64, kv_cache_memory_bytes=40_000 * token_bytes)
    engine, prompts = engine_of(llm), [(TEXT * 33)[:32_700], *(TEXT[i : i + 9] for i in range(63))]
    requests = engine.requests.build_all(prompts, list, SEEDED)
    for _, result in engine.complete(requests):
        assert len(result.token_ids) == 40
    assert (pauses, engine.core.scheduler._largest_batch) == ([], 64)


def test_prefixes_are_evicted_last_and_from_their_end():
    pool, keys = PagePool(6), []
    extend_keys(keys, TEXT[:49], (), None)
    pages = pool.allocate(4)
    for key, page in zip(keys, pages[:3], strict=True):
        pool.publish(key, page)
    pool.release(pages)
    assert sorted(pool.allocate(2)) == [4, 5]
    assert pool.lookup(keys) == [1, 2, 3]
    assert (pool.allocate(1), pool.lookup(keys)) == ([3], [1, 2])


def test_the_option_takes_only_a_flag(model):
    assert not engine_of(LLM(model, enable_prefix_caching=False)).setup.prefix_caching
    with pytest.raises(JspecError, match="enable_prefix_caching must be true or false"):
        LLM(model, enable_prefix_caching="no")

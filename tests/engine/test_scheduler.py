"""Continuous batching, on tiny random weights."""

import gc
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product

import jax
import numpy as np
import pytest
from tqdm import tqdm

from jspec import LLM, SamplingParams
from jspec.api.llm import engine_of
from jspec.engine.runner import Runner
from tests import tiny
from tests.helpers import assert_no_page_is_held, compilations, steer, tiered, variant


def seeded(seed=1, **changes):
    usual = {"temperature": 0.5, "max_tokens": 30, "seed": seed, "ignore_eos": True}
    return SamplingParams(**usual | changes)


def ids(results):
    return [result.token_ids for result in results]


@pytest.fixture(scope="module", params=tiered(["cpu", "xla"], quick=["cpu"], slow=["xla"]))
def warm(model, trained_head, request):
    """Default settings, with one shape of draft. The others would only add to the compile time."""
    llm = LLM(model, drafter=trained_head, max_num_seqs=4, kernels=request.param)
    plain, *drafts = engine_of(llm).core.sizer.plans
    llm = variant(llm, plans=[plain, [x for x in drafts if x.shape.nodes <= 7][-1]])
    llm.warmup()
    return llm


@pytest.fixture
def calls(monkeypatch):
    """Record (slots wanted, rows) for each call to the device."""
    seen, decode = [], Runner.decode

    def recording(self, rounds):
        seen.append((len(rounds.rows), rounds.size))
        decode(self, rounds)

    monkeypatch.setattr(Runner, "decode", recording)
    return seen


def mixed(count):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(256, size=size).tolist() for size in rng.choice([1, 5, 70, 400], count)]
    return prompts, [seeded(i, max_tokens=int(rng.choice([1, 4, 20, 50]))) for i in range(count)]


def test_slots_are_refilled_and_results_keep_their_order(warm, calls):
    prompts, params = mixed(40)
    results = warm.generate(prompts, params)
    busy = [wanted for wanted, _ in calls]
    assert busy == sorted(busy, reverse=True)  # full, until nothing waits
    assert (calls[0], calls[-1][1]) == ((4, 4), 1 if busy[-1] == 1 else 4)
    assert [x.prompt_token_ids for x in results] == prompts
    assert ids(results) == [
        warm.generate(*one)[0].token_ids for one in zip(prompts, params, strict=True)
    ]


def test_a_seed_gives_plain_decodings_text_whatever_shapes_the_rounds_take(
    warm, llm_with, monkeypatch
):
    prompts, params = mixed(12)
    expected, rng = ids(llm_with(None).generate(prompts, params)), np.random.default_rng(0)
    steer(monkeypatch, lambda x: x.plans[rng.integers(2)], lambda: int(rng.integers(1, 4)))
    results = warm.generate(prompts, params)
    assert ids(results) == expected
    assert {size for x in results for size in x.stats.num_rounds_by_draft_size} == {
        0,
        engine_of(warm).plan.shape.nodes,
    }


def test_the_drafter_misses_nothing_while_it_rests(warm, monkeypatch):
    def origins(resting):
        """The rounds after the first `resting`, which add one token each."""
        plans = iter([engine_of(warm).core.sizer.plans[0]] * resting)
        steer(monkeypatch, lambda sizer: next(plans, sizer.plans[1]))
        return [
            chunk.origins
            for chunk in warm.stream(prompt, seeded(temperature=0, max_tokens=resting + 40))
        ]

    prompt = [5, 6, 7]
    rested = origins(70)[70:]  # longer than the backlog
    prompt += warm.generate(prompt, seeded(temperature=0, max_tokens=70))[0].token_ids
    assert rested == origins(0)
    assert any("accepted" in round_ for round_ in rested)


def test_after_warm_up_nothing_compiles(warm, monkeypatch):
    warm = variant(warm, plans=engine_of(warm).core.sizer.plans)
    warm.warmup()  # The fixture's code may have been freed after an earlier test.
    key, rng = jax.random.key(1), np.random.default_rng(0)
    prompts = [rng.integers(256, size=size).tolist() for size in rng.geometric(0.01, 200)]
    steer(monkeypatch, lambda sizer: sizer.plans[rng.integers(2)])
    every = {"logprobs": 20, "prompt_logprobs": 2, "logprobs_mode": "processed", "stop": "abc"}
    with compilations() as events:
        for group in np.split(np.arange(200), [1, 3, 6, 15]):
            warm.generate(
                [prompts[i] for i in group], [seeded(max_tokens=1 + i % 7) for i in group]
            )
        warm.generate([[1] * 1000, [2]], seeded(key, max_tokens=None, top_k=3, n=2, **every))
        list(warm.stream("x", seeded(None, logit_bias={3: 1}, repetition_penalty=1.2)))
    assert events == []


@pytest.mark.parametrize("slots", [1, 2, 8, 64, 1000])
@pytest.mark.parametrize("kernels", ["cpu", "xla"])
def test_warm_up_has_at_most_seven_rounds_for_any_number_of_slots(model, slots, kernels):
    """Five more programs make the state, admit a request, read a key, and prefill in two sizes."""
    engine = engine_of(LLM(model, max_num_seqs=slots, kernels=kernels))
    sizes = engine.setup.limits.batch_sizes
    assert (sizes[0], sizes[-1]) == (1, slots)
    assert 2 * len(sizes) <= sum(len(engine.core.sizer.plans_for(size)) for size in sizes) <= 7


def test_memory_does_not_grow_with_the_number_of_prompts(llm_with, monkeypatch):
    def peak(count):
        sizes, wait = [], Runner.wait

        def measuring(runner):
            results = wait(runner)
            runner._fetcher.submit(int).result()  # It has let go of the last results.
            sizes.append(sum(x.nbytes for x in jax.live_arrays()))
            return results

        gc.collect()
        with monkeypatch.context() as patch:
            patch.setattr(Runner, "wait", measuring)
            llm_with(None).generate(["abc"] * count, seeded(max_tokens=2))
        return max(sizes)

    assert peak(8) >= peak(200)


def test_a_stream_gets_a_round_for_each_chunk_of_a_long_prompt(warm):
    order, engine = [], engine_of(warm)
    requests = [engine.requests.build([3] * size, seeded()) for size in (2, 1000)]
    jobs = [engine.job(request, streaming=True) for request in requests]
    for job in jobs:
        job.deliver = lambda _, job=job: order.append(job)
    engine.submit(jobs)
    assert_no_page_is_held(engine)
    assert order.index(jobs[1]) >= 1000 // 256 + 1


def test_short_prompts_share_a_chunk(warm, monkeypatch):
    chunks, prefill = [], Runner.prefill

    def recording(self, spans, *rest):
        chunks.append([span.end - span.start for span in spans])
        prefill(self, spans, *rest)

    monkeypatch.setattr(Runner, "prefill", recording)
    warm.generate([[201] * 65, [202] * 61, [203] * 50, [204] * 40], seeded(max_tokens=1))
    assert chunks == [[64, 60, 49, 39]]


def test_the_device_runs_the_next_round_while_a_chunk_is_read(warm):
    stream = warm.stream("abc", seeded())
    next(stream)
    assert engine_of(warm).core.runner.busy
    stream.close()


def test_closing_a_stream_frees_its_slot_within_a_round(warm, calls):
    expected = warm.generate("abc", seeded())[0].token_ids
    kept, closed = (warm.stream(x, seeded(max_tokens=n)) for x, n in (("abc", 30), ("x", 900)))
    chunks = [next(kept)]
    next(closed)
    closed.close()
    calls.clear()
    assert [i for chunk in (*chunks, *kept) for i in chunk.token_ids] == expected
    assert set(calls) == {(1, 1)}
    assert_no_page_is_held(engine_of(warm))


@pytest.mark.parametrize("moment", ["decode", "wait"])
def test_ctrl_c_leaves_the_llm_usable(warm, monkeypatch, moment):
    expected, real = warm.generate("abc", seeded())[0].token_ids, getattr(Runner, moment)

    def interrupted(self, *arguments):
        consumed, result = self.state, real(self, *arguments)
        if moment == "wait" and not result:
            return result
        self._state = consumed  # the worst case: before the result is stored
        signal.default_int_handler(signal.SIGINT, None)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Runner, moment, interrupted)
        warm.generate(["x"] * 50, seeded(max_tokens=200))
    assert warm.generate("abc", seeded())[0].token_ids == expected
    assert_no_page_is_held(engine_of(warm))


def test_threads_and_open_streams_may_outnumber_the_slots(warm):
    params = [seeded(seed) for seed in range(6)]
    expected = ids(warm.generate(["abc"] * 6, params))
    streams = [warm.stream("abc", own) for own in params]
    firsts = [next(stream) for stream in streams]
    streamed = [
        [i for x in (a, *b) for i in x.token_ids] for a, b in zip(firsts, streams, strict=True)
    ]
    with ThreadPoolExecutor(6) as pool:
        threaded = ids(pool.map(lambda own: warm.generate("abc", own)[0], params))
    assert streamed == threaded == expected


def test_progress_is_shown(warm, monkeypatch, capsys):
    monkeypatch.setattr("jspec.api.llm.tqdm", lambda *a, **x: tqdm(*a, **x | {"delay": 0}))
    warm.generate(["a"] * 5, seeded(max_tokens=1))
    assert "5/5" in capsys.readouterr().err


@pytest.mark.slow
def test_under_the_block_rule_only_unseeded_requests_go_without_drafts(model, tmp_path):
    llm = LLM(model, drafter=tiny.write_eagle1(tmp_path), verification="block", max_model_len=256)
    with pytest.warns(UserWarning, match="accepted in only|seldom accepted"):
        fixed, free = (llm.generate("a", seeded(x, max_tokens=250))[0].stats for x in (1, None))
    assert (list(fixed.num_rounds_by_draft_size), min(free.num_rounds_by_draft_size)) == ([2], 0)


@pytest.mark.sweep
def test_a_thousand_prompts_with_default_settings(model, trained_head):
    prompts, params = mixed(1000)
    results = LLM(model, drafter=trained_head).generate(prompts, params)
    alone = LLM(model, drafter=None, max_num_seqs=1).generate(prompts[::20], params[::20])
    assert [len(x.token_ids) for x in results] == [own.max_tokens for own in params]
    assert ids(results[::20]) == ids(alone)


def test_before_warm_up_a_lone_request_does_not_inherit_the_last_batch(llm_with, calls):
    llm = variant(llm_with(None))
    stopped = llm.generate(["x"] * 4, seeded(logit_bias={64: 100.0}, stop="aaa"))
    assert ([x.finish_reason for x in stopped], calls[-1]) == (["stop"] * 4, (4, 4))
    llm.generate("x", seeded(max_tokens=2))
    assert calls[-1] == (1, 1)


def test_prices_cut_the_tree_and_leave_the_text(model, trained_head, monkeypatch):
    llm = LLM(model, drafter=trained_head, max_num_seqs=4)
    plan = engine_of(llm).plan
    results = variant(llm, plans=[replace(plan, prunes=False)]).generate([5, 6, 7], seeded())
    for price in (1.1, 0.1, 0.0):
        steer(monkeypatch, lambda _: plan, price=price)
        results += llm.generate([5, 6, 7], seeded())
    uncut, none, few, all_ = (x.stats for x in results)
    assert ids(results) == ids(results[:1]) * 4
    assert (all_.num_drafts, all_.num_draft_tokens) == (uncut.num_drafts, uncut.num_draft_tokens)
    assert none.num_draft_tokens == 0 < few.num_accepted_tokens
    assert few.num_draft_tokens / few.num_drafts < all_.num_draft_tokens / all_.num_drafts - 1


@pytest.mark.parametrize("drafts", tiered(["auto", 3, 0], slow=["auto", 3, 0]))
def test_after_a_servers_warm_up_no_grammar_or_prediction_compiles(model, trained_head, drafts):
    llm = LLM(model, drafter=trained_head, num_draft_tokens=drafts, max_num_seqs=4)
    engine_of(llm).warmup(serving=True)
    with compilations() as events:
        for n, seed in ((1, None), (2, 0), (4, None)):
            for grammar, text in product((None, {"regex": "[ab]{9}c"}), (None, "abba")):
                own = {"structured_outputs": grammar, "prediction": text, "max_tokens": 12}
                llm.generate("a", SamplingParams(n=n, seed=seed, **own))
    assert events == []

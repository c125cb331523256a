"""What callers of one engine may share, and what they may not. Tiny random weights."""

import gc
import multiprocessing
from collections import Counter

import pytest

from jspec import LLM, JspecError, SamplingParams
from jspec.api.job import Job
from jspec.api.llm import engine_of
from jspec.engine.work import Owner
from jspec.text.guide import Guide
from tests.helpers import assert_no_page_is_held, small_pool, variant

LONG = {"max_tokens": 150, "ignore_eos": True, "seed": 1}


@pytest.fixture
def llm(llm_with):
    return variant(llm_with(None))


def submit(llm, owner, prompt="abc", **settings):
    engine = engine_of(llm)
    params = SamplingParams(**LONG | settings)
    requests = engine.requests.build_all([prompt], engine.requests.encode, params)
    jobs = [engine.job(request, streaming=True) for request in requests]
    for job in jobs:
        job.owner, job.chunks = owner, []
        job.deliver = job.chunks.append
    engine.submit(jobs)
    return jobs


def slots_after(llm, steps):
    for _ in range(steps):
        engine_of(llm).step()
    return Counter(row.job.owner for row in engine_of(llm).core.scheduler.running)


def ids(jobs):
    return [[i for chunk in job.chunks for i in chunk.token_ids] for job in jobs]


def test_only_equal_salts_share_pages(llm):
    def cached(salt):
        (result,) = llm.generate("a" * 40, SamplingParams(max_tokens=1, cache_salt=salt))
        return result.stats.num_cached_tokens

    assert list(map(cached, [None, "a", "None", "\ud800", "a", None])) == [0, 0, 0, 0, 32, 32]
    with pytest.raises(JspecError, match="cache_salt must be a string"):
        SamplingParams(cache_salt="")


def test_calls_and_clients_share_the_slots_and_keep_their_text(llm):
    first, second, other = Owner("a", 1), Owner("a", 2), Owner("b", 3)
    many = submit(llm, first, n=8)
    assert slots_after(llm, 3) == {first: 4}
    submit(llm, second, n=8)
    assert slots_after(llm, 3) == {first: 2, second: 2}
    submit(llm, other, n=8)
    assert slots_after(llm, 3) == {first: 1, second: 1, other: 2}
    assert_no_page_is_held(engine_of(llm))
    assert ids(many) == [x.token_ids for x in llm.generate("abc", SamplingParams(**LONG, n=8))]


def test_a_client_with_many_calls_cannot_keep_another_waiting(llm):
    for call in range(20):
        submit(llm, Owner("a", call))
    slots_after(llm, 2)
    submit(llm, Owner("b"))
    assert slots_after(llm, 1)[Owner("b")] == 1


def test_a_call_that_holds_every_page_gives_some_up(llm_with):
    llm = small_pool(llm_with(None), 192)
    submit(llm, Owner(call=1), "a" * 8, n=2, max_tokens=180)
    assert slots_after(llm, 75) == {Owner(call=1): 2}
    submit(llm, Owner(call=2), "b" * 40)
    assert slots_after(llm, 1)[Owner(call=2)] == 1


def test_each_clients_calls_share_its_slots(llm):
    for client in "ab":
        submit(llm, Owner(client, 1), n=4)
    slots_after(llm, 2)
    for client in "ba":
        submit(llm, Owner(client, 2))
        assert slots_after(llm, 1)[Owner(client, 2)] == 1


def test_a_prompt_that_has_no_room_blocks_no_one_and_is_not_starved(llm_with):
    llm = small_pool(llm_with(None), 192)
    submit(llm, Owner("a"), max_tokens=10)
    slots_after(llm, 1)
    submit(llm, Owner("b"), "b" * 180, max_tokens=8)
    slots_after(llm, 1)
    passing = submit(llm, Owner("c"))
    assert slots_after(llm, 1) == {Owner("a"): 1, Owner("c"): 1}
    assert slots_after(llm, 10) == {Owner("b"): 1}
    assert_no_page_is_held(engine_of(llm))
    assert ids(passing) == [llm.generate("abc", SamplingParams(**LONG))[0].token_ids]


def test_a_short_prompt_does_not_wait_for_a_long_one(llm):
    long = submit(llm, Owner(call=1), "ab" * 500, max_tokens=4)
    slots_after(llm, 1)
    (short,) = submit(llm, Owner(call=2), max_tokens=4)
    slots_after(llm, 2)
    assert short.chunks and not long[0].chunks
    assert_no_page_is_held(engine_of(llm))
    alone = variant(llm).generate("ab" * 500, SamplingParams(**LONG | {"max_tokens": 4}))
    assert ids(long) == [alone[0].token_ids]


def test_a_step_does_not_look_at_every_waiting_request(llm, monkeypatch):
    submit(llm, Owner(), n=2000)
    slots_after(llm, 1)
    seen = set()
    monkeypatch.setattr(Job, "over", property(lambda job: seen.add(id(job))), raising=False)
    slots_after(llm, 3)
    assert 4 <= len(seen) < 10


def test_the_engine_leaves_a_prompts_records_to_their_reader(llm):
    (job,) = submit(llm, Owner(), prompt_logprobs=20, max_tokens=1)
    assert_no_page_is_held(engine_of(llm))
    assert job.chunks[0].prompt_logprobs is None
    assert [len(x.top) for x in job.with_prompt_logprobs(job.chunks[0]).prompt_logprobs[1:]] == [
        20
    ] * 2


def test_a_finished_completion_holds_no_matcher(llm):
    def guides():
        gc.collect()
        return sum(type(x) is Guide for x in gc.get_objects())

    before = guides()
    jobs = submit(llm, Owner(), n=6, ignore_eos=False, structured_outputs={"choice": ["a"]})
    assert_no_page_is_held(engine_of(llm))
    assert (guides(), [job.chunks[-1].finish_reason for job in jobs]) == (before, ["stop"] * 6)


@pytest.mark.wheel
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_to_spawn(llm, model):
    stream = llm.stream("a")

    def child():
        for use in (
            lambda: llm.generate("a"),
            lambda: next(stream),
            llm.warmup,
            lambda: LLM(model),
        ):
            with pytest.raises(JspecError, match="spawn"):
                use()

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join(30)
    process.kill()
    assert process.exitcode == 0
    assert next(stream).token_ids

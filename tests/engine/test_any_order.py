"""Arrivals, cancellations, evictions and weight swaps in any order, on the real engine."""

import functools
from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    rule,
    run_state_machine_as_test,
)
from safetensors.numpy import load_file

from jspec import LLM, SamplingParams
from jspec.api.llm import engine_of
from jspec.decoding.state import Plan
from jspec.drafters.tree import Shape
from jspec.engine.draft_sizer import DraftSizer
from jspec.engine.scheduler import Scheduler
from jspec.engine.work import Owner
from jspec.loading.limits import ChunkShape
from jspec.ops.attention import PAGE_SIZE
from tests import tiny
from tests.helpers import assert_no_page_is_held, small_pool, steer, tiered, variant

TEXTS = np.random.default_rng(0).integers(256, size=(2, 150)).tolist()
REQUESTS = st.tuples(
    st.integers(0, 1),  # the text
    st.sampled_from([33, 1, 2, 17, 50, 64, 150]),  # how much of it
    st.sampled_from([60, 1, 20, 100]),  # max_tokens
    st.integers(0, 1),  # the seed
)


def arguments(text, length, max_tokens, seed):
    options = {"temperature": 0.6, "presence_penalty": 0.5, "ignore_eos": True}
    return TEXTS[text][:length], SamplingParams(max_tokens=max_tokens, seed=seed, **options)


@pytest.mark.parametrize(
    ("examples", "window"), tiered(product([40, 400], [None, 20]), slow=[(40, None), (40, 20)])
)
def test_every_request_equals_its_solo_run(
    llm_with, model, model_copy, trained_head, tmp_path, monkeypatch, examples, window
):
    plans = [
        Plan(Shape.chain(0), "xla", "coupled", defers=True),
        Plan(Shape(6, 4, 3), "xla", "coupled"),
    ]
    llm = whole = small_pool(llm_with("eagle3"), 192, plans=plans)
    if window:  # The solo runs give no page back, and the others have few for their windows.
        tiny.edit_config(model_copy, model_type="mistral", sliding_window=window)
        llm = small_pool(LLM(model_copy, drafter=trained_head, kernels="xla"), 192, plans=plans)
        limits = engine_of(llm).setup.limits
        whole = variant(llm, limits=replace(limits, window=None, window_pages=0))
        chunks = (ChunkShape(2, 16),) * 2
        llm = variant(llm, limits=replace(limits, window_pages=9, chunks=chunks))
    weights = [
        load_file(x / "model.safetensors")
        for x in (model, tiny.write_model(tmp_path / "new", seed=1))
    ]
    alone, seen, pause = (
        [variant(whole, prefix_caching=False) for _ in weights],
        Counter(),
        Scheduler.pause,
    )
    alone[1].update_weights(weights[1])
    choice = {"plan": 0, "rounds": 1}  # Plan 2 is the tree, with the head switched off.
    steer(monkeypatch, lambda _: plans[min(choice["plan"], 1)], lambda: choice["rounds"])
    monkeypatch.setattr(DraftSizer, "uses_weights", lambda *_: choice["plan"] < 2)

    def counted(scheduler, row):
        seen["paused"] += 1
        pause(scheduler, row)

    monkeypatch.setattr(Scheduler, "pause", counted)

    @functools.cache
    def solo(version, request):
        return alone[version].generate(*arguments(*request))[0].token_ids

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.engine, self.version, self.runs = engine_of(variant(llm)), 0, []
            self.engine.core.scheduler.shrinks = True

        @rule(requests=st.lists(REQUESTS, min_size=1, max_size=4), streaming=st.booleans())
        def arrive(self, requests, streaming):
            owner = Owner(call=object())
            for request in requests:
                job = self.engine.job(self.engine.requests.build(*arguments(*request)), streaming)
                job.owner = owner
                job.deliver = (chunks := []).append
                self.runs.append((job, chunks, self.version, request))
                self.engine.submit([job])

        @rule(steps=st.integers(1, 12), plan=st.integers(0, 2), rounds=st.sampled_from([1, 3, 40]))
        def step(self, steps, plan, rounds):
            choice.update(plan=plan, rounds=rounds)
            for _ in range(steps):
                self.engine.step()
                self.every_page_is_accounted_for()

        # These three bring requests of their own, since chance alone seldom finds the engine busy.
        @rule(text=st.integers(0, 1), steps=st.integers(1, 12))
        def overfill(self, text, steps):
            self.arrive([(text, 50, 100, 0), (1 - text, 64, 100, 1)], streaming=False)
            self.step(steps, **choice)

        @rule(index=st.integers(0, 3), request=REQUESTS, streaming=st.booleans())
        def cancel(self, index, request, streaming):
            self.arrive([request], streaming)
            self.engine.step()
            if running := self.engine.core.scheduler.running:
                running[index % len(running)].job.cancel()
                seen["cancelled"] += 1

        @rule(count=st.integers(1, 12))
        def evict(self, count):
            (pool,) = self.engine.core.scheduler.pools
            for own in (pool, self.engine.core.scheduler.windows[0].pool):
                own.release(own.allocate(min(count, len(own.free))))

        @rule(requests=st.lists(REQUESTS, max_size=2), steps=st.integers(0, 3))
        def swap(self, requests, steps):
            self.arrive(requests, streaming=False)
            self.step(steps, **choice)
            seen["swapped while busy"] += self.engine.busy
            self.version = 1 - self.version
            self.engine.update_weights(weights[self.version])

        @invariant()
        def every_page_is_accounted_for(self):
            (pool,), rows = self.engine.core.scheduler.pools, self.engine.core.scheduler.running
            held = Counter(page for row in rows for page in row.pages)
            assert held == {page: count for page, count in enumerate(pool.holders) if count}
            assert sorted([*held, *pool.free]) == list(range(1, pool.size))
            sliding = self.engine.core.scheduler.windows[0].pool.holders
            in_windows = Counter(page for row in rows for page in row.window_pages if page)
            assert in_windows == {page: count for page, count in enumerate(sliding) if count}
            seen["slid"] += any(row.passed_pages for row in rows)
            assert len({row.slot for row in rows}) == len(rows)
            for row in rows:  # No row shares a page that it may still write.
                written = min(
                    row.prefilled if not row.decoding else 999, len(row.tokens) - 1 - row.backlog
                )
                assert all(held[page] == 1 for page in row.pages[written // PAGE_SIZE :])

        def teardown(self):
            assert_no_page_is_held(self.engine)
            for job, chunks, version, request in self.runs:
                tokens, expected = [i for x in chunks for i in x.token_ids], solo(version, request)
                finished = chunks and chunks[-1].finish_reason
                assert job.over
                assert tokens == (expected if finished else expected[: len(tokens)])
                seen["reused"] += bool(job._cached_tokens)

    options = settings(
        max_examples=examples,
        stateful_step_count=12,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Machine, settings=options)
    assert all(seen[x] > 3 for x in ("paused", "cancelled", "swapped while busy", "reused")), seen
    assert bool(seen["slid"]) == bool(window)

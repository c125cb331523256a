"""Sliding layers give their pages back. Tiny random weights."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from jspec import LLM, SamplingParams
from jspec.api.llm import engine_of
from jspec.drafters.tree import Shape
from jspec.engine.scheduler import Scheduler
from jspec.engine.windows import Windows
from jspec.engine.work import Submission
from jspec.loading.limits import CPU_CHUNKS, Limits, Shares
from jspec.ops.attention import pages_for
from tests import tiny
from tests.families.configs import save_with_transformers
from tests.helpers import tiered, transformers_model, with_tree

WINDOW = 200


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("family", "drafter"),
    tiered(cases := [("gemma 4", "self"), ("mistral", "ngram")], quick=cases[1:], slow=cases[:1]),
)
def test_memory_is_flat_at_ten_times_the_window(tmp_path, monkeypatch, family, drafter):
    import torch

    save_with_transformers(tmp_path, family, sliding_window=WINDOW, max_position_embeddings=4096)
    tiny.write_tokenizer(tmp_path)
    llm = with_tree(LLM(tmp_path, drafter=drafter, max_num_seqs=1))
    held, grow = [], Windows.grow

    def noted(windows, row, count):
        grow(windows, row, count)
        held.append(np.count_nonzero(windows.pool.holders))

    monkeypatch.setattr(Windows, "grow", noted)
    prompt = np.random.default_rng(0).integers(256, size=1500).tolist()
    params = SamplingParams(temperature=0, max_tokens=500, logit_bias=dict.fromkeys(range(6), 50.0))
    (first,) = llm.generate(prompt, params)
    (next_turn,) = llm.generate(prompt + first.token_ids, params)
    text = prompt + first.token_ids + next_turn.token_ids
    logits = transformers_model(tmp_path)(torch.tensor([text])).logits
    assert text[1500:] == logits[0, 1499:-1, :6].argmax(-1).tolist()
    assert next_turn.stats.num_cached_tokens == 1984 and first.stats.num_accepted_tokens > 50
    assert max(held) <= pages_for(WINDOW + 256) + 2 and held[-1] < pages_for(WINDOW + 128)
    store = engine_of(llm).core.runner.state.cache[0]
    assert len(store.pages) // store.layers < pages_for(len(text)) / 2


def scheduler_of(window, window_pages, caching):
    limits = Limits(8192, 2, 2000, 2000, CPU_CHUNKS, window=window, window_pages=window_pages)
    plan = SimpleNamespace(shape=Shape.chain(0))
    sizer = Mock(plans=[plan], widened=lambda *_: plan, predicting=lambda *_: Mock(plan=plan))
    scheduler = Scheduler(limits, sizer, caching)
    scheduler._rounds = lambda rows: rows
    return scheduler


def serve(scheduler, prompts, count):
    """Return the tokens that were prefilled. No model runs."""
    sampling = {"prompt_logprobs": False}
    scheduler.add(Submission(x, len(x) + count, 256, sampling) for x in prompts)
    prefilled = 0
    for _ in range(4 * count + 100):
        work = scheduler.schedule()
        prefilled += sum(x.end - x.start for x in work.spans)
        for row in work.rounds or ():
            scheduler.advance(row, [0], 0)
            if len(row.tokens) == row.job.limit:
                scheduler.release(row)
    assert not scheduler.busy
    return prefilled


@pytest.mark.parametrize("caching", [False, True])
def test_long_prompts_take_turns_where_only_one_window_fits(caching):
    assert serve(scheduler_of(1024, 130, caching), [[1] * 1500, [2] * 1500], 20) == 2 * 1499


def test_a_long_answer_does_not_evict_the_window_of_a_shared_prompt():
    scheduler, system = scheduler_of(128, 59, True), list(range(256)) * 10
    prefilled = [serve(scheduler, [system + [x] * 900], 1000) for x in (1, 2, 3)]
    assert prefilled == [3459, 3459, 915]  # The second shows where prompts part.
    assert serve(scheduler, [system + [3] * 900 + [4] * 4], 1) == 23


@pytest.mark.parametrize("full_bytes", [0, 1, 100])
@pytest.mark.parametrize("budget", [2000, 10**4, 10**5, 10**7])
def test_both_pools_fit_one_budget_and_the_longest_text(full_bytes, budget):
    pages, sliding = Shares(full_bytes, 100, 8193, 1024, 512, 8, 256).of(budget, int)
    assert 0.7 * min(budget, 44_000) < full_bytes * pages + 100 * sliding <= budget
    assert sliding == pages or pages > sliding > pages_for(512 + 2 * 256)

"""Sliding layers give their pages back. Tiny random weights."""

import numpy as np
import pytest

from jspec import LLM, SamplingParams
from jspec.api.llm import engine_of
from jspec.engine.windows import Windows
from jspec.loading.limits import Shares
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


@pytest.mark.parametrize("full_bytes", [0, 1, 100])
@pytest.mark.parametrize("budget", [2000, 10**4, 10**5, 10**7])
def test_both_pools_fit_one_budget_and_the_longest_text(full_bytes, budget):
    pages, sliding = Shares(full_bytes, 100, 8193, 1024, 512, 8, 256).of(budget, int)
    assert 0.7 * min(budget, 44_000) < full_bytes * pages + 100 * sliding <= budget
    assert sliding == pages or pages > sliding > pages_for(512 + 2 * 256)

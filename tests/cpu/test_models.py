"""Whole models on the CPU kernels, with tiny random weights."""

import pytest

from jspec import LLM, SamplingParams
from tests import quantizers
from tests.helpers import tiered
from tests.test_sharding import family

PROMPTS = [[5, 6, 7] * 9, list(range(20, 100)), [9], [3, 1, 4, 1, 5, 3, 1]]
CASES = [("qwen3 experts", None), ("qwen2", "w4a16"), ("qwen2", "fp8 block"), ("minimax", None)]


@pytest.mark.oracle
@pytest.mark.parametrize(("name", "scheme"), tiered(CASES, slow=CASES[:2]))
def test_logprobs_keep_their_bits_with_drafts_in_a_batch(tmp_path, name, scheme):
    model = family(tmp_path / "model", name, max_shard_size="1GB")
    if scheme:
        model, _ = quantizers.quantize(model, tmp_path / "quantized", scheme)
    params = SamplingParams(temperature=0, max_tokens=20, logprobs=0, ignore_eos=True)
    plain = LLM(model, drafter=None, dtype="bfloat16", kernels="cpu")
    drafting = LLM(model, drafter=model, num_draft_tokens=3, dtype="bfloat16", kernels="cpu")
    for prompt, result in zip(PROMPTS, drafting.generate(PROMPTS, params), strict=True):
        assert result.logprobs == plain.generate(prompt, params)[0].logprobs
        assert result.stats.mean_acceptance_length > 3

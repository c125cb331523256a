"""The checks that every family passes, on tiny random weights that transformers writes."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec import LLM, SamplingParams, functional
from jspec.api.llm import engine_of
from jspec.families import FAMILIES
from jspec.families.checkpoint import Checkpoint
from jspec.stores.base import Accepted, Placement
from tests import tiny
from tests.families.configs import CONFIGS, FIRSTS, save_with_transformers
from tests.helpers import (
    assert_bfloat16_logits,
    model_logits,
    tiered,
    transformers_model,
)
from tests.sharded import compare

ERRORS = {"int8": 0.01, "int4": 0.1}


def test_every_family_has_a_tiny_config():
    assert FIRSTS.keys() == set(FAMILIES.values())


@jax.jit
def forward(decoder, ids, start, cache):
    at = Placement.chain(jnp.array([[4, 1], [2, 3]]), jnp.full(len(ids), start), ids.shape[1])
    at = at._replace(slots=jnp.arange(2))
    output = decoder(decoder.embed(ids), at, cache, taps=(0, 2))
    whole = Accepted(at.cache_indices[:, 0], at.cache_indices - start, jnp.full(2, ids.shape[1]))
    return decoder.logits(output.hidden), output._replace(cache=output.committed(at, whole))


@pytest.mark.oracle
@pytest.mark.parametrize("family", CONFIGS)
def test_logits_and_features_match_transformers_through_the_cache(tmp_path, family):
    import torch

    save_with_transformers(tmp_path, family)
    ids = np.random.default_rng(0).integers(tiny.VOCAB, size=(2, 24))
    expected = transformers_model(tmp_path)(torch.tensor(ids), output_hidden_states=True)

    decoder = Checkpoint.open(tmp_path).load()
    first, output = forward(decoder, ids[:, :12], 0, decoder.empty_cache(5, 2))
    second, output = forward(decoder, ids[:, 12:], 12, output.cache)
    np.testing.assert_allclose(np.concatenate([first, second], 1), expected.logits, atol=1e-4)
    for tap, features in zip((0, 2), output.features, strict=True):
        np.testing.assert_allclose(features, expected.hidden_states[tap][:, 12:], atol=1e-4)


@pytest.mark.oracle
@pytest.mark.parametrize("family", tiered(CONFIGS, quick=["llama 3"], slow=["qwen3", "minimax"]))
def test_bfloat16_logits_match_transformers_through_the_cache(tmp_path, family):
    # All experts run, since rounding can swap two that are nearly tied. Float32 checks the choice.
    count = CONFIGS[family].get("num_local_experts") or CONFIGS[family].get("num_experts")
    changes = {"num_experts_per_tok": count} if count else {}
    save_with_transformers(tmp_path / "full", family, **changes)
    transformers_model(tmp_path / "full", "bfloat16").save_pretrained(tmp_path)
    ids = np.random.default_rng(0).integers(tiny.VOCAB, size=(2, 24))
    decoder = Checkpoint.open(tmp_path, "bfloat16").load()
    first, output = forward(decoder, ids[:, :12], 0, decoder.empty_cache(5, 2))
    second, _ = forward(decoder, ids[:, 12:], 12, output.cache)
    assert_bfloat16_logits(tmp_path, ids, np.concatenate([first, second], 1))


@pytest.mark.oracle
@pytest.mark.parametrize("family", tiered(CONFIGS, slow=list(FIRSTS.values())))
def test_drafts_and_a_reused_prefix_leave_transformers_greedy_ids(tmp_path, family):
    import torch

    save_with_transformers(tmp_path, family)
    tiny.write_tokenizer(tmp_path)
    prompt = [3, 1, 4, 1, 5] * 8
    llm = LLM(tmp_path, drafter="ngram", num_draft_tokens=3, max_num_seqs=1, max_model_len=128)
    params = SamplingParams(temperature=0, max_tokens=80)
    fresh, reusing = llm.generate([prompt] * 2, params)
    expected = transformers_model(tmp_path).generate(
        torch.tensor([prompt]), do_sample=False, max_new_tokens=80
    )
    assert prompt + fresh.token_ids == prompt + reusing.token_ids == expected[0].tolist()
    assert fresh.stats.num_drafts > 0
    assert (fresh.stats.num_cached_tokens, reusing.stats.num_cached_tokens) == (0, 32)


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("family", "kind"),
    tiered(
        product(CONFIGS, ERRORS),
        slow=[*product(FIRSTS.values(), ["int8"]), *product(list(FIRSTS.values())[:2], ["int4"])],
    ),
)
def test_quantizing_gives_transformers_logits_for_the_rounded_weights(tmp_path, family, kind):
    import torch

    save_with_transformers(tmp_path, family, max_shard_size="1GB")
    tiny.write_tokenizer(tmp_path)
    llm = LLM(tmp_path, quantization=kind, drafter=None, kernels="xla")
    reference, rounded = transformers_model(tmp_path), 0
    weights = reference.state_dict()
    for name, array in functional.get_arrays(llm).items():
        error = np.linalg.norm(array - weights[name].numpy()) / np.linalg.norm(array)
        assert error < ERRORS[kind]
        rounded += (error > 1e-4) * (2 if "gate_up" in name else 1)  # Experts fuse those two.
        weights[name].copy_(torch.tensor(np.asarray(array)))
    assert rounded >= 7 * tiny.LAYERS
    ids = np.random.default_rng(0).integers(256, size=(2, 24))
    ours = model_logits(engine_of(llm).models.verifier, ids)
    np.testing.assert_allclose(ours, reference(torch.tensor(ids)).logits, atol=2e-4)


@pytest.mark.oracle
@pytest.mark.sweep
@pytest.mark.parametrize("family", FIRSTS.values())
def test_two_devices_give_the_ids_of_one(tmp_path, family):
    save_with_transformers(tmp_path, family)
    tiny.write_tokenizer(tmp_path)
    compare({"tensor_parallel_size": 2}, model=tmp_path, drafter="ngram", learns=True)

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from zeros import Zeros

from jspec import LLM, SamplingParams
from jspec.checkpoints.builder import Builder
from jspec.families import decoder_config
from jspec.families.checkpoint import Checkpoint
from jspec.families.common.assembly import build_decoder
from jspec.ops import buffers
from jspec.ops.products import lookup, project
from jspec.stores.base import Placement
from tests import tiny
from tests.helpers import (
    assert_bfloat16_logits,
    model_logits,
    scratch_bytes,
    tiered,
    transformers_model,
)

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@jax.jit
def forward(decoder, ids, start, cache):
    at = Placement.chain(jnp.array([[4, 1], [2, 3]]), jnp.full(len(ids), start), ids.shape[1])
    output = decoder(decoder.embed(ids), at, cache, taps=(0, 2))
    return decoder.logits(output.hidden), output


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
SLIDING = {"use_sliding_window": True, "sliding_window": 5}
FAMILIES = {
    "llama 3": {"tie_word_embeddings": True, "rope_parameters": LLAMA3},
    "biases": {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "num_key_value_heads": 4},
    "linear": {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0}},
    "yarn": {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False}},
    "mistral": {"model_type": "mistral", "sliding_window": 7, "head_dim": 16},
    "qwen2": {"model_type": "qwen2", "sliding_window": 3, "rope_parameters": YARN},
    "qwen2 sliding": {"model_type": "qwen2", **SLIDING, "max_window_layers": 1},
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
    "qwen3 sliding": {
        "model_type": "qwen3",
        "attention_bias": True,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        **SLIDING,
    },
    "qwen3 experts": {
        "model_type": "qwen3_moe",
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 16,
        "mlp_only_layers": [1],
        "norm_topk_prob": True,
    },
    "qwen3 sparse step": {"model_type": "qwen3_moe", "num_experts": 9, "moe_intermediate_size": 8}
    | {"decoder_sparse_step": 2, **SLIDING},
    "minimax": {"model_type": "minimax_m2", "head_dim": 16, "rotary_dim": 4}
    | {"num_local_experts": 8, "num_experts_per_tok": 2},
}


def save_with_transformers(folder, family, max_shard_size="50KB", **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(**tiny.llama_config(**copy.deepcopy(FAMILIES[family]) | changes))
    written = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for weight in {x.data_ptr(): x for x in written.state_dict().values()}.values():
        weight += 0.2 * torch.randn_like(weight)
    written.save_pretrained(folder, max_shard_size=max_shard_size)


@pytest.mark.oracle
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_features_match_transformers_through_the_cache(tmp_path, family):
    import torch

    save_with_transformers(tmp_path, family)
    ids = np.random.default_rng(0).integers(tiny.VOCAB, size=(2, 24))
    expected = transformers_model(tmp_path)(torch.tensor(ids), output_hidden_states=True)

    decoder = Checkpoint.open(tmp_path).load()
    first, output = forward(decoder, ids[:, :12], 0, decoder.empty_cache(5))
    second, output = forward(decoder, ids[:, 12:], 12, output.cache)
    np.testing.assert_allclose(np.concatenate([first, second], 1), expected.logits, atol=1e-4)
    for tap, features in zip((0, 2), output.features, strict=True):
        np.testing.assert_allclose(features, expected.hidden_states[tap][:, 12:], atol=1e-4)


@pytest.mark.oracle
@pytest.mark.parametrize("family", tiered(FAMILIES, quick=["llama 3"], slow=["qwen3", "minimax"]))
def test_bfloat16_logits_match_transformers_through_the_cache(tmp_path, family):
    # All experts run, since rounding can swap two that are nearly tied. Float32 checks the choice.
    count = FAMILIES[family].get("num_local_experts") or FAMILIES[family].get("num_experts")
    changes = {"num_experts_per_tok": count} if count else {}
    save_with_transformers(tmp_path / "full", family, **changes)
    transformers_model(tmp_path / "full", "bfloat16").save_pretrained(tmp_path)
    ids = np.random.default_rng(0).integers(tiny.VOCAB, size=(2, 24))
    decoder = Checkpoint.open(tmp_path, "bfloat16").load()
    first, output = forward(decoder, ids[:, :12], 0, decoder.empty_cache(5))
    second, _ = forward(decoder, ids[:, 12:], 12, output.cache)
    assert_bfloat16_logits(tmp_path, ids, np.concatenate([first, second], 1))


@pytest.mark.oracle
@pytest.mark.parametrize("family", tiered(FAMILIES, slow=["llama 3", "qwen3 sliding", "minimax"]))
def test_greedy_ids_match_transformers_under_speculation(tmp_path, family):
    import torch

    save_with_transformers(tmp_path, family)
    tiny.write_tokenizer(tmp_path)
    prompt, params = [3, 1, 4, 1, 5] * 4, SamplingParams(temperature=0, max_tokens=80)
    (result,) = LLM(tmp_path, drafter="ngram").generate(prompt, params)
    expected = transformers_model(tmp_path).generate(
        torch.tensor([prompt]), do_sample=False, max_new_tokens=80
    )
    assert prompt + result.token_ids == expected[0].tolist()
    assert result.stats.num_drafts > 0


def test_a_write_past_the_end_is_dropped():
    written = buffers.write(
        jnp.zeros((1, 4)), buffers.span(jnp.array([2]), 3), jnp.ones((1, 3)) * 7
    )
    assert written.tolist() == [[0, 0, 7, 7]]


def test_a_deeper_model_adds_only_products_to_a_program_for_the_cpu():
    def operations(layers):
        config = decoder_config(tiny.llama_config(num_hidden_layers=layers))
        decoder = build_decoder(config, Builder(Zeros(), jnp.bfloat16))
        text = model_logits.lower(decoder, np.zeros((1, 4), int)).compile().as_text()
        return np.array([text.count(" fusion("), text.count(" exponential(")])

    shallow, deep = operations(3), operations(12)
    assert deep[1] == shallow[1]
    assert deep[0] - shallow[0] <= 2 * 4 * 9  # Each of a layer's 4 products may convert its inputs.


@pytest.mark.wheel
def test_a_lookup_does_not_copy_a_bfloat16_table():
    def step(carry, _):
        table, ids = carry
        return table, lookup(table, ids).astype(jnp.float32).sum(-1).astype(jnp.int32)

    table = jnp.ones((16384, 64), jnp.bfloat16)
    assert scratch_bytes(step, (table, jnp.zeros(4, jnp.int32))) < table.nbytes / 10


@pytest.mark.wheel
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_projection_has_the_gradients_of_a_product(dtype):
    rng = np.random.default_rng(0)
    x, weight, up = (rng.integers(-3, 4, shape) * 1.0 for shape in ((5, 16), (8, 16), (5, 8)))
    gradients = jax.jit(jax.grad(lambda x, w: (project(x, w) * up).sum(), (0, 1)))
    for_x, for_weight = gradients(x, jnp.asarray(weight, dtype))
    np.testing.assert_array_equal(for_x, up @ weight)
    np.testing.assert_array_equal(for_weight.astype(jnp.float32), up.T @ x)

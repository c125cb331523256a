"""Mixtures of experts, on tiny random weights. `test_decoder.py` matches them to transformers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec import JspecError
from jspec.families.checkpoint import Checkpoint
from jspec.layers.config import ExpertsConfig
from jspec.layers.experts import Experts
from jspec.layers.linear import Linear, Mlp, RMSNorm
from jspec.ops.experts import TILE, Stacks
from jspec.ops.matrices import Dense, Quantized, to_int8
from tests import quantizers, tiny
from tests.families.configs import save_with_transformers
from tests.helpers import model_logits, scratch_bytes, tiered, transformers_model


def mixture(count, width, store, bias):
    rng = np.random.default_rng(0)

    def stack(rows):
        weights = jnp.asarray(rng.normal(0, width**-0.5, (count, rows, width)), jnp.float32)
        return (jax.vmap(store)(weights),)

    config = ExpertsConfig(count, 2, width, sigmoid=True, normed=True)
    router = Dense(jnp.asarray(rng.normal(0, width**-0.5, (count, width)), jnp.float32))
    norm = RMSNorm(jnp.ones(width), 1e-6)
    return Experts(
        config, norm, router, jnp.asarray(bias), Stacks(stack(2 * width), stack(width)), False
    )


def test_only_chosen_experts_run_however_many_tokens_choose_them():
    layer = mixture(
        6, 8, Dense, [9.0, -9, 0, 0, -9, 0]
    )  # All choose the first, and none two others.
    x = np.random.default_rng(1).normal(size=(2 * TILE + 5, 8)).astype(np.float32)
    chosen, weights = layer.route(layer.router_logits(layer.norm(x)))
    every = jax.vmap(lambda expert: Mlp(*map(Linear, expert[:2]))(layer.norm(x)))(layer.experts)
    expected = x + (every[chosen, np.arange(len(x))[:, None]] * weights[..., None]).sum(1)
    layer.experts = jax.tree.map(lambda w: w.at[jnp.array([1, 4])].set(jnp.nan), layer.experts)
    np.testing.assert_allclose(jax.jit(lambda f: f(x))(layer), expected, atol=1e-5)


@pytest.mark.wheel
@pytest.mark.parametrize(
    "store",
    [
        lambda w: Dense(w.astype(jnp.bfloat16)),
        lambda w: to_int8(Dense(w), 64),
        lambda w: Quantized(w.astype("float8_e4m3fn"), w[:, :2], None, None, 128, 64, w.dtype),
    ],
    ids=["bfloat16", "int8", "fp8"],
)
def test_a_loop_never_copies_all_the_experts(store):
    layer = mixture(64, 128, store, np.zeros(64, np.float32))
    scratch = scratch_bytes(lambda c, _: (c[0], c[0](c[1])), (layer, jnp.ones((4, 128))))
    assert scratch < sum(x.nbytes for x in jax.tree.leaves(layer)) / 4


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("family", "scheme"),
    tiered(
        [
            ("minimax", "fine-grained fp8"),
            ("qwen3 experts", "gptq v2 shuffled"),
            ("minimax", "w8a8"),
        ],
        quick=[("minimax", "fine-grained fp8")],
        slow=[("qwen3 experts", "gptq v2 shuffled")],
    ),
)
def test_quantized_experts_match_transformers_and_stay_quantized(tmp_path, family, scheme):
    import torch

    save_with_transformers(tmp_path / "plain", family, max_shard_size="1GB")
    skip = ("embed_tokens", ".gate", "lm_head")
    folder, twin = quantizers.quantize(tmp_path / "plain", tmp_path / "q", scheme, skip)
    decoder, ids = Checkpoint.open(folder).load(), np.arange(3, 23)[None]
    expected = transformers_model(twin)(torch.tensor(ids)).logits
    np.testing.assert_allclose(model_logits(decoder, ids), expected, atol=1e-4)
    experts = decoder.layers[-1].feed_forward.experts
    assert all(x.codes.itemsize == 1 for x in (*experts.gate_up, *experts.down))


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_experts_per_tok": 99}, "num_experts_per_tok must be an integer from 1 to 8"),
        ({"num_local_experts": 4}, r"block_sparse_moe\.gate\.weight in .* has shape"),
    ],
)
def test_experts_that_do_not_fit_the_config_are_named_as_in_the_file(tmp_path, changes, message):
    save_with_transformers(tmp_path, "minimax")
    tiny.edit_config(tmp_path, **changes)
    with pytest.raises(JspecError, match=message):
        Checkpoint.open(tmp_path).load()

"""One suite for the XLA path and both interpreted kernels, against float64 NumPy."""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import pallas_kernels as pk
from pallas_kernels import ops

SETTINGS = [  # temperature, top_k, top_p, min_p
    (1.0, 0, 1.0, 0.0),
    (0.0, 5, 0.5, 0.0),
    (0.7, 40, 1.0, 0.0),
    (0.5, 0, 0.9, 0.0),
    (3.0, 0, 0.95, 0.0),
    (1.3, 100, 0.8, 0.0),
    (0.9, 0, 0.9, 0.05),
    (1e-38, 0, 1.0, 0.0),
    (1e-8, 0, 0.9, 0.0),
    (1.0, 0, 1e-9, 0.0),
    (1.0, 10**6, 1.0, 0.0),
]


@pytest.fixture(params=["xla", "tpu", "gpu"])
def path(request):
    return {"implementation": request.param, "interpret": request.param != "xla"}


def keys(count, seed=0):
    return jax.random.split(jax.random.key(seed), count)


def by_sorting(logits, temperature, top_k, top_p, min_p):
    logits = logits.astype(np.float64)
    if temperature == 0:
        return np.arange(len(logits)) == logits.argmax()
    probs = np.exp((logits - logits.max()) / temperature)
    probs[probs < min_p] = 0
    order = np.argsort(-logits)
    if 0 < top_k < len(logits):
        probs[logits < logits[order[top_k - 1]]] = 0
    if top_p < 1:
        last = np.searchsorted(np.cumsum(probs[order]), top_p * probs.sum())
        probs[logits < logits[order[last]]] = 0
    return probs / probs.sum()


@pytest.mark.parametrize("vocab", [1, 129, 4099])
def test_filters_match_a_sort(path, vocab):
    logits = np.random.default_rng(vocab).normal(0, 3, (len(SETTINGS), vocab)).astype(np.float32)
    logits[:, 1::7] = -np.inf
    logits[:, 2::50] = -1e30
    probs = jax.jit(partial(pk.filtered_probs, **path))(logits, *np.array(SETTINGS).T)
    expected = np.array([by_sorting(x, *row) for x, row in zip(logits, SETTINGS, strict=True)])
    np.testing.assert_allclose(probs, expected, rtol=1e-4, atol=1e-30)


def test_ties_at_an_edge_stay_and_greedy_takes_the_lowest_id(path):
    logits = np.zeros((3, 200), np.float32)
    logits[:, [150, 7]] = 1.0
    settings = np.array([(0.0, 0, 1.0, 0.0), (1.0, 3, 0.5, 0.0), (1.0, 1, 1.0, 0.0)])
    probs = np.asarray(pk.filtered_probs(logits, *settings.T, **path))
    assert np.flatnonzero(probs[0]).tolist() == [7]
    assert np.count_nonzero(probs[1]) == 200
    assert np.flatnonzero(probs[2]).tolist() == [7, 150]


def test_bfloat16_logits_are_summed_in_float32(path):
    logits = jnp.asarray(np.random.default_rng(0).normal(size=(1, 4099)), jnp.bfloat16)
    expected = by_sorting(np.asarray(logits[0], np.float32), 1.0, 0, 1.0, 0.0)
    np.testing.assert_allclose(pk.filtered_probs(logits, **path)[0], expected, rtol=1e-5)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_broken_row_yields_no_token_and_spares_the_rest(path, temperature):
    logits = np.zeros((4, 130), np.float32)
    logits[0, 129], logits[1], logits[2, 3], logits[3, 129] = np.nan, -np.inf, np.inf, 99
    probs = pk.filtered_probs(logits, temperature, top_k=5, top_p=0.9, **path)
    assert np.isnan(probs[:3]).all()
    assert ops.draw(keys(4), probs, **path).tolist() == [-1, -1, -1, 129]


def test_padding_never_wins_an_empty_draw(path):
    p = np.zeros((2, 130), np.float32)
    p[1, 129] = 1.0
    assert ops.draw(keys(2), p, p, **path).tolist() == [-1, 129]


@pytest.mark.parametrize("kernels", ["tpu", "gpu"])
def test_kernels_draw_the_same_ids_as_xla(kernels):
    p, q = np.random.default_rng(0).dirichlet(np.full(1500, 0.3), (2, 12)).astype(np.float32)
    drawn = ops.draw(keys(12), p, q, implementation=kernels, interpret=True)
    assert drawn.tolist() == ops.draw(keys(12), p, q, implementation="xla").tolist()


def test_draws_follow_the_distribution_across_blocks():
    probs = np.random.default_rng(0).dirichlet(np.full(300, 5.0))
    drawn = ops.draw(keys(30_000), jnp.tile(probs, (30_000, 1)))
    assert stats.chisquare(np.bincount(drawn, minlength=300), probs * 30_000).pvalue > 1e-3


def test_the_first_token_follows_the_target_at_the_best_acceptance_rate():
    rows, p, q = 40_000, np.array([0.5, 0.2, 0.2, 0.1]), np.array([0.1, 0.6, 0.3, 0.0])
    drafts = np.random.default_rng(0).choice(4, (rows, 1), p=q)
    tokens, accepted = pk.chain_speculative_sampling(
        jax.random.key(0), np.tile(q, (rows, 1, 1)), drafts, np.tile(p, (rows, 2, 1))
    )
    assert stats.chisquare(np.bincount(tokens[:, 0]), p * rows).pvalue > 1e-3
    assert accepted.mean() == pytest.approx(np.minimum(p, q).sum(), abs=0.01)


def test_a_chain_ends_at_a_rejection_a_bonus_or_a_short_draft(path):
    drafts = np.array([[1, 2], [1, 0], [0, 2], [1, -1], [-1, 2]])
    target = np.tile(np.eye(4)[[1, 2, 3]], (5, 1, 1))
    draft_probs = np.where(drafts[..., None] < 0, np.nan, np.eye(4)[drafts])
    tokens, accepted = pk.chain_speculative_sampling(keys(5), draft_probs, drafts, target, **path)
    assert tokens.tolist() == [[1, 2, 3], [1, 2, -1], [1, -1, -1], [1, 2, -1], [1, -1, -1]]
    assert accepted.tolist() == [2, 1, 0, 1, 0]


@pytest.mark.parametrize(
    ("kernels", "platform", "call"),
    [("tpu", "tpu", "@tpu_custom_call"), ("gpu", "cuda", "@mosaic_gpu")],
)
def test_the_kernels_asked_for_are_lowered_for_their_chip(kernels, platform, call):
    def sample(logits):
        probs = pk.filtered_probs(logits, implementation=kernels)
        return ops.draw(keys(2), probs, implementation=kernels)

    lowered = jax.jit(sample).trace(jnp.zeros((2, 4096))).lower(lowering_platforms=(platform,))
    assert lowered.as_text().count(call) == 2


def test_the_xla_path_never_sorts():
    lowered = jax.jit(partial(pk.filtered_probs, implementation="xla")).lower(
        jnp.zeros((4, 49152)), 1.0, 40, 0.9
    )
    assert " sort(" not in lowered.compile().as_text()


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="top_p"):
        pk.filtered_probs(jnp.zeros((2, 5)), top_p=jnp.ones(3))
    with pytest.raises(ValueError, match="implementation"):
        pk.filtered_probs(jnp.zeros((2, 5)), implementation="cuda")
    with pytest.raises(ValueError, match="shapes"):
        probs = jnp.ones((1, 2, 5))
        pk.chain_speculative_sampling(keys(1), probs, jnp.zeros((1, 2), int), probs)


def test_the_library_does_not_import_jspec():
    code = "import sys, pallas_kernels.gpu, pallas_kernels.tpu; print('jspec' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"

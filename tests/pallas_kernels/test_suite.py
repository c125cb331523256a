"""One suite for the XLA path and both interpreted kernels, against float64 NumPy.

The GPU interpreter raises on any access out of bounds, and the TPU one fills what lies outside an
array with NaN.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.drawing import make_noise
from tests.helpers import tiered
from tests.pallas_kernels import oracle

pytestmark = pytest.mark.wheel
SETTINGS = [  # temperature, top_k, top_p, min_p
    (0.8, 40, 0.95, 0.0),
    (2.0, 0, 0.9, 0.0),  # a nucleus far wider than the candidates
    (0.0, 5, 0.5, 0.0),
    (1.0, 0, 1.0, 0.0),
    (0.7, 1500, 1.0, 0.0),
    (1.3, 100, 0.8, 0.0),
    (0.9, 0, 0.9, 0.05),
    (1.0, 900, 0.999, 1e-5),
    (1e-38, 0, 1.0, 0.0),
    (1e-8, 0, 0.9, 0.0),
    (1.0, 0, 1e-9, 0.0),
    (1.0, 10**6, 1.0, 0.0),
]
# Most cases share one shape, so that they compile once. It ends inside a block on every path.
ROWS, VOCAB = len(SETTINGS), 4_099
SHAPES = [
    (3, 1, "float32"),
    (3, 127, "float16"),
    (3, 129, "bfloat16"),
    (ROWS, VOCAB, "float32"),
    (3, 50_257, "float16"),
    (2, 151_936, "float32"),
    (2, 151_936, "bfloat16"),
    (1, 262_144, "bfloat16"),
]
ORDERS = ["top_k_first", "joint"]
shapes = pytest.mark.parametrize(
    ("rows", "vocab", "dtype"),
    tiered(SHAPES, quick=[(ROWS, VOCAB, "float32")], slow=[(2, 151_936, "bfloat16")]),
)


def keys(count, seed=0):
    return jax.random.split(jax.random.key(seed), count)


def columns(settings, rows=ROWS):
    temperature, top_k, top_p, min_p = np.resize(settings, (rows, 4)).T.astype(np.float32)
    return temperature, top_k.astype(np.int32), top_p, min_p


def random_logits(rows, vocab, dtype="float32"):
    """Some ids are masked, and the best of the first row is its last."""
    logits = np.random.default_rng(vocab).normal(0, 3, (rows, vocab))
    logits[:, 1::7], logits[:, 2::50] = -np.inf, jnp.finfo(dtype).min
    logits[0, -1] = logits[0].max() + 0.5
    return logits.astype(jnp.dtype(dtype))


def check_filtered(run, logits, settings, order="top_k_first"):
    settings = columns(settings, len(logits))
    probs = run(pk.filtered_probs, logits, *settings, filter_apply_order=order)
    for row, x, *own in zip(probs, logits, *settings, strict=True):
        oracle.assert_filtered(row, x, *(value.item() for value in own), order=order)
    return probs


def sample(run, op, values, settings=SETTINGS, order="top_k_first", seed=0):
    _, top_k, top_p, _ = columns(settings, len(values))
    return run(op, keys(len(values), seed), values, top_k, top_p, filter_apply_order=order)


def possible(weights, settings=SETTINGS, order="top_k_first", seed=0, merge=0.0):
    _, top_k, top_p, _ = columns(settings, len(weights))
    noise = jax.device_get(make_noise(keys(len(weights), seed), len(weights[0])))
    rows = zip(weights, *noise, top_k.tolist(), top_p.tolist(), strict=True)
    return [oracle.possible_draws(*row, order=order, merge=merge) for row in rows]


def check_draws(run, logits, order="top_k_first"):
    weights = np.array([oracle.weights(row) for row in logits])
    ids = sample(run, pk.top_k_top_p_sampling_from_logits, logits, order=order)
    assert [{i} for i in ids] == possible(weights, order=order)
    probs = weights.astype(logits.dtype)  # not normalised
    ids = sample(run, pk.top_k_top_p_sampling_from_probs, probs, order=order)
    assert [{i} for i in ids] == possible(probs.astype(np.float64), order=order)


@shapes
def test_softmax(run, rows, vocab, dtype):
    logits, temperatures = random_logits(rows, vocab, dtype), columns(SETTINGS, rows)[0]
    probs = run(pk.softmax, logits, temperatures)
    assert probs.dtype == np.float32
    for row, x, temperature in zip(probs, logits, temperatures.tolist(), strict=True):
        oracle.assert_filtered(row, x, temperature)


@shapes
def test_filters(run, rows, vocab, dtype):
    check_filtered(run, random_logits(rows, vocab, dtype), SETTINGS)


@shapes
def test_sampling(run, rows, vocab, dtype):
    check_draws(run, random_logits(rows, vocab, dtype))


@shapes
def test_chains(run, rows, vocab, dtype):
    rng, count = np.random.default_rng(vocab), 2
    p = rng.dirichlet(np.full(vocab, 0.02), (rows, count + 1))
    q = 0.6 * p[:, :-1] + 0.4 * rng.dirichlet(np.full(vocab, 0.02), (rows, count))
    p, q = (x.astype(jnp.dtype(dtype)) for x in (p, q))
    drafts = (q / rng.exponential(size=q.shape)).argmax(-1)
    drafts[2::5, 1] = -1
    split = jax.vmap(jax.random.split)(keys(rows))
    uniforms = jax.vmap(lambda key: jax.random.uniform(key, (count,)))(split[:, 0])
    noise = jax.device_get(make_noise(split[:, 1], vocab))
    for rule in ("block", "token") if vocab == VOCAB else ("block",):
        tokens, accepted = run(pk.chain_speculative_sampling, keys(rows), q, drafts, p, rule=rule)
        for row, n in enumerate(accepted):
            length, weight = oracle.verify(rule, q[row], drafts[row], p[row], uniforms[row])
            assert n == length
            assert {tokens[row, n]} == oracle.winners(weight, noise.blocks[row], noise.lanes[row])
            assert np.delete(tokens[row], n).tolist() == [*drafts[row, :n], *[-1] * (count - n)]
        assert vocab != VOCAB or set(accepted) == {0, 1, 2}


def test_the_joint_order(run):
    logits = random_logits(ROWS, VOCAB)
    joint, first = (check_filtered(run, logits, SETTINGS, order) for order in ORDERS[::-1])
    assert np.count_nonzero(joint[5]) > np.count_nonzero(first[5])
    check_draws(run, logits, "joint")


def test_top_p_is_a_share_of_what_the_order_says(run):
    logits = np.full((ROWS, VOCAB), -np.inf, np.float32)
    logits[:, :4] = np.log([0.4, 0.3, 0.2, 0.1])
    first, joint = (check_filtered(run, logits, [(1.0, 2, 0.5, 0.0)], x)[0, :4] for x in ORDERS)
    np.testing.assert_allclose([first, joint], [[1, 0, 0, 0], [4 / 7, 3 / 7, 0, 0]], rtol=1e-6)


def test_ties_at_an_edge_stay_and_greedy_takes_the_lowest_id(run):
    logits = np.zeros((ROWS, VOCAB), np.float32)
    logits[:, [VOCAB - 1, 775, 7]] = 1.0
    logits[3:] = np.random.default_rng(0).integers(4, size=(ROWS - 3, VOCAB))
    settings = [(0.0, 0, 1.0, 0.0), (1.0, 4, 0.5, 0.0), (1.0, 1, 1.0, 0.0), (1.0, 0, 1.0, 1.0)]
    probs = check_filtered(run, logits, settings)
    assert np.flatnonzero(probs[0]).tolist() == [7]
    assert np.count_nonzero(probs[1]) == VOCAB
    assert np.flatnonzero(probs[2]).tolist() == [7, 775, VOCAB - 1]


def test_best_values_that_crowd_into_one_lane_are_all_found(run):
    logits = random_logits(ROWS, VOCAB)
    logits[:, 5::768] = 20 + np.arange(6) / 10  # 768 is a multiple of each kernel's lanes.
    probs = check_filtered(run, logits, [(1.0, 5, 1.0, 0.0), (1.0, 0, 0.8, 0.0)])
    assert np.count_nonzero(probs, axis=1).tolist() == [5] * ROWS


def test_extreme_logits(run):
    logits = np.full((ROWS, VOCAB), np.finfo(np.float32).min)
    logits[1::2, [0, 4098]] = 3e38, 2e38
    logits[2::4, :3] = -np.inf
    check_filtered(run, logits, [(1.0, 0, 1.0, 0.0), (1.0, 2, 0.9, 0.0), (0.5, 40, 0.5, 0.1)])


def test_a_broken_row_yields_no_token_and_spares_the_rest(run):
    logits = np.zeros((ROWS, VOCAB), np.float32)
    logits[0::4, -1], logits[1::4], logits[2::4, 3], logits[3::4, -1] = np.nan, -np.inf, np.inf, 200
    broken = np.arange(ROWS) % 4 != 3
    for probs in (
        run(pk.softmax, logits, columns(SETTINGS)[0]),
        run(pk.filtered_probs, logits, *columns(SETTINGS), filter_apply_order=ORDERS[0]),
    ):
        assert np.isnan(probs[broken]).all()
        assert (probs[~broken, -1] == 1).all()
    for op in (pk.top_k_top_p_sampling_from_logits, pk.top_k_top_p_sampling_from_probs):
        assert sample(run, op, logits).tolist() == [-1, -1, -1, VOCAB - 1] * 3
    nothing = np.zeros_like(logits)
    assert set(sample(run, pk.top_k_top_p_sampling_from_probs, nothing)) == {-1}


@pytest.mark.parametrize("rule", ["block", "token"])
def test_where_a_chain_ends(run, rule):
    a, b, c = 1, 4098, 2000  # what the target is certain of
    cases = [  # drafts, tokens
        ([a, b], [a, b, c]),
        ([a, 0], [a, b, -1]),
        ([0, b], [a, -1, -1]),
        ([a, -1], [a, b, -1]),
        ([-1, b], [a, -1, -1]),
        ([a, VOCAB], [a, b, -1]),
        ([a, b], [-1, -1, -1]),  # a NaN at the first position
        ([a, b], [a, -1, -1]),  # at the second
        ([a, b], [a, b, -1]),  # at the last
        ([a, b], [a, -1, -1]),  # nothing to draw at the second
        ([0, b], [a, -1, -1]),  # a NaN that the row never reaches
        ([0, b], [a, -1, -1]),  # a draft that q could not have given, and so an empty residual
    ]
    drafts, expected = (np.array(x) for x in zip(*cases, strict=True))
    p = np.array(jax.nn.one_hot(np.tile([a, b, c], (ROWS, 1)), VOCAB))
    q = np.where(drafts[..., None] < 0, np.nan, np.asarray(jax.nn.one_hot(drafts, VOCAB)))
    p[6, 0, 9] = p[7, 1, 9] = p[8, 2, 9] = p[10, 1, 9] = np.nan
    p[9, 1], q[11] = 0, p[11, :2]
    tokens, accepted = run(pk.chain_speculative_sampling, keys(ROWS), q, drafts, p, rule=rule)
    assert tokens.tolist() == expected.tolist()
    assert accepted.tolist() == [2, 1, 0, 1, 0, 1, 0, 1, 2, 1, 0, 0]


@pytest.mark.slow
def test_a_draft_as_long_as_a_group_of_rows(run):
    path = np.arange(18).reshape(2, 9)
    p, drafts = np.eye(20, dtype=np.float32)[path], path[:, :8].copy()
    drafts[1, 7] = 19
    q = np.eye(20, dtype=np.float32)[drafts]
    tokens, _ = run(pk.chain_speculative_sampling, keys(2), q, drafts, p, rule="block")
    assert tokens.tolist() == [[*range(9)], [*range(9, 17), -1]]


def test_logits_and_their_softmax_give_the_same_token_but_for_rounding_ties(run):
    logits = random_logits(ROWS, VOCAB)
    # Two logits at the edge of top-k 1, too close for their float32 probabilities to differ.
    logits[6:] = -30
    logits[6:, [3, 900]] = 1e-9, 0
    settings = [*SETTINGS[:6], *[(1.0, 1, 1.0, 0.0)] * 6]
    weights, exceptions = [oracle.weights(row) for row in logits], set()
    probs = run(pk.softmax, logits, np.ones(ROWS, np.float32))
    for seed in range(2 if run.name == "gpu" else 40):
        first = sample(run, pk.top_k_top_p_sampling_from_logits, logits, settings, seed=seed)
        second = sample(run, pk.top_k_top_p_sampling_from_probs, probs, settings, seed=seed)
        within_rounding = possible(weights, settings, seed=seed, merge=1e-6)
        for row in np.flatnonzero(first != second):
            assert {first[row], second[row]} <= within_rounding[row]
            exceptions.add(row)
    assert exceptions and min(exceptions) >= 6


def test_the_samplers_take_temperature_and_min_p(run):
    logits, (temperature, *filters, min_p) = random_logits(ROWS, VOCAB), columns(SETTINGS)
    filtered = pk.filtered_probs(logits, temperature, *filters, min_p, implementation="xla")
    noise = jax.device_get(make_noise(keys(ROWS), VOCAB))
    expected = [
        oracle.possible_draws(*row, 0, 1.0)
        for row in zip(np.float64(filtered), *noise, strict=True)
    ]
    for op, values in (
        (pk.top_k_top_p_sampling_from_logits, logits),
        (pk.top_k_top_p_sampling_from_probs, np.exp(logits)),
    ):
        ids = op(keys(ROWS), values, *filters, temperature=temperature, min_p=min_p, **run.options)
        assert [{i} for i in ids.tolist()] == expected


@pytest.mark.parametrize("top_k", [None, 9])
def test_gradients_are_those_of_jax_softmax(run, top_k):
    logits, temperature = random_logits(3, 200), np.float32([0.7, 2.0, 0.0])
    up = np.random.default_rng(0).normal(size=logits.shape).astype(np.float32)
    kept = logits >= (np.sort(logits)[:, -top_k, None] if top_k else -1e30)

    def ours(x, t):
        op = partial(pk.filtered_probs, top_k=top_k) if top_k else pk.softmax
        return (op(x, t, **run.options) * up).sum()

    def theirs(x, t):  # The greedy row is constant.
        scaled = jnp.where(kept, x, 0)[:2] / t[:2, None]
        return (jax.nn.softmax(scaled, where=kept[:2]) * up[:2]).sum()

    found, expected = (jax.jit(jax.grad(f, (0, 1)))(logits, temperature) for f in (ours, theirs))
    for own, right in zip(found, expected, strict=True):
        np.testing.assert_allclose(own, right, atol=1e-5)

"""The draw from a row's best few values, against float64 NumPy and the full path."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels import shortlist
from pallas_kernels.backends import Backend
from pallas_kernels.drawing import make_noise
from pallas_kernels.filtering import Filters, Form
from tests.pallas_kernels import oracle
from tests.pallas_kernels.test_suite import VOCAB, columns, keys, random_logits

pytestmark = pytest.mark.wheel
ROWS, UNUSED = 48, -7


@jax.jit
def both(logits, temperature, top_k, top_p, min_p):
    """Return the shortlist's ids, or `UNUSED` where it gave up, and the full path's."""
    form, settings = Form(True, "top_k_first"), (temperature, top_k, top_p, min_p)
    noise, filters = make_noise(keys(ROWS), VOCAB), Filters.of(logits.shape, *settings)
    ids = shortlist.draw(
        logits, filters, temperature <= 0, form, noise, lambda: jnp.full(ROWS, UNUSED)
    )
    return ids, Backend("xla").draw(Backend("xla").describe(logits, form, *settings), noise)


@pytest.mark.parametrize("top_k", [1, 20, 40, 50, 120])
def test_it_draws_what_the_full_path_does(top_k):
    logits = np.round(random_logits(ROWS, VOCAB).clip(-99) * 32) / 32  # with ties
    logits[1, 5], logits[2, -1], logits[3], logits[4, 9:] = np.nan, np.inf, -np.inf, -np.inf
    logits[5, 77], logits[6, [900, 4]] = -np.nan, 50
    settings = [
        (3.0, top_k, 1, 0),
        (2.0, top_k, 0.8, 0),
        (0, 0, 1, 0),
        (4.0, top_k, 0.9, 0.5),
        (1, top_k, 0, 0),
    ]
    ids, expected = both(logits, *columns(settings, ROWS))
    assert ids.tolist() == expected.tolist()
    assert [ids[row] for row in (1, 2, 3, 5)] == [-1] * 4


@pytest.mark.parametrize(
    ("top_k", "tied", "temperature"),
    [(40, 200, 1), (121, 0, 1), (0, 0, 1), (5, 200, 0), (5, 200, 1e-9)],
)
def test_it_gives_up_where_a_row_keeps_more(top_k, tied, temperature):
    logits = random_logits(ROWS, VOCAB)
    logits[7, : 20 * tied : 20] = 99
    assert both(logits, *columns([(temperature, top_k, 0.9, 0)], ROWS))[0][0] == UNUSED


@pytest.mark.parametrize("order", ["top_k_first", "joint"])
def test_the_samplers_follow_the_oracle_under_a_small_top_k(order):
    logits = random_logits(ROWS, VOCAB) / 2
    weights, noise = map(oracle.weights, logits), jax.device_get(make_noise(keys(ROWS), VOCAB))
    expected = [
        oracle.possible_draws(*row, 40, 0.3, order=order)
        for row in zip(weights, *noise, strict=True)
    ]
    for op, values in (
        (pk.top_k_top_p_sampling_from_logits, logits),
        (pk.top_k_top_p_sampling_from_probs, np.exp(logits)),
    ):
        assert [
            {i} for i in op(keys(ROWS), values, 40, 0.3, filter_apply_order=order).tolist()
        ] == expected

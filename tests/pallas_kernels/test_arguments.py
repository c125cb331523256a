import jax
import numpy as np
import pytest

import pallas_kernels as pk

FILTERS = {"top_k": 2, "top_p": 0.9}
GOOD = {
    pk.softmax: {"logits": np.zeros((2, 5))},
    pk.filtered_probs: {"logits": np.zeros((2, 5))},
    pk.top_k_top_p_sampling_from_logits: {"logits": np.zeros((2, 5)), **FILTERS},
    pk.top_k_top_p_sampling_from_probs: {"probs": np.ones((2, 5)), **FILTERS},
    pk.chain_speculative_sampling: {
        "draft_probs": np.ones((2, 3, 5)),
        "draft_token_ids": np.zeros((2, 3), int),
        "target_probs": np.ones((2, 4, 5)),
    },
}
ROWS = [
    np.zeros((1, 2, 5)),
    1.0,
    np.zeros((2, 0)),
    np.zeros((2, 5), int),
    None,
    [[1.0], [1.0, 2.0]],
]
BAD = {
    "logits": ROWS,
    "probs": ROWS,
    "draft_probs": [np.ones((2, 5)), np.ones((2, 3, 5), int)],
    "draft_token_ids": [np.zeros((2, 3)), np.zeros((2, 4), int)],
    "target_probs": [np.ones((2, 3, 5)), np.ones((2, 4, 6))],
    "key": [0, None, np.zeros(3, np.uint32), np.zeros((3, 2), np.uint32), np.zeros(2)],
    "temperature": [-1, float("nan"), "hot", np.ones(3), np.ones((2, 1))],
    "top_k": [0.95, -2, "all", True],
    "top_p": [40, -0.1, [0.5, 1.5]],
    "min_p": [2],
    "filter_apply_order": ["top_p_first", None],
    "rule": ["coupled"],
    "implementation": ["cuda", None, "gpu" if jax.default_backend() == "tpu" else "tpu"],
    "interpret": ["yes"],
}


@pytest.mark.parametrize("op", GOOD, ids=lambda op: op.__name__)
def test_a_bad_argument_is_named(op):
    names = op.__code__.co_varnames[: op.__code__.co_argcount + op.__code__.co_kwonlyargcount]
    good = GOOD[op] | ({"key": jax.random.key(0)} if "key" in names else {})
    for name in names:
        for value in BAD[name]:
            with pytest.raises((TypeError, ValueError), match=f"^{name}"):
                op(**good | {name: value})
    with pytest.raises(ValueError, match="interpret=True needs"):
        op(**good, implementation="xla", interpret=True)


def test_keys_and_settings_come_in_several_forms():
    logits, key = np.random.default_rng(0).normal(size=(2, 50)), jax.random.key(3)
    expected = pk.top_k_top_p_sampling_from_logits(key, logits, 20, 1).tolist()
    for own in (
        jax.random.PRNGKey(3),
        jax.random.split(key),
        jax.random.split(jax.random.PRNGKey(3)),
    ):
        ids = pk.top_k_top_p_sampling_from_logits(own, logits.tolist(), [20, 20], np.float64(1))
        assert ids.tolist() == expected


def test_a_single_row_needs_no_batch_axis_and_no_filter():
    row, key = np.random.default_rng(0).uniform(size=50), jax.random.key(3)
    for op in (pk.softmax, pk.filtered_probs):
        np.testing.assert_array_equal(op(row), op(row[None])[0], strict=True)
    for op in (pk.top_k_top_p_sampling_from_logits, pk.top_k_top_p_sampling_from_probs):
        np.testing.assert_array_equal(op(key, row), op(key, row[None], 0, 1.0)[0], strict=True)
        assert op(key, row, None, None, min_p=None) == op(key, row)

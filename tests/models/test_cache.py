"""Attention over the cache, against a softmax in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec.drafters.tree import lineage
from jspec.models import fused, pages
from jspec.models.cache import KVCache, Placement
from jspec.models.pages import PAGE
from tests import tiny
from tests.helpers import scratch_bytes

PARENTS = [-1, 0, 0, 2, 1, 3]
STARTS = [PAGE - 3, 2 * PAGE + 20]


def expected(cache, q, k, v, window):
    result = np.zeros_like(q)
    for row, start in enumerate(STARTS):
        for node in range(len(PARENTS)):
            path = [node]
            while PARENTS[path[0]] >= 0:
                path.insert(0, PARENTS[path[0]])
            keys, values = (
                np.concatenate([old[row, :, :start], new[row][:, path]], 1)[:, -(window or 0) :]
                for old, new in zip(cache, (k, v), strict=True)
            )
            weights = np.exp(np.einsum("ngd,nsd->ngs", q[row, :, :, node], keys))
            result[row, :, :, node] = weights @ values / weights.sum(-1, keepdims=True)
    return result


@pytest.mark.parametrize("attend", [pages.together, pages.row_by_row])
@pytest.mark.parametrize(
    ("capacity", "window", "how"),
    [
        (3 * PAGE, None, None),
        (2 * PAGE + 40, None, None),
        (3 * PAGE, 3, None),
        (3 * PAGE, 99, "xla"),
    ],
)
def test_a_tree_sees_the_text_and_its_ancestors(monkeypatch, attend, capacity, window, how):
    monkeypatch.setattr(pages, "attend", attend)
    rng = np.random.default_rng(0)
    cache = KVCache(*rng.standard_normal((2, 3, 2, capacity, 8), np.float32))  # one row is idle
    q, (k, v) = (rng.standard_normal(x, np.float32) for x in ((2, 2, 3, 6, 8), (2, 2, 2, 6, 8)))

    @jax.jit
    def run(cache):
        at = Placement.tree(jnp.array(STARTS), lineage(jnp.array([PARENTS] * 2)), capacity)
        return cache.attend(at.within(window), q, k, v, how)

    mixed, after = run(cache)
    np.testing.assert_allclose(mixed, expected(cache, q, k, v, window), atol=1e-5)
    np.testing.assert_array_equal(after.keys[2], cache.keys[2])


@pytest.mark.parametrize("how", [None, "xla"])
@pytest.mark.parametrize("broken", ["keys", "values"])
def test_a_nan_reaches_only_the_tokens_that_see_it(how, broken):
    cache, q = KVCache(*jnp.zeros((2, 1, 1, PAGE, 8))), jnp.ones((1, 1, 1, 6, 8))
    k, v = (q[0].at[:, :, 2, 0].set(jnp.nan if x == broken else 1) for x in ("keys", "values"))
    at = Placement.tree(jnp.array([0]), lineage(jnp.array([PARENTS])), PAGE)
    mixed, cache = cache.attend(at, q, k, v, how)
    assert np.isnan(mixed).any(-1).ravel().tolist() == [False, False, True, True, False, True]
    after = Placement.chain(jnp.array([1]), 1, PAGE)  # The entry is now stale.
    assert np.isfinite(
        cache.attend(after, q[..., :1, :], q[0, ..., :1, :], q[0, ..., :1, :], how)[0]
    ).all()


def test_pages_past_the_text_are_never_read():
    """They hold NaN, which a masked read would spread."""
    zeros = jnp.zeros((1, 1, 4 * PAGE, 8)).at[:, :, PAGE:].set(jnp.nan)
    new = jnp.ones((1, 1, 2, 8))
    at = Placement.chain(jnp.array([PAGE - 2]), 2, 4 * PAGE)
    assert np.isfinite(KVCache(zeros, zeros).attend(at, new[:, :, None], new, new)[0]).all()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Elsewhere all rows read together.")
def test_a_short_row_does_not_pay_for_a_long_neighbour():
    zeros = jnp.zeros((2, 1, 4 * PAGE, 8)).at[0, :, PAGE:].set(jnp.nan)
    new = jnp.ones((2, 1, 2, 8))
    at = Placement.chain(jnp.array([5, 3 * PAGE]), 2, 4 * PAGE)
    assert np.isfinite(KVCache(zeros, zeros).attend(at, new[:, :, None], new, new)[0]).all()


@pytest.mark.wheel
def test_scratch_memory_does_not_grow_with_the_cache():
    def step(carry, index):
        cache, x = carry
        at = Placement.chain(jnp.full(1, index), 4, cache.capacity)
        mixed, cache = cache.attend(at, x[:, :, None], x, x)
        path = at.cache_indices + (mixed.sum() > 0)  # As in a round, it follows from the pass.
        return cache.moved(path, at.cache_indices), mixed[:, :, 0]

    cache = KVCache(*(jnp.zeros((2, 4, 64 * PAGE, 64), jnp.uint16) for _ in "kv"))
    assert scratch_bytes(step, (cache, jnp.ones((1, 4, 4, 64)))) < cache.keys.nbytes / 8


def test_fused_attention_is_used_only_where_it_passes_its_check(monkeypatch):
    from jspec.checkpoints.config import decoder_config

    assert fused.check_fused("xla", 3, 8) is None
    if jax.default_backend() == "cpu":
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        with pytest.warns(UserWarning, match="cuDNN's attention is not used"):
            assert fused.choose_fused(decoder_config(tiny.llama_config()), jnp.bfloat16) is None

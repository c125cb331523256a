"""Storing a block in the paged cache and attending over it, against a softmax in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec.drafters.tree import lineage
from jspec.ops.attention import (
    PAGE_SIZE,
    Heads,
    HeadShape,
    Rope,
    Rotary,
    consecutive_pages,
    join_heads,
    move_entries,
)
from jspec.ops.buffers import stored_type
from jspec.ops.kernels import Kernels
from jspec.stores.base import Placement
from jspec.stores.pages import KVCache
from pallas_kernels.attention import xla
from tests.cpu.cases import decoding_case
from tests.helpers import scratch_bytes, tiered

PARENTS = [-1, 0, 0, 2, 1, 3]
STARTS = [253, 532]


def attend(cache, layer, at, window, q, k, v):
    """Take scaled queries `[B, N, G, T, D]`, and keys and values `[B, N, T, D]`, without RoPE."""
    rows, heads, group, count, dim = q.shape
    qkv = jnp.concatenate([q.reshape(rows, -1, count, dim) * dim**0.5, k, v], axis=1)
    shape = HeadShape(heads * group, heads, dim)
    given = Heads(join_heads(qkv), Rotary.at(at.positions, Rope()), shape)
    mixed, cache = cache.attend_heads(layer, at, window, given)
    return jnp.moveaxis(mixed.reshape(rows, count, heads, group, dim), 1, 3), cache


def expected(context, q, k, v, window):
    result = np.zeros_like(q)
    for row, start in enumerate(STARTS):
        old = [context[row, :start, i::2].swapaxes(0, 1) for i in (0, 1)]
        for node in range(len(PARENTS)):
            path = [node]
            while PARENTS[path[0]] >= 0:
                path.insert(0, PARENTS[path[0]])
            keys, values = (
                np.concatenate([before, new[row][:, path]], 1)[:, -(window or 0) :]
                for before, new in zip(old, (k, v), strict=True)
            )
            weights = np.exp(np.einsum("ngd,nsd->ngs", q[row, :, :, node], keys))
            result[row, :, :, node] = weights @ values / weights.sum(-1, keepdims=True)
    return result


@pytest.mark.parametrize("window", [None, 3, 99])
def test_a_tree_sees_the_text_and_its_ancestors(window):
    rng = np.random.default_rng(0)
    pages = rng.standard_normal((2 * 80, PAGE_SIZE, 4, 8), np.float32)
    tables = rng.permutation(np.arange(1, 80))[:70].reshape(2, 35)
    q, (k, v) = (rng.standard_normal(x, np.float32) for x in ((2, 2, 3, 6, 8), (2, 2, 2, 6, 8)))

    @jax.jit
    def run(cache):
        at = Placement.tree(jnp.array(tables), jnp.array(STARTS), lineage(jnp.array([PARENTS] * 2)))
        return attend(cache, 1, at, window, q, k, v)

    mixed, after = run(KVCache(pages, layers=2))
    context = pages[1::2][tables].reshape(2, -1, 4, 8)
    np.testing.assert_allclose(mixed, expected(context, q, k, v, window), atol=1e-5)
    changed = (after.pages != pages).any(axis=(2, 3))
    assert (changed[::2].sum(), changed[1::2].sum()) == (0, 2 * len(PARENTS))


@pytest.mark.parametrize("attention", ["xla", "tpu"])
@pytest.mark.parametrize("broken", ["keys", "values"])
def test_a_nan_reaches_only_the_tokens_that_see_it(monkeypatch, attention, broken):
    """The TPU's kernel adds its mask, so its cache encodes a NaN in another way."""
    monkeypatch.setattr(
        "jspec.ops.attention.paged_attention", lambda *x, window, **_: xla.attend(*x, window, "cpu")
    )
    q = jnp.ones((1, 1, 1, 6, 8))
    k, v = (q[0].at[:, :, 2, 0].set(jnp.nan if x == broken else 1) for x in ("keys", "values"))
    tables, one = jnp.array([[1]]), q[..., :1, :]

    @jax.jit
    def run(cache):
        at = Placement.tree(tables, jnp.array([0]), lineage(jnp.array([PARENTS])))
        mixed, cache = attend(cache, 0, at, None, q, k, v)
        after = Placement.chain(tables, jnp.array([1]), 1)  # The entry is now stale.
        return mixed, *attend(cache, 0, after, None, one, one[0], one[0])

    with Kernels("cpu", attention).in_use():
        mixed, later, cache = run(KVCache.empty(HeadShape(1, 1, 8), 1, 2, jnp.float32))
    assert np.isfinite(later).all()
    assert np.isnan(mixed).any(-1).ravel().tolist() == [False, False, True, True, False, True]
    assert np.isfinite(cache.pages).all() == (attention == "tpu")


@pytest.mark.parametrize(
    ("heads", "dim", "dtype", "stored"),
    tiered(
        cases := [
            (3, 64, "bfloat16", (4, 128)),
            (3, 96, "float32", (8, 128)),
            (8, 64, "bfloat16", (8, 128)),
            (10, 128, "bfloat16", (32, 128)),
            (2, 256, "bfloat16", (4, 256)),
        ],
        quick=cases[:1],
        slow=cases[1:2],
    ),
)
def test_heads_are_folded_into_what_the_tpus_kernel_takes(heads, dim, dtype, stored):
    rng = np.random.default_rng(0)
    q = rng.standard_normal((1, heads, 3, 5, dim), np.float32) * dim**-0.5
    k, v = rng.standard_normal((2, 1, heads, 5, dim), np.float32)

    def run():
        cache = KVCache.empty(HeadShape(3 * heads, heads, dim), 1, 2, dtype)
        return attend(cache, 0, Placement.chain(jnp.array([[1]]), jnp.array([0]), 5), None, q, k, v)

    with Kernels("tpu", "tpu", interpret=True).in_use():
        assert "pure_callback" in str(jax.make_jaxpr(run)())  # It stands for the kernel.
        mixed, cache = jax.jit(run)()
    weights = np.exp(np.einsum("bngtd,bnsd->bngts", q, k)) * np.tri(5)
    right = np.einsum("bngts,bnsd->bngtd", weights / weights.sum(-1, keepdims=True), v)
    np.testing.assert_allclose(mixed, right, atol=1e-5 if dtype == "float32" else 4e-2)
    assert cache.pages.shape[2:] == stored


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "dim", "sinks"), [("gpu", 64, True), ("tpu", 64, True), ("tpu", 512, False)]
)
def test_sinks_and_wide_heads_take_each_accelerators_path(platform, dim, sinks):
    case = decoding_case(HeadShape(4, 2, dim), "bfloat16", 21, sinks)
    with Kernels("cpu").in_use():
        right = jax.jit(lambda *x: case.op(*x))(*case.arguments())
    with Kernels(platform, platform, interpret=True).in_use():
        mixed = jax.jit(lambda *x: case.op(*x))(*case.arguments())
    np.testing.assert_allclose(mixed, right, atol=4e-2)


def test_an_idle_row_and_tokens_past_a_rows_pages_write_only_the_null_page():
    cache, new = KVCache(jnp.zeros((3, PAGE_SIZE, 2, 8)), layers=1), jnp.ones((2, 1, 4, 8))
    at = Placement.chain(jnp.array([[2], [0]]), jnp.array([PAGE_SIZE - 1, 3]), 4)
    _, after = jax.jit(attend)(cache, 0, at, None, new[:, :, None], new, new)
    assert after.pages.any(axis=(2, 3)).sum(axis=1)[1:].tolist() == [0, 1]


@pytest.mark.wheel
@pytest.mark.parametrize("count", [1, 4])
def test_scratch_memory_does_not_grow_with_the_cache(count):
    tables, pages = consecutive_pages(1, 16384)

    def step(carry, index):
        cache, x = carry
        at = Placement.chain(tables, jnp.full(1, index), count)
        mixed, cache = attend(cache, index % 2, at, None, x[:, :, None], x, x)
        path = at.cache_indices + (mixed.sum() > 0)  # As in a round, it follows from the pass.
        pages = move_entries(cache.pages, 2, tables, path, at.cache_indices)
        return KVCache(pages, layers=2), mixed[:, :, 0]

    cache = KVCache(jnp.zeros((2 * pages, PAGE_SIZE, 8, 64), stored_type(jnp.bfloat16)), layers=2)
    assert scratch_bytes(step, (cache, jnp.ones((1, 4, count, 64)))) < cache.pages.nbytes / 16

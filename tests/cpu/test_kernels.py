"""The CPU kernels on this processor, against XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec.loading.cpu_check import Storage, matrix, results
from jspec.ops.attention import Heads, HeadShape, Rotary
from jspec.ops.kernels import CPP_KERNELS, Kernels
from jspec.ops.matrices import Quantized
from jspec.ops.packed import Packed, pack, pack_all
from jspec.ops.sampling import DECODING, CpuBackend, best_of
from jspec.stores.base import Placement
from jspec.stores.pages import KVCache
from pallas_kernels.backends import Backend
from pallas_kernels.self_check import case_difference
from tests.cpu.cases import CASES, STORAGES, normal


def on_device(storage, *shape):
    return jax.device_put(matrix(storage, *shape))


@pytest.mark.parametrize("name", CASES)
def test_an_op_matches_xla(name):
    (ours,), (right,) = (results([CASES[name]], x, jax.jit) for x in (CPP_KERNELS, Kernels("cpu")))
    assert case_difference(ours, right, CASES[name]) is None


@pytest.mark.parametrize("name", STORAGES)
def test_a_row_gives_the_same_bits_in_any_batch(name):
    weight, x = pack(on_device(STORAGES[name], 200, 328)), normal(23, 328)
    x[4] = 0
    whole = np.asarray(weight.project(x))
    assert isinstance(weight, Packed) and not whole[4].any() and whole[5].any()
    for count in (1, 2, 7):
        np.testing.assert_array_equal(weight.project(x[-count:]), whole[-count:])


@pytest.mark.parametrize("name", STORAGES)
def test_unpacking_restores_a_matrix(name):
    weight = on_device(STORAGES[name], 2, 37, 90)
    jax.tree.map(np.testing.assert_array_equal, pack(weight).unpacked(), weight)


def test_packing_keeps_no_second_copy_and_keeps_a_shared_matrix_shared():
    weight = on_device(STORAGES["w8a8"], 64, 64)
    first, second = pack_all([weight, jax.tree.map(lambda x: x, weight)])
    assert not first.stored.codes.committed  # A caller's inputs may lie on other devices.
    assert first is second and weight.codes.is_deleted() and weight.scales.is_deleted()


@pytest.mark.parametrize("kind", ["float8_e4m3fn", "float8_e5m2"])
def test_every_fp8_number_is_read_exactly(kind):
    codes = np.arange(256, dtype=np.uint8).view(jnp.dtype(kind))[:, None]
    codes = codes[np.isfinite(codes.astype(np.float32))][:, None]
    arrays = jax.device_put((codes, np.ones(codes.shape, np.float32)))
    weight = pack(Quantized(*arrays, None, None, 1, 1, jnp.dtype("float32")))
    assert isinstance(weight, Packed)
    np.testing.assert_array_equal(weight.project(np.ones(1)), codes[:, 0].astype(np.float32))


def test_what_the_kernels_cannot_read_is_left_to_xla():
    nan = on_device(Storage("float8_e4m3fn"), 4, 8)
    nan = jax.tree.map(lambda x: x.at[0, 0].set(np.nan) if x is nan.codes else x, nan)
    for weight in (nan, on_device(Storage("uint8", group_size=12), 4, 48)):
        assert pack_all(weight) is weight and not weight.codes.is_deleted()


@pytest.mark.parametrize("name", ["bfloat16", "w8a8", "w4a16 in groups"])
@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_broken_input_spoils_only_its_own_row(name, fault):
    x = normal(3, 64)
    x[1, 9] = fault
    finite = np.isfinite(pack(on_device(STORAGES[name], 40, 64)).project(x))
    assert finite[::2].all() and not finite[1].any()


SHAPE, TABLES = HeadShape(3, 1, 64), np.arange(1, 9)[None]


def attend(cache, at, qkv, window=None):
    rotary = Rotary(*[np.ones((1, 1, 1, 32), np.float32)] * 2)
    with CPP_KERNELS.in_use():
        return cache.attend_heads(0, at, window, Heads(qkv[None], rotary, SHAPE))


@pytest.mark.parametrize("window", [None, 50, 2])
def test_a_path_of_a_tree_gives_the_bits_of_plain_decoding(window):
    """The other nodes hold NaN, and lie between those of the path."""
    text, path, start = normal(100, 320), [0, 3, 4, 9, 18], 95
    lineage, nodes = np.eye(20, dtype=bool), np.full((20, 320), np.nan, np.float32)
    lineage[:, 0], lineage[np.ix_(path, path)], nodes[path] = True, np.tri(5), text[start:]
    with CPP_KERNELS.in_use():
        cache = KVCache.empty(SHAPE, 1, 9, jnp.bfloat16)
    whole, _ = attend(cache, Placement.chain(TABLES, np.array([0]), 100), text, window)
    _, cache = attend(cache, Placement.chain(TABLES, np.array([0]), start), text[:start], window)
    step, _ = attend(cache, Placement.chain(TABLES, np.array([start]), 1), nodes[:1], window)
    tree, _ = attend(cache, Placement.tree(TABLES, np.array([start]), lineage[None]), nodes, window)
    assert np.isfinite(whole).all() and np.isnan(tree[0, 1]).all()
    np.testing.assert_array_equal(tree[0, path], whole[0, start:])
    np.testing.assert_array_equal(step[0, 0], whole[0, start])


def test_padding_is_not_stored_and_gives_zeros():
    with CPP_KERNELS.in_use():
        cache = KVCache.empty(SHAPE, 1, 9, jnp.bfloat16)
    at = Placement.chain(TABLES, np.array([14]), 4)._replace(live=np.arange(4)[None] < 2)
    mixed, cache = attend(cache, at, normal(4, 320))
    assert mixed[0].any(axis=1).tolist() == [True, True, False, False]
    assert cache.pages.any(axis=(1, 2, 3)).nonzero()[0].tolist() == [1]


def test_filters_keep_ties_and_refuse_broken_rows_as_xla_does():
    logits = np.round(2 * normal(8, 3000))
    logits[4, 77], logits[5, 5], logits[6], logits[7] = np.nan, np.inf, -np.inf, 1.0
    for settings in [(0.0,), (1.0, 10), (1.3, 0, 0.8), (1.0, 500, 0.5, 0.01), (1.0, 0, 1.0, 0.1)]:
        ours, right = (
            x.write(x.describe(jnp.asarray(logits), DECODING, *settings))
            for x in (CpuBackend(), Backend("xla"))
        )
        np.testing.assert_allclose(ours[:4], right[:4], rtol=1e-5)
        np.testing.assert_allclose(ours[7], right[7], rtol=1e-5)
        assert np.isnan(ours[4:7]).any(axis=1).all()


def test_the_best_values_come_in_xlas_order():
    rows = np.round(normal(3, 2000)) + 0.0
    rows[1, 1234], rows[2, 3:] = np.nan, -np.inf
    with CPP_KERNELS.in_use():
        ours = best_of(rows, 32)
    jax.tree.map(np.testing.assert_array_equal, tuple(ours), tuple(jax.lax.top_k(rows, 32)))

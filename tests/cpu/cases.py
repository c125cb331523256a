"""Inputs that fit no tile, for every path of the kernels."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from jspec.loading.cpu_check import (
    TOLERANCES,
    Storage,
    attention_case,
    matrix,
    product_case,
    sampling_case,
)
from jspec.ops.attention import Heads, HeadShape, Rotary
from jspec.ops.matrices import Groups
from jspec.stores.base import Accepted, Placement
from jspec.stores.pages import KVCache
from pallas_kernels.cases import Case

STORAGES = {
    "bfloat16": Storage("bfloat16"),
    "float32": Storage("float32", "float32"),
    "w8a8": Storage("int8", int8_inputs=True),
    "w8a8 in float32": Storage("int8", "float32", int8_inputs=True),
    "w8a16 in groups": Storage("int8", group_size=32),
    "w4a16 in groups": Storage("uint8", group_size=32),
    "w4a16 by row": Storage("uint8"),
    "w4a8": Storage("uint8", group_size=32, int8_inputs=True),
    "w4a8 in float32": Storage("uint8", "float32", group_size=32, int8_inputs=True),
    "w4 in float32": Storage("uint8", "float32", group_size=16),
    "mxfp4": Storage("uint8", group_size=32, fp4=True),
    "mxfp4 in float32": Storage("uint8", "float32", group_size=32, fp4=True),
    "e4m3 in groups": Storage("float8_e4m3fn", group_size=48),
    "e4m3 in float32": Storage("float8_e4m3fn", "float32"),
    "e5m2": Storage("float8_e5m2"),
}
# Temperature, top-k and top-p
SETTINGS = np.array([(1, 40, 0.95), (0, 0, 1), (2, 0, 0.9), (0.7, 300, 1), (1, 1, 1), (1, 0, 1)])


def normal(*shape, seed=5):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def experts_case(storage, shuffled):
    """One expert is idle, and the last two rows belong to none."""
    sizes, inputs = np.int32([3, 0, 11, 1]), 96

    def arguments():
        stack = matrix(storage, len(sizes), 45, inputs)
        if shuffled:
            stack = replace(stack, order=normal(len(sizes), inputs).argsort().astype(np.int32))
        return stack, normal(17, inputs), sizes

    return Case(
        "experts",
        lambda w, x, sizes: w.project_groups(x, Groups(sizes, len(x))),
        arguments,
        TOLERANCES[storage.dtype],
    )


def lookup_case(storage):
    def arguments():
        return matrix(storage, 37, 88), np.int32([[0, 36, 16], [15, -1, 32]])

    return Case("lookup", lambda table, ids: table.rows(ids), arguments, 1e-6)


def decoding_case(shape, dtype, window, sinks=False):
    """A prompt in two segments, a tree whose second branch is committed, and one more token."""
    lineage = jnp.array([[[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]]], bool)

    def op(qkv, angles):
        tables, cache = jnp.array([[3, 1, 5, 2, 4]]), KVCache.empty(shape, 2, 6, jnp.dtype(dtype))
        outputs, logits = [], jnp.linspace(-1, 6, shape.queries) if sinks else None

        def attend(cache, at):
            waves = (f(angles[at.positions][:, None]) for f in (jnp.cos, jnp.sin))
            heads = Heads(qkv[at.cache_indices], Rotary(*waves), shape, logits)
            mixed, cache = cache.attend_heads(1, at, window, heads)
            outputs.append(mixed.ravel())
            return cache

        cache = attend(cache, Placement.chain(tables.repeat(2, 0), jnp.array([0, 31]), 31))
        cache = attend(cache, tree := Placement.tree(tables, jnp.array([62]), lineage))
        cache = cache.committed(tree, (), Accepted(jnp.array([62]), jnp.array([[0, 2, 3]]), None))
        attend(cache, Placement.chain(tables, jnp.array([65]), 1))
        return jnp.concatenate(outputs)

    def arguments():
        return normal(66, (shape.queries + 2 * shape.keys) * shape.dim), normal(66, shape.dim // 2)

    return Case("decoding", op, arguments, TOLERANCES[dtype])


CASES = {
    **{f"product, {k}": product_case(x, 13, 107, 328) for k, x in STORAGES.items()},
    **{f"{n} row(s)": product_case(STORAGES["bfloat16"], n, 33, 7) for n in range(1, 9)},
    **{f"{n} int8 row(s)": product_case(STORAGES["w8a8"], n, 1, 130) for n in (1, 2, 3, 8)},
    **{f"{n} w4a8 row(s)": product_case(STORAGES["w4a8"], n, 40, 77) for n in (1, 4, 8)},
    "odd 4-bit inputs": product_case(STORAGES["w4a16 by row"], 2, 5, 77),
    "experts": experts_case(STORAGES["bfloat16"], shuffled=False),
    "experts in activation order": experts_case(STORAGES["w4a16 in groups"], shuffled=True),
    **{
        f"lookup, {k}": lookup_case(STORAGES[k])
        for k in ("bfloat16", "w8a8", "w4a16 in groups", "w4a8")
    },
    "tree": attention_case(HeadShape(7, 1, 40), 37, "bfloat16"),
    "tree in a window": attention_case(HeadShape(2, 2, 8), 19, "float32", window=3),
    "decoding": decoding_case(HeadShape(6, 2, 64), "bfloat16", None),
    "decoding in a window": decoding_case(HeadShape(3, 3, 22), "float32", 21),
    "decoding with sinks": decoding_case(HeadShape(6, 2, 64), "bfloat16", 21, sinks=True),
    "heads of 256": decoding_case(HeadShape(2, 1, 256), "float32", 21),
    "heads of 512": decoding_case(HeadShape(2, 1, 512), "bfloat16", None),
    "sampling": sampling_case(20_011, SETTINGS),
    "sampling among few": sampling_case(7, SETTINGS),
}

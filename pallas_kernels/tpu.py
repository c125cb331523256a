"""Pallas kernels for TPU. A program holds one row in VMEM, so HBM is read and written once."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.drawing import BLOCK, Noise, pad_vocab, residual
from pallas_kernels.filtering import REDUCE, Filters, Reduction, Terms, bisect, distribution

SUBLANES = 8
_ROWS_ARE_INDEPENDENT = pltpu.CompilerParams(dimension_semantics=("parallel",))


def _tiled(rows: Array, fill: float) -> Array:
    """`[R, V]` -> `[R, blocks, 128]`, in whole vector registers."""
    return pad_vocab(rows, SUBLANES * BLOCK, fill).reshape(len(rows), -1, BLOCK)


def _row_spec(array: Array | jax.ShapeDtypeStruct) -> pl.BlockSpec:
    return pl.BlockSpec((None, *array.shape[1:]), lambda row: (row, 0, 0))


def _iota(shape: tuple[int, ...], axis: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, shape, axis).astype(jnp.float32)


def _filter_kernel(settings_ref: Any, logits_ref: Any, probs_ref: Any) -> None:
    def read() -> tuple[Array, Array]:
        return logits_ref[...], _iota(logits_ref.shape, 0) * BLOCK + _iota(logits_ref.shape, 1)

    def fold(terms: Terms, reductions: Sequence[Reduction]) -> list[Array]:
        return [REDUCE[name](term) for name, term in zip(reductions, terms(*read()), strict=True)]

    filters = Filters(*(settings_ref[i, pl.program_id(0)] for i in range(len(Filters._fields))))
    probs_ref[...] = distribution(fold, lambda *args: bisect(fold, *args), filters)(*read())


def filter_rows(logits: Array, filters: Filters, *, interpret: bool) -> Array:
    """See `xla.filter_rows`."""
    tiles = _tiled(logits, -jnp.inf)
    probs = pl.pallas_call(
        _filter_kernel,
        out_shape=jax.ShapeDtypeStruct(tiles.shape, jnp.float32),
        grid=(len(tiles),),
        in_specs=[pl.BlockSpec(memory_space=pltpu.SMEM), _row_spec(tiles)],
        out_specs=_row_spec(tiles),
        compiler_params=_ROWS_ARE_INDEPENDENT,
        interpret=interpret,
        name="filter_rows_tpu",
    )(jnp.stack(filters), tiles)
    return probs.reshape(len(logits), -1)[:, : logits.shape[1]]


def _first_best(scores: Array, axis: int) -> Array:
    return jnp.min(jnp.where(scores == jnp.max(scores), _iota(scores.shape, axis), jnp.inf))


def _draw_kernel(p_ref: Any, q_ref: Any, blocks_ref: Any, lanes_ref: Any, id_ref: Any) -> None:
    weights = residual(p_ref[...], q_ref[...])
    masses = jnp.sum(weights, axis=1, keepdims=True)
    block = _first_best(masses * blocks_ref[...], axis=0)
    chosen = jnp.where(_iota(weights.shape, 0) == block, weights, 0.0)
    lane = _first_best(jnp.sum(chosen, axis=0, keepdims=True) * lanes_ref[...], axis=1)
    token = jnp.where(jnp.sum(masses) > 0.0, block * BLOCK + lane, -1.0)
    id_ref[...] = jnp.full(id_ref.shape, token).astype(jnp.int32)


def draw_rows(p: Array, q: Array, noise: Noise, *, interpret: bool) -> Array:
    """See `xla.draw_rows`."""
    block_noise = pad_vocab(noise.blocks, SUBLANES, 0.0)[:, :, None]
    inputs = (_tiled(p, 0.0), _tiled(q, 0.0), block_noise, noise.lanes[:, None])
    ids = jax.ShapeDtypeStruct((len(p), 1, BLOCK), jnp.int32)
    return pl.pallas_call(
        _draw_kernel,
        out_shape=ids,
        grid=(len(p),),
        in_specs=[_row_spec(array) for array in inputs],
        out_specs=_row_spec(ids),
        compiler_params=_ROWS_ARE_INDEPENDENT,
        interpret=interpret,
        name="draw_rows_tpu",
    )(*inputs)[:, 0, 0]

"""Products of tiles, with Hopper's `wgmma` or with the `mma` of the other cards.

Both keep a result in the same register layout, so a kernel's own arithmetic is the same for both.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.cards import Card
from pallas_kernels.mosaic_gpu import load_as
from pallas_kernels.pipeline import TILE_BYTES

HEIGHT = 64  # of a left operand, and of a result

_RESULT: Any = plgpu.Layout.WGMMA
_NEWER: Any = plgpu  # for the names that jax 0.10 lacks


@dataclass(frozen=True)
class TensorCores(ABC):
    plain: bool  # whether arrays and `jnp.dot` stand in for the layouts and the instruction
    tile_bytes: int  # the width of the tiles of its operands' buffers, at most

    @abstractmethod
    def times_rows(self, lefts: Sequence[Any], rights: Sequence[Any]) -> Array:
        """Return the sum of `left @ right.T`. Operands are refs; a left one may be an array."""

    @abstractmethod
    def add_product(self, start: Array, left: Array, right_ref: Any, spare_ref: Any) -> Array:
        """Return `start + left @ right`, where `left` is laid out like a result.

        This may overwrite `spare_ref`, which is shared memory in the shape and type of `left`.
        """

    @abstractmethod
    def left_layout(self, dtype: DTypeLike) -> Any:
        """Return the layout that a left operand of this type must have in registers."""

    def load(self, ref: Any, layout: Any, optimized: bool = False) -> Array:
        return ref[...] if self.plain else load_as(ref, layout, optimized)

    def load_column(self, ref: Any, layout: Any = _RESULT) -> Array:
        """Read `[64]` so that the threads which hold a row of a tile also hold its number."""
        return self.load(ref, layout.reduce(1))

    def load_row(self, ref: Any) -> Array:
        """Read a number for each column of a result."""
        return self.load(ref, _RESULT.reduce(0))

    def as_result(self, x: Array) -> Array:
        """Lay `[64, N]` out like a result, or `[64]` like its rows. Inference can fail to do so."""
        if self.plain:
            return x
        return plgpu.layout_cast(x, _RESULT if x.ndim == 2 else _RESULT.reduce(1))

    def store_transposed(self, ref: Any, result: Array) -> None:
        if self.plain:
            ref[...] = result.T
        else:
            ref.transpose((1, 0))[...] = plgpu.layout_cast(result, plgpu.Layout.WGMMA_TRANSPOSED)


class Wgmma(TensorCores):
    """The instruction reads its operands from shared memory."""

    def times_rows(self, lefts: Sequence[Any], rights: Sequence[Any]) -> Array:
        pairs = list(zip(lefts, rights, strict=True))
        if self.plain:
            products = [_dot(left[...], right[...].T) for left, right in pairs]
            return sum(products[1:], products[0])

        def accumulate(sums_ref: Any) -> Array:
            for left, right in pairs:
                plgpu.wgmma(sums_ref, left, right.transpose((1, 0)))
            return sums_ref[...]  # This waits for the products.

        shape = (HEIGHT, rights[0].shape[0])
        return pl.run_scoped(accumulate, plgpu.ACC(shape, _sum_type(rights[0].dtype)))

    def add_product(self, start: Array, left: Array, right_ref: Any, spare_ref: Any) -> Array:
        if self.plain:
            return start + _dot(left, right_ref[...])
        return pl.run_state(lambda ref: plgpu.wgmma(ref, left, right_ref))(plgpu.ACC.init(start))

    def left_layout(self, dtype: DTypeLike) -> Any:
        return _RESULT


class Mma(TensorCores):
    """Both operands are first read into registers.

    Every warp holds all of the right one, so a product goes in parts, lest registers spill.
    """

    def times_rows(self, lefts: Sequence[Any], rights: Sequence[Any]) -> Array:
        dtype = rights[0].dtype
        sums = self.as_result(jnp.zeros((HEIGHT, rights[0].shape[0]), _sum_type(dtype)))
        for left, right in zip(lefts, rights, strict=True):
            for part in _parts(right.shape[1], self.tile_bytes // dtype.itemsize):
                operand = left[:, part] if isinstance(left, Array) else self._left(left.at[:, part])
                sums = self._add(sums, operand, right.at[:, part], transposed=True)
        return sums

    def add_product(self, start: Array, left: Array, right_ref: Any, spare_ref: Any) -> Array:
        spare_ref[...] = left  # Mosaic cannot turn a result into a left operand in registers.
        left = self._left(spare_ref)
        for part in _parts(left.shape[1], 16):
            start = self._add(start, left[:, part], right_ref.at[part], transposed=False)
        return start

    def left_layout(self, dtype: DTypeLike) -> Any:
        return _RESULT if self.plain else _NEWER.Layout.MMA_LHS(jnp.dtype(dtype))

    def _left(self, ref: Any) -> Array:
        return self.load(ref, self.left_layout(ref.dtype), optimized=True)

    def _add(self, sums: Array, left: Array, right_ref: Any, transposed: bool) -> Array:
        if self.plain:
            return sums + _dot(left, right_ref[...].T if transposed else right_ref[...])
        layout = _NEWER.Layout.MMA_RHS(right_ref.dtype)
        right_ref = right_ref.transpose((1, 0)) if transposed else right_ref
        return _NEWER.mma(sums, left, self.load(right_ref, layout, optimized=True))


def _parts(length: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def _sum_type(operands: DTypeLike) -> jnp.dtype:
    return jnp.dtype(jnp.int32 if operands == jnp.int8 else jnp.float32)


def _dot(left: Array, right: Array) -> Array:
    dtype = _sum_type(left.dtype)
    return left.astype(dtype) @ right.astype(dtype)


def of(card: Card, interpret: bool, tile_bytes: int = TILE_BYTES) -> TensorCores:
    """The interpreter has no `mma`, and before jax 0.12 no layouts and too little of `wgmma`."""
    if card.has_wgmma:
        return Wgmma(plain=interpret and jax.__version_info__ < (0, 12), tile_bytes=tile_bytes)
    return Mma(plain=interpret, tile_bytes=tile_bytes)

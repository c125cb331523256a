"""Copying tiles to shared memory some steps ahead of their use, on every card.

From Hopper on, TMA copies and signals a barrier. Earlier cards have `cp.async`, whose copies are
counted instead, and land in order.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.cards import Card

TILE_BYTES = 128  # the widest swizzle

_NEWER: Any = plgpu  # for the names that jax 0.10 lacks


def buffer(
    card: Card,
    shape: tuple[int, ...],
    dtype: DTypeLike,
    rows: int = 0,
    tile_bytes: int = TILE_BYTES,
) -> Any:
    """Return shared memory that is swizzled against bank conflicts, in tiles of 8 rows.

    One copy fills `rows` rows of it, or by default all.
    """
    size = jnp.dtype(dtype).itemsize
    width = shape[-1] * size
    if not card.has_tma:  # Each of the four warps must get the same number of whole tiles.
        width = width * math.gcd((rows or shape[-2]) // 8, 4) // 4
    swizzle = min(width, tile_bytes)
    tiling = plgpu.TilingTransform((8, swizzle // size))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)))


@dataclass(frozen=True)
class Pipeline:
    """A loop fetches its first `stages` steps. Step `i` then waits, works and fetches `i + stages`.

    The interpreter has no `cp.async`, so it takes barriers for every card.
    """

    card: Card
    interpret: bool
    stages: int
    copies: int  # in each step

    @property
    def _signals(self) -> bool:
        return self.card.has_tma or self.interpret

    @property
    def barriers(self) -> list[Any]:
        """The scratch memory whose refs `fetch` and `wait` take."""
        barrier = plgpu.Barrier(num_arrivals=self.copies, num_barriers=self.stages)
        return [barrier] if self._signals else []

    def slot(self, step: Array | int) -> Array:
        return lax.rem(jnp.int32(step), self.stages)

    def fetch(self, barriers: Any, step: Array | int, pairs: Sequence[tuple[Any, Any]]) -> None:
        """Start a step's copies. Each pair is a 2D slice of global memory, and its target."""
        assert len(pairs) == self.copies, "A wait would end too early, or never."
        for source, target in pairs:
            if self._signals:
                plgpu.copy_gmem_to_smem(source, target, barriers[0].at[self.slot(step)])
            else:
                inside = _NEWER.OOBFillMode.PROMISE_IN_BOUNDS
                _NEWER.copy_gmem_to_smem(source, target, oob_mode=inside)

    def wait(self, barriers: Any, step: Array | int, steps: Array | int) -> None:
        """Wait for the copies of one of `steps` steps."""
        if self._signals:
            plgpu.barrier_wait(barriers[0].at[self.slot(step)])
            return
        # The count must be a constant, so the last steps wait for all that is left.
        ahead = self.stages - 1
        full = step + ahead < steps
        pl.when(full)(lambda: _NEWER.wait_gmem_to_smem(ahead * self.copies))
        pl.when(step + ahead >= steps)(lambda: _NEWER.wait_gmem_to_smem(0))

    def release(self) -> None:
        """Call this before refilling a slot that threads have read or written themselves."""
        if self._signals:  # Mosaic puts a barrier before `cp.async`, but TMA also needs a fence.
            plgpu.commit_smem()


def store_rows(card: Card, interpret: bool, ref: Any, result: Array) -> None:
    """Write the first rows of a product's result to global memory, as many as `ref` has."""
    rows = pl.ds(0, ref.shape[0])

    def with_tma(staged: Any) -> None:
        staged[...] = result
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staged.at[rows], ref)
        plgpu.wait_smem_to_gmem(0)

    def with_threads(staged: Any) -> None:
        if interpret:
            staged[...] = result
        else:
            _NEWER.store(staged, result, optimized=False)
        ref[...] = staged[rows]

    if ref.shape == result.shape:
        ref[...] = result
    elif card.has_tma:
        pl.run_scoped(with_tma, buffer(card, result.shape, result.dtype))
    else:
        pl.run_scoped(with_threads, plgpu.SMEM(result.shape, result.dtype, transforms=()))

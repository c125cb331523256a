"""Hopper's matrix instruction and its register layouts, across jax releases and interpreters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

OUTPUTS = 64  # the height of the left operand of `wgmma`

_LAYOUT: Any = plgpu.Layout.WGMMA
_read: Callable[..., Array] = plgpu.load
_INDEX = [()] if jax.__version_info__ < (0, 11) else []  # Later releases deprecate that argument.


@dataclass(frozen=True)
class Hopper:
    interpret: bool

    @property
    def _basic(self) -> bool:
        """Older interpreters have no layouts, transposed refs or operands in registers."""
        return self.interpret and jax.__version_info__ < (0, 12)

    def kernel(
        self, body: Callable[..., None], blocks: int, out: tuple[int, ...], scratch: Sequence[Any]
    ) -> Callable[..., Array]:
        """Return a kernel whose blocks run `body(*input refs, output ref, *scratch refs)`."""
        options: dict[str, Any] = {}
        if self.interpret:
            # jax has no public name for this interpreter's settings.
            from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

            options["interpret"] = InterpretGPUParams()
        semantics = plgpu.LoweringSemantics.Warpgroup
        return plgpu.kernel(
            body,
            out_type=jax.ShapeDtypeStruct(out, jnp.float32),
            scratch_types=list(scratch),
            grid=(blocks,),
            grid_names=("block",),
            compiler_params=plgpu.CompilerParams(lowering_semantics=semantics),
            **options,
        )

    def buffer(self, shape: tuple[int, ...], dtype: jnp.dtype) -> Any:
        """Return shared memory that is tiled and swizzled as `wgmma` reads it."""
        swizzle = min(shape[-1] * dtype.itemsize, 128)
        tiling = plgpu.TilingTransform((8, swizzle // dtype.itemsize))
        return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)))

    def zeros(self, tokens: int) -> Array:
        zeros = jnp.zeros((OUTPUTS, tokens), jnp.float32)
        return zeros if self._basic else plgpu.layout_cast(zeros, _LAYOUT)

    def load_tile(self, ref: Any) -> Array:
        return self._load(ref, _LAYOUT)

    def load_column(self, ref: Any) -> Array:
        """Read a number for each of a tile's outputs."""
        return self._load(ref, _LAYOUT.reduce(1))

    def load_row(self, ref: Any) -> Array:
        """Read a number for each of a tile's tokens."""
        return self._load(ref, _LAYOUT.reduce(0))

    def multiply(self, lefts: Sequence[Any], rights: Sequence[Any]) -> Array:
        """Return the sum of `left @ right.T`. A left operand may be a ref or an array."""
        pairs = list(zip(lefts, rights, strict=True))
        dtype = jnp.int32 if rights[0].dtype == jnp.int8 else jnp.float32
        if self._basic:
            products = [a[...].astype(dtype) @ b[...].astype(dtype).T for a, b in pairs]
            return sum(products[1:], products[0])

        def accumulate(sums_ref: Any) -> Array:
            for left, right in pairs:
                plgpu.wgmma(sums_ref, left, right.transpose((1, 0)))
            return sums_ref[...]  # This waits for the products.

        return pl.run_scoped(accumulate, plgpu.ACC((OUTPUTS, rights[0].shape[0]), dtype))

    def store_transposed(self, ref: Any, tile: Array) -> None:
        if self._basic:
            ref[...] = tile.T
        else:
            ref.transpose((1, 0))[...] = plgpu.layout_cast(tile, plgpu.Layout.WGMMA_TRANSPOSED)

    def _load(self, ref: Any, layout: Any) -> Array:
        return ref[...] if self._basic else _read(ref, *_INDEX, layout=layout, optimized=False)

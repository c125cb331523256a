"""Launching a Mosaic GPU kernel, and what differs between jax releases."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

_read: Callable[..., Array] = plgpu.load
_NEEDS_INDEX = jax.__version_info__ < (0, 11)  # Later releases deprecate that argument.


def load(ref: Any) -> Array:
    """Read a slice of global memory into registers, as float32."""
    return (ref[...] if _NEEDS_INDEX else _read(ref, optimized=False)).astype(jnp.float32)


def load_rows(ref: Any, interpret: bool) -> Array:
    """Read `[64, N]` so that four neighbouring threads hold each row, and can sum it."""
    if interpret:  # The interpreter has no layouts, and in jax 0.10 no rule for asking for one.
        return load(ref)
    index = [()] if _NEEDS_INDEX else []
    return _read(ref, *index, layout=plgpu.Layout.WGMMA, optimized=False).astype(jnp.float32)


def launch(
    body: Callable[..., None],
    name: str,
    grid: tuple[int, int],
    out: tuple[int, ...],
    interpret: bool,
) -> Callable[..., Array]:
    """Return a kernel that runs `body(row, part, *input refs, output ref)` in each block."""
    options: dict[str, Any] = {}
    if interpret:
        # jax has no public name for this interpreter's settings.
        from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

        options["interpret"] = InterpretGPUParams()
    rows, parts = grid

    def kernel(*refs: Any) -> None:
        block = lax.axis_index("block")  # Only one axis of a CUDA grid may be long.
        body(lax.div(block, parts), lax.rem(block, parts), *refs)

    kernel.__name__ = name
    semantics = plgpu.LoweringSemantics.Warpgroup
    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(out, jnp.float32),
        grid=(rows * parts,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=semantics),
        **options,
    )

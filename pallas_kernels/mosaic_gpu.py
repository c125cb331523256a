"""Launching a Mosaic GPU kernel, and reading memory in it, across jax releases."""

from collections.abc import Callable, Sequence
from functools import partial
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


def load_as(ref: Any, layout: Any, optimized: bool = False) -> Array:
    """Read into a register layout. An `optimized` read fails to compile if its banks conflict."""
    index = [()] if _NEEDS_INDEX else []
    return _read(ref, *index, layout=layout, optimized=optimized)


def load_rows(ref: Any, interpret: bool) -> Array:
    """Read `[64, N]` so that four neighbouring threads hold each row, and can sum it."""
    if interpret:  # The interpreter has no layouts, and in jax 0.10 no rule for asking for one.
        return load(ref)
    return load_as(ref, plgpu.Layout.WGMMA).astype(jnp.float32)


def launch(
    body: Callable[..., None],
    name: str,
    grid: tuple[int, int],
    out: tuple[int, ...] | list[tuple[int, ...]],
    interpret: bool,
    scratch: Sequence[Any] = (),
) -> Callable[..., Any]:
    """Return a kernel that runs `body(row, part, *inputs, *outputs, *scratch)` in each block.

    `out` is the shape of its float32 output, or a list of shapes.
    """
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
    floats = partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
    return plgpu.kernel(
        kernel,
        out_type=tuple(map(floats, out)) if isinstance(out, list) else floats(out),
        scratch_types=list(scratch),
        grid=(rows * parts,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=semantics),
        **options,
    )

"""Launching a Mosaic GPU kernel, and what differs between jax releases."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu


def load(ref: Any) -> Array:
    """Read a slice of global memory into registers."""
    read: Callable[..., Array] = plgpu.load
    if "idx" in inspect.signature(read).parameters:  # Releases with this form read by indexing.
        return ref[...]
    return read(ref, optimized=False)


def per_row(
    body: Callable[..., None], out: jax.ShapeDtypeStruct, rows: int, name: str, interpret: bool
) -> Callable[..., Array]:
    """Return a kernel that runs `body(row, *input refs, output ref)` on a warpgroup per row."""
    options: dict[str, Any] = {}
    if interpret:
        # jax has no public name for this interpreter's settings.
        from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

        options["interpret"] = InterpretGPUParams()

    def kernel(*refs: Any) -> None:
        body(lax.axis_index("row"), *refs)

    kernel.__name__ = name
    semantics = plgpu.LoweringSemantics.Warpgroup
    return plgpu.kernel(
        kernel,
        out_type=out,
        grid=(rows,),
        grid_names=("row",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=semantics),
        **options,
    )

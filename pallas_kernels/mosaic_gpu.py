"""Launching a Mosaic GPU kernel, and what differs between jax releases."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

_read: Callable[..., Array] = plgpu.load
_NEEDS_INDEX = jax.__version_info__ < (0, 11)  # Later releases deprecate that argument.
_INTERPRETS_WGMMA = jax.__version_info__ >= (0, 12)  # with any operands that the chip takes


def load(ref: Any) -> Array:
    """Read a slice of global memory into registers, as float32."""
    return (ref[...] if _NEEDS_INDEX else _read(ref, optimized=False)).astype(jnp.float32)


def load_rows(ref: Any, interpret: bool) -> Array:
    """Read `[64, N]` so that four neighbouring threads hold each row, and can sum it."""
    if interpret:  # The interpreter has no layouts, and in jax 0.10 no rule for asking for one.
        return load(ref)
    index = [()] if _NEEDS_INDEX else []
    return _read(ref, *index, layout=plgpu.Layout.WGMMA, optimized=False).astype(jnp.float32)


def load_column(ref: Any, interpret: bool) -> Array:
    """Read `[64]` so that the threads which hold a row of a product also hold its number."""
    if interpret:
        return ref[...]
    index = [()] if _NEEDS_INDEX else []
    return _read(ref, *index, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)


def as_in_product(x: Array, interpret: bool) -> Array:
    """Lay `[64, N]` out like a product, or `[64]` like its rows. Inference can fail to do so."""
    if interpret:
        return x
    return plgpu.layout_cast(x, plgpu.Layout.WGMMA if x.ndim == 2 else plgpu.Layout.WGMMA.reduce(1))


def product_with_rows(left_ref: Any, right_ref: Any, interpret: bool) -> Array:
    """Return `left @ right.T`, for `[64, K]` and `[N, K]` in shared memory."""
    if interpret and not _INTERPRETS_WGMMA:
        return jnp.dot(left_ref[...], right_ref[...].T, preferred_element_type=jnp.float32)

    def multiply(sum_ref: Any) -> Array:
        plgpu.wgmma(sum_ref, left_ref, right_ref.transpose((1, 0)))
        return sum_ref[...]

    return pl.run_scoped(multiply, plgpu.ACC((left_ref.shape[0], right_ref.shape[0]), jnp.float32))


def add_product(start: Array, left: Array, right_ref: Any, interpret: bool) -> Array:
    """Return `start + left @ right`, for `[64, K]` in registers and `[K, N]` in shared memory."""
    if interpret and not _INTERPRETS_WGMMA:
        return start + jnp.dot(left, right_ref[...], preferred_element_type=jnp.float32)
    return pl.run_state(lambda ref: plgpu.wgmma(ref, left, right_ref))(plgpu.ACC.init(start))


def launch(
    body: Callable[..., None],
    name: str,
    grid: tuple[int, int],
    out: tuple[int, ...] | list[tuple[int, ...]],
    interpret: bool,
) -> Callable[..., Any]:
    """Return a kernel that runs `body(row, part, *input refs, *output refs)` in each block.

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
        grid=(rows * parts,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=semantics),
        **options,
    )

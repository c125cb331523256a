"""The kernels as JAX functions. They have no gradients, and `library.load` must have run.

A kernel trusts the shapes and types that it is given, so they are fixed or checked here.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, Shaped

from jspec.cpu.library import target
from jspec.cpu.panels import PANEL, TILE_COLUMNS
from pallas_kernels.attention import Visibility

# The types of codes, in the order of `Codes` in `src/product.h`, with the inputs in a step of each.
# uint8 stands for 4-bit integers, and fp4 for the codes of `Weights.fp4`.
CODES = {
    "float32": 1,
    "bfloat16": 2,
    "int8": 4,
    "uint8": 8,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "fp4": 8,
}
ROW_TYPES = ("float32", "bfloat16", "int8", "int16")  # in the order of `RowType`


class Transform(NamedTuple):
    """What is done to each row before it is multiplied, in this order."""

    gated: bool = False  # SwiGLU: the row holds the gate, and then the values
    norm: Float[Array, " I"] | None = None  # the weight of an RMS norm
    eps: float = 0.0
    block: int = 1  # of a Hadamard rotation

    def width(self, x: Array) -> int:
        width = x.shape[-1] // (2 if self.gated else 1)
        assert width % self.block == 0 and (self.norm is None or self.norm.shape == (width,))
        return width

    @property
    def options(self) -> dict[str, float]:
        return {"gated": self.gated, "eps": self.eps, "block": self.block}


class Panels(NamedTuple):
    """`(codes - zeros) * scales`, each as `panels.packed` gives it. Experts add a leading axis."""

    codes: Shaped[Array, "*E P W"]  # unsigned integers with the bits of the codes
    scales: Shaped[Array, "*E P G*16"] | None  # float32, or the bits of bfloat16
    zeros: Int[Array, "*E P G*16"] | None
    kind: str  # a key of `CODES`
    outputs: int
    group_size: int  # all the inputs, or whole steps


def transform(x: Float[Array, "*batch X"], how: Transform) -> Float[Array, "*batch I"]:
    result = _floats(*x.shape[:-1], how.width(x))
    return call("transform", [result], [_as_floats(x), _as_floats(how.norm)], how.options)[0]


def product(
    x: Float[Array, "*batch X"],
    how: Transform,
    matrix: Panels,
    row_type: str,
    residual: Float[Array, "*batch O"] | None = None,
    sizes: Int[Array, " E"] | None = None,
) -> Float[Array, "*batch O"]:
    """Transform the rows, round them to `row_type`, multiply them, and add the residual.

    With `sizes`, expert `e` takes the next `sizes[e]` rows, and any rows that are left give zeros.
    Rows of zeros take no time. int8 rows need int8 or 4-bit codes, and int16 rows 4-bit ones.
    """
    codes, scales, zeros, kind, outputs, group_size = matrix
    result = _floats(*x.shape[:-1], outputs)
    inputs = how.width(x)
    stack = (*(() if sizes is None else sizes.shape), -(-outputs // TILE_COLUMNS) * 2)
    step_bytes = PANEL * (1 if CODES[kind] == 1 and kind != "float32" else 4)
    assert codes.shape == (*stack, -(-inputs // CODES[kind]) * step_bytes // codes.dtype.itemsize)
    assert all(
        y is None or y.shape == (*stack, -(-inputs // group_size) * PANEL) for y in matrix[1:3]
    )
    assert scales is None or scales.dtype in ("float32", "uint16")
    assert zeros is None or zeros.dtype == "int8"
    if kind in ("uint8", "fp4") and row_type in ("int8", "int16"):
        assert scales is not None and (row_type == "int16" or group_size <= 32)
    assert residual is None or residual.shape == result.shape
    arrays = [*map(_as_floats, (x, how.norm)), codes, scales, zeros, _as_floats(residual)]
    options = {"codes": list(CODES).index(kind), "rows": ROW_TYPES.index(row_type)}
    options |= {"group_size": group_size, "halves": scales is not None and scales.dtype == "uint16"}
    return call("product", [result], [*arrays, _as_ints(sizes)], how.options | options)[0]


def padded_channels(dim: int) -> int:
    """Return the last axis of the pages, for heads of `dim` channels."""
    return dim + -dim % TILE_COLUMNS


def attention(
    pages: Shaped[Array, "P*L 16 2*N C"],
    layers: int,
    layer: Int[Array, ""] | int,
    qkv: Float[Array, "B T X"],
    dim: int,
    waves: Sequence[Float[Array, "B T R"]],
    indices: Int[Array, "B T"],
    visible: Visibility,
    live: Bool[Array, "B T"] | None,
    window: int | None,
    sinks: Float[Array, " queries"] | None = None,
) -> tuple[Array, Float[Array, "B T Q"]]:
    """Rotate by `waves` (cos and sin), store at `indices`, attend. Return the pages and outputs.

    `qkv` has the query heads, the key heads and the value heads side by side, each of `dim`
    channels. The pages are in the layout of `src/pages.h`. A token that is not `live`, or is in an
    idle row, is not stored and gives zeros. One with the index -1 only attends.
    """
    rows, count, width = qkv.shape
    tables, lengths, positions, mask = visible
    assert pages.shape[1::2] == (PANEL, padded_channels(dim))
    assert indices.shape == positions.shape == (rows, count) and len(tables) == len(lengths) == rows
    assert all(x is None or x.shape[:2] == (rows, count) for x in (mask, live))
    waves = [jnp.broadcast_to(_as_floats(x), (rows, count, x.shape[-1])) for x in waves]
    results = [_like(pages), _floats(rows, count, width - pages.shape[2] * dim)]
    arrays = [pages, *map(_as_ints, (tables, layer)), _as_floats(qkv), *waves]
    arrays += [*map(_as_ints, (indices, lengths, positions)), mask, live, _as_floats(sinks)]
    assert sinks is None or sinks.size * dim == results[1].shape[2]
    options = _page_options(pages, layers) | {"dim": dim, "window": window or 0}
    return call("attention", results, arrays, options, in_place=True)


def move(
    pages: Shaped[Array, "P*L 16 2*N C"],
    layers: int,
    tables: Int[Array, "B W"],
    sources: Int[Array, "B T"],
    targets: Int[Array, "B T"],
) -> Array:
    """Copy each row's entries in turn, in every layer. Only moves towards the start are made."""
    assert sources.shape == targets.shape and len(sources) == len(tables)
    arrays = [pages, *map(_as_ints, (tables, sources, targets))]
    return call("move", [_like(pages)], arrays, _page_options(pages, layers), in_place=True)[0]


def best_of(rows: Float[Array, "*batch V"], count: int) -> tuple[Array, Array]:
    """Return the largest values along the last axis, and where they are."""
    shape = (*rows.shape[:-1], min(count, rows.shape[-1]))
    results = [_floats(*shape), jax.ShapeDtypeStruct(shape, jnp.int32)]
    return call("best_of", results, [_as_floats(rows)], {})


def by_row(
    op: str, rows: Float[Array, "*batch V"], settings: Sequence[Float[Array, "*batch"]], size: int
) -> Float[Array, "*batch size"]:
    """Call an op of `src/sampling.h`, which takes a struct for each row."""
    structs = jnp.stack([jnp.broadcast_to(x, rows.shape[:-1]) for x in settings], axis=-1)
    return call(op, [_floats(*rows.shape[:-1], size)], [*map(_as_floats, (rows, structs))], {})[0]


def call(
    op: str,
    results: Sequence[jax.ShapeDtypeStruct],
    arrays: Sequence[Any],
    options: dict[str, Any],
    in_place: bool = False,
) -> Any:
    """An absent array is passed as an empty one. `in_place` makes the first result the first."""
    function = jax.ffi.ffi_call(
        target(op),
        results,
        vmap_method="sequential",
        input_output_aliases={0: 0} if in_place else {},
    )
    given = (np.zeros(0, np.uint8) if x is None else x for x in arrays)
    return function(*given, **{name: np.float64(value) for name, value in options.items()})


def _page_options(pages: Array, layers: int) -> dict[str, int]:
    assert pages.dtype in (jnp.uint16, jnp.float32)
    return {"layers": layers, "bfloat16": pages.dtype == jnp.uint16}


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _like(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _as_floats(array: Any) -> Any:
    return None if array is None else jnp.asarray(array, jnp.float32)


def _as_ints(array: Any) -> Any:
    return None if array is None else jnp.asarray(array, jnp.int32)

"""Weight matrices, plain or quantized. Quantization belongs to a matrix alone."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int, Int8, Shaped

from jspec.ops import kernels
from jspec.ops.float16 import LARGEST, cast_activation, in_range, too_large
from jspec.ops.products import as_batch, as_rows, lookup, on_cpu, product, project, two_or_more
from pallas_kernels.products import (
    FP8,
    Rows,
    Weights,
    grouped_product,
    matrix_product,
    round_rows,
    xla,
)

STATIC = {"static": True}
ROTATION_BLOCK = 64
INT4_GROUP = 32
INT4_RANGE = 0.96  # of a group's range that its codes span. To clip a little lowers the error.
ROWS_AT_ONCE = 1024  # while quantizing, so that no float32 copy of a whole matrix is made


class Groups(NamedTuple):
    """How rows that are sorted by expert are divided among E experts."""

    sizes: Int[Array, " E"]
    most: int  # rows that one expert can have

    def product(self, rows: Rows, stack: Weights) -> Float[Array, "M O"]:
        return grouped_product(rows, stack, self.sizes, most=self.most, **_chosen())


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dense:
    weight: Float[Array, "O I"]

    @property
    def dtype(self) -> jnp.dtype:
        return self.weight.dtype

    @property
    def outputs(self) -> int:
        return self.weight.shape[-2]

    def expanded(self) -> Float[Array, "*E O I"]:
        return self.weight

    def project(self, x: Float[Array, "*batch I"]) -> Float[Array, "*batch O"]:
        """This is `prepare` and then `multiply`, with a faster gradient than theirs."""
        return project(x, self.weight)

    def prepare(self, x: Float[Array, "*batch I"]) -> Rows:
        """Do the part of `project` that reads no array of the matrix."""
        return Rows(as_rows(x, self.dtype))

    def multiply(self, prepared: Rows) -> Float[Array, "N O"]:
        """Do the rest of `project`. On CPU, a single row is followed by one of padding."""
        return product("mi,oi->mo", prepared.values, self.weight)

    def project_groups(self, x: Float[Array, "M I"], groups: Groups) -> Array:
        """Multiply by a stack of matrices, each of which takes the next group of rows."""

        def multiply(x: Float[Array, "M I"]) -> Float[Array, "M O"]:
            rows = Rows(x.astype(self.dtype))
            return groups.product(rows, Weights(self.weight))

        return in_range(multiply, x, self.dtype)

    def rows(self, ids: Int[Array, "*batch"]) -> Float[Array, "*batch I"]:
        return lookup(self.weight, ids).astype(jnp.float32)

    def select(self, ids: Int[np.ndarray, " W"]) -> "Dense":
        return Dense(self.weight[ids])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantized:
    """`(codes - zeros) * scales`, with a scale for each row and group of inputs."""

    codes: Shaped[Array, "O C"]  # int8, float8, or uint8 with two 4-bit codes, the low one first
    scales: Float[Array, "O G"]
    zeros: Int8[Array, "O G"] | None
    order: Int[Array, " I"] | None  # the input that each column reads, if they are shuffled
    inputs: int = field(metadata=STATIC)
    group_size: int = field(metadata=STATIC)
    dtype: jnp.dtype = field(metadata=STATIC)  # the model's, which unrounded products are taken in
    int8_inputs: bool = field(default=False, metadata=STATIC)  # whether it is W8A8 or W4A8
    block: int = field(default=1, metadata=STATIC)  # of the `rotate` that the rows went through
    fp4: bool = field(default=False, metadata=STATIC)  # as in `Weights`

    @property
    def outputs(self) -> int:
        return self.codes.shape[-2]

    def expanded(self) -> Float[Array, "*E O I"]:
        """Return the weights that the codes stand for, in `dtype`."""
        rows = rotate(self._weights.expand(self.inputs), self.block)
        if self.order is not None:
            rows = jnp.take_along_axis(rows, jnp.argsort(self.order)[..., None, :], axis=-1)
        return rows.astype(self.dtype)

    def project(self, x: Float[Array, "*batch I"]) -> Float[Array, "*batch O"]:
        return as_batch(self.multiply(self.prepare(x)), x)

    def prepare(self, x: Float[Array, "*batch I"]) -> Rows:
        """Do the part of `project` that reads no array of the matrix."""
        if self.order is not None:  # All else must follow the shuffle, which reads `order`.
            return Rows(as_rows(x, jnp.dtype(jnp.float32)))
        values, scales = self._rounded(x.reshape(-1, x.shape[-1]))
        return Rows(two_or_more(values), scales)  # A single row's scale serves its padding too.

    def multiply(self, prepared: Rows) -> Float[Array, "N O"]:
        """Do the rest of `project`. On CPU, a single row is followed by one of padding."""
        if self.order is not None:
            prepared = self._rounded(self.shuffled(prepared.values))
        weights = self._weights
        if prepared.scales is None:
            # Unless the codes depend on the rows, XLA may convert them all ahead of a loop of
            # decoding steps, and keep them.
            weights, prepared = lax.optimization_barrier((weights, prepared))
        if on_cpu():
            return _multiply_on_cpu(prepared, weights)
        return matrix_product(prepared, weights, **_chosen())

    def project_groups(self, x: Float[Array, "M I"], groups: Groups) -> Array:
        """Multiply by a stack of matrices, each of which takes the next group of rows."""

        def multiply(x: Float[Array, "M I"]) -> Float[Array, "M O"]:
            return groups.product(self._rounded(x), self._weights)

        return in_range(multiply, self.shuffled(x, groups.sizes), self.dtype)

    def check_range(self, name: str) -> None:
        """Raise if the weights could overflow when a product expands them to `dtype`."""
        if self.dtype != jnp.float16:
            return
        if jnp.issubdtype(self.codes.dtype, jnp.floating):
            code = float(jnp.finfo(self.codes.dtype).max)
        else:  # The furthest that a code can lie from its zero
            code = 15 if self._weights.packed else 255
        if code * float(abs(self.scales).max()) > LARGEST:
            raise too_large(f"The scales of {name} allow a weight")

    def shuffled(self, x: Float[Array, "*batch I"], sizes: Int[Array, " E"] | None = None) -> Array:
        """Put the inputs in the order of the columns. In a stack, each matrix has its own."""
        if self.order is None or sizes is None:
            return x if self.order is None else x[..., self.order]
        orders = jnp.repeat(self.order, sizes, axis=0, total_repeat_length=len(x))
        return jnp.take_along_axis(x, orders, axis=1)

    def int8_rows(self, grouped: bool) -> bool:
        """Return whether the rows are rounded to int8, given whether a row has several scales."""
        return self.int8_inputs and self._rounds_rows and not grouped

    @property
    def _rounds_rows(self) -> bool:
        # Rounded inputs would magnify the differences between a pass over several tokens and a pass
        # over one. 16 bits have those anyway, and float32 promises not to.
        return self.dtype != jnp.float32 and self.zeros is None

    def rows(self, ids: Int[Array, "*batch"]) -> Float[Array, "*batch I"]:
        rows = jax.tree.map(lambda x: lookup(x, ids), self._weights).expand(self.inputs)
        rows = rotate(rows, self.block)
        return rows if self.order is None else rows[..., jnp.argsort(self.order)]

    def select(self, ids: Int[np.ndarray, " W"]) -> "Quantized":
        zeros = None if self.zeros is None else self.zeros[ids]
        return replace(self, codes=self.codes[ids], scales=self.scales[ids], zeros=zeros)

    @property
    def _weights(self) -> Weights:
        return Weights(self.codes, self.scales, self.zeros, self.group_size, self.fp4)

    def _rounded(self, x: Float[Array, "M I"]) -> Rows:
        """Rotate the rows, and round them to the type that the product is taken in."""
        x = rotate(x, self.block)
        groups = self.scales.shape[-1]
        if self.int8_rows(grouped=groups > 1):
            return round_rows(x, jnp.int8)
        even = groups == 1 or groups * self.group_size == self.inputs
        if self._rounds_rows and self.codes.dtype == FP8 and kernels.current().fp8 and even:
            return round_rows(x, FP8, groups)
        return Rows(cast_activation(x, self.dtype))


Weight = Dense | Quantized  # as a checkpoint holds it


class Matrix(Protocol):
    """A weight, or a view of one."""

    @property
    def dtype(self) -> jnp.dtype: ...

    def project(self, x: Float[Array, "*batch I"]) -> Float[Array, "*batch O"]: ...

    def rows(self, ids: Int[Array, "*batch"]) -> Float[Array, "*batch I"]: ...

    def select(self, ids: Int[np.ndarray, " W"]) -> "Matrix": ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Unrotated:
    """The table `W`, given `W @ rotation`. It takes no memory of its own."""

    rotated: Matrix
    rotation: Float[Array, "H H"]

    @property
    def dtype(self) -> jnp.dtype:
        return self.rotated.dtype

    def project(self, x: Float[Array, "*batch H"]) -> Float[Array, "*batch O"]:
        return self.rotated.project(product("...i,io->...o", x, self.rotation))

    def rows(self, ids: Int[Array, "*batch"]) -> Float[Array, "*batch H"]:
        return project(self.rotated.rows(ids), self.rotation)

    def select(self, ids: Int[np.ndarray, " W"]) -> "Unrotated":
        return Unrotated(self.rotated.select(ids), self.rotation)


def kernel_operands(matrix: Weight) -> tuple[Rows, Weights]:
    """Return what a kernel would be given to multiply one row by a matrix or a stack."""
    if isinstance(matrix, Dense):
        return Rows(jnp.zeros((1, matrix.weight.shape[-1]), matrix.dtype)), Weights(matrix.weight)
    return matrix._rounded(jnp.zeros((1, matrix.inputs))), matrix._weights


def _chosen() -> dict[str, Any]:
    """Return the keywords that choose an op's implementation."""
    current = kernels.current()
    name = "xla" if current.cpp else current.products  # This matrix could not be packed.
    return {"implementation": name, "platform": current.platform, "interpret": current.interpret}


def _multiply_on_cpu(rows: Rows, weights: Weights) -> Float[Array, "N O"]:
    x = rows.values
    codes = weights.codes
    scales = weights.scales
    assert scales is not None
    if x.dtype == jnp.int8 and jax.__version_info__ >= (0, 12):
        # The left operand is read where it lies, and the right one is first copied into tiles.
        sums = jnp.einsum("oi,mi->om", codes, x, preferred_element_type=jnp.int32)
        return lax.optimization_barrier(sums).T * rows.scales * scales[:, 0]
    if weights.needs_expanding:
        weights = replace(weights, scales=_one_after(x) * scales)
    elif rows.scales is None:
        weights = replace(weights, codes=_one_after(x).astype(x.dtype) * codes.astype(x.dtype))
    return xla.matrix_product(rows, weights, cpu=True)


def _one_after(x: Array) -> Float[Array, ""]:
    """Return 1, in such a way that XLA cannot compute it before `x`.

    XLA on CPU drops barriers before it orders the work, and would expand every matrix at the start
    of a pass. Weights that are multiplied by this are expanded only when their input is ready.
    """
    bits = lax.bitcast_convert_type(x.ravel()[0].astype(jnp.float32), jnp.uint32)
    return 1 + (bits & lax.optimization_barrier(jnp.uint32(0))).astype(jnp.float32)


def rotate(x: Float[Array, "*batch I"], size: int) -> Float[Array, "*batch I"]:
    """Apply a Hadamard matrix to each `size` channels. Doing so twice gives `x` back.

    This spreads a few large channels over many, so that one int8 scale suits them all.
    """
    if size == 1:
        return x
    signs = (-1.0) ** np.bitwise_count(np.arange(size)[:, None] & np.arange(size))
    hadamard = jnp.asarray(signs / size**0.5, jnp.float32)
    return product("mi,oi->mo", x.reshape(-1, size), hadamard).reshape(x.shape)


@partial(jax.jit, static_argnames="unit")
def to_int8(matrix: Dense, unit: int) -> Quantized:
    """Rotate each row within runs of `unit`, and round it to int8 with a scale of its own."""
    block = math.gcd(unit, ROTATION_BLOCK)

    def rounded(row: Float[Array, " I"]) -> Rows:
        # A block of 1 keeps the row's type, and float16 would lose the scale.
        row = row.astype(jnp.float32) if row.dtype == jnp.float16 else row
        return round_rows(rotate(row, block), jnp.int8)

    codes, scales = lax.map(rounded, matrix.weight, batch_size=ROWS_AT_ONCE)
    inputs = codes.shape[1]
    return Quantized(
        codes, scales, None, None, inputs, inputs, matrix.dtype, int8_inputs=True, block=block
    )


@partial(jax.jit, static_argnames="unit")
def to_int4(matrix: Dense, unit: int) -> Quantized:
    """Rotate each row within runs of `unit`, and round each group to the nearest of 16 levels."""
    block = math.gcd(unit, ROTATION_BLOCK)
    inputs = matrix.weight.shape[1]

    def rounded(row: Float[Array, " I"]) -> tuple[Array, Array, Array]:
        rotated = rotate(row.astype(jnp.float32), block)
        groups = jnp.pad(rotated, (0, -inputs % INT4_GROUP)).reshape(-1, INT4_GROUP)
        low = groups.min(axis=1, keepdims=True, initial=0)
        high = groups.max(axis=1, keepdims=True, initial=0)
        step = jnp.maximum(INT4_RANGE * (high - low) / 15, 1e-30)
        zeros = jnp.round(7.5 - (high + low) / 2 / step).clip(0, 15)
        levels = jnp.round(groups / step).clip(-zeros, 15 - zeros)
        # The scale that fits these codes best, in the 16 bits that the CPU kernels read
        scales = (groups * levels).sum(axis=1) / jnp.maximum((levels * levels).sum(axis=1), 1)
        pairs = (levels + zeros).astype(jnp.uint8).reshape(-1, 2)[: -(-inputs // 2)]
        codes = pairs[:, 0] | pairs[:, 1] << 4
        return codes, lax.reduce_precision(scales, 8, 7), zeros[:, 0].astype(jnp.int8)

    arrays: tuple[Array, Array, Array] = lax.map(rounded, matrix.weight, batch_size=ROWS_AT_ONCE)
    return Quantized(*arrays, None, inputs, INT4_GROUP, matrix.dtype, int8_inputs=True, block=block)

"""Weight matrices, plain or quantized. Quantization belongs to a matrix alone."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int, Int8, Shaped

from jspec.models.products import lookup, product, project, two_or_more

STATIC = {"static": True}
ROTATION_BLOCK = 64
ROWS_AT_ONCE = 1024  # while quantizing, so that no float32 copy of a whole matrix is made


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dense:
    weight: Float[Array, "O I"]

    @property
    def dtype(self) -> jnp.dtype:
        return self.weight.dtype

    def project(self, x: Float[Array, "*batch I"]) -> Float[Array, "*batch O"]:
        return project(x, self.weight)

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
    dtype: jnp.dtype = field(metadata=STATIC)  # of products
    int8_inputs: bool = field(default=False, metadata=STATIC)  # in a bfloat16 model
    block: int = field(default=1, metadata=STATIC)  # of the `rotate` that the rows went through

    def project(self, x: Float[Array, "*batch I"]) -> Float[Array, "*batch O"]:
        # Unless the codes depend on `x`, XLA expands them all ahead of the loop, and keeps them.
        codes, scales, x = lax.optimization_barrier((self.codes, self.scales, x))
        one = lax.platform_dependent(x, cpu=_one_after, default=lambda _: jnp.float32(1))
        x = x if self.order is None else x[..., self.order]
        x = rotate(x, self.block)
        if codes.dtype == jnp.uint8 or self.zeros is not None or scales.shape[1] > 1:
            return project(x, self._expand(codes, one * scales, self.zeros).astype(self.dtype))
        # Rounded inputs would magnify the differences between a block pass and a one-token pass.
        # bfloat16 has those anyway, and float32 promises not to.
        if self.int8_inputs and self.dtype != jnp.float32:
            return _project_int8(x, codes) * scales[:, 0]
        return project(x, one.astype(self.dtype) * codes.astype(self.dtype)) * scales[:, 0]

    def rows(self, ids: Int[Array, "*batch"]) -> Float[Array, "*batch I"]:
        parts = jax.tree.map(lambda x: lookup(x, ids), (self.codes, self.scales, self.zeros))
        rows = self._expand(*parts)
        rows = rotate(rows, self.block)
        return rows if self.order is None else rows[..., jnp.argsort(self.order)]

    def select(self, ids: Int[np.ndarray, " W"]) -> "Quantized":
        zeros = None if self.zeros is None else self.zeros[ids]
        return replace(self, codes=self.codes[ids], scales=self.scales[ids], zeros=zeros)

    def _expand(
        self,
        codes: Shaped[Array, "*rows C"],
        scales: Float[Array, "*rows G"],
        zeros: Int8[Array, "*rows G"] | None,
    ) -> Float[Array, "*rows I"]:
        def spread(per_group: Array) -> Array:
            return jnp.repeat(per_group, self.group_size, axis=-1)[..., : self.inputs]

        if codes.dtype == jnp.uint8:
            codes = jnp.stack([codes & 15, codes >> 4], axis=-1).reshape(*codes.shape[:-1], -1)
        values = codes[..., : self.inputs].astype(jnp.float32)
        return (values if zeros is None else values - spread(zeros)) * spread(scales)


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


def _one_after(x: Array) -> Float[Array, ""]:
    """Return 1, once `x` is known.

    XLA on CPU drops barriers before it orders the work, and would expand every matrix at the start
    of a pass.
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


def _round_to_int8(x: Float[Array, "*rows I"]) -> tuple[Int8[Array, "*rows I"], Array]:
    """Return codes, and a `[*rows, 1]` scale, which is NaN for a row that holds one."""
    scales = jnp.abs(x).max(axis=-1, keepdims=True) / 127 + 0 * x.sum(axis=-1, keepdims=True)
    return jnp.round(x / jnp.maximum(scales, 1e-30)).astype(jnp.int8), scales


def _project_int8(x: Float[Array, "*batch I"], codes: Int8[Array, "O I"]) -> Array:
    rows, scales = _round_to_int8(x.reshape(-1, x.shape[-1]))
    multiply = partial(jnp.einsum, "mi,oi->mo", preferred_element_type=jnp.int32)
    if jax.default_backend() == "cpu" and jax.__version_info__ >= (0, 12):
        # The left operand is read where it lies, and the right one is first copied into tiles.
        sums = lax.optimization_barrier(multiply(codes, two_or_more(rows))).T
    else:
        sums = multiply(two_or_more(rows), codes)
    return (sums[: len(rows)] * scales).reshape(*x.shape[:-1], len(codes))


@partial(jax.jit, static_argnames="unit")
def to_int8(matrix: Dense, unit: int) -> Quantized:
    """Rotate each row within runs of `unit`, and round it to int8 with a scale of its own."""
    block = math.gcd(unit, ROTATION_BLOCK)
    codes, scales = lax.map(
        lambda row: _round_to_int8(rotate(row, block)), matrix.weight, batch_size=ROWS_AT_ONCE
    )
    inputs = codes.shape[1]
    return Quantized(
        codes, scales, None, None, inputs, inputs, matrix.dtype, int8_inputs=True, block=block
    )

"""Matrices in the order that the CPU kernels read, and converting a model's to and fro."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jaxtyping import Float, Int

from jspec.cpu import calls, panels
from jspec.cpu.calls import Transform
from jspec.ops.matrices import STATIC, Dense, Groups, Quantized, Weight
from jspec.ops.meshes import in_any_process
from pallas_kernels.products import FP8, Weights

# 4-bit codes meet rows that are rounded to int16 group by group. In a longer group, one outlier
# would cost the other inputs more precision than bfloat16 does.
LONGEST_INT16_GROUP = 256
UNCHANGED = Transform()

Tree = TypeVar("Tree")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A `Dense` or `Quantized` matrix, whose arrays keep their order and their sharding."""

    stored: Weight  # Its codes, scales and zeros are panels, and its codes are bare bits.
    kind: str = field(metadata=STATIC)  # the type of the codes
    outputs: int = field(metadata=STATIC)  # of one shard, like `inputs`
    inputs: int = field(metadata=STATIC)

    @property
    def dtype(self) -> jnp.dtype:
        return jnp.dtype(self.kind) if isinstance(self.stored, Dense) else self.stored.dtype

    @property
    def is_w4a8(self) -> bool:
        """Whether `to_int4` made it."""
        return (
            self.kind == "uint8" and isinstance(self.stored, Quantized) and self.stored.int8_inputs
        )

    @property
    def is_fp4(self) -> bool:
        return isinstance(self.stored, Quantized) and self.stored.fp4

    @property
    def has_short_scales(self) -> bool:
        """Whether they are stored as the bits of bfloat16."""
        return self.is_w4a8 or self.is_fp4

    def project(
        self,
        x: Float[Array, "*batch X"],
        how: Transform = UNCHANGED,
        residual: Float[Array, "*batch O"] | None = None,
        sizes: Int[Array, " E"] | None = None,
    ) -> Float[Array, "*batch O"]:
        """See `calls.product`."""
        stored = self.stored
        row_type = self.dtype.name
        if isinstance(stored, Dense):
            matrix = calls.Panels(stored.weight, None, None, self.kind, self.outputs, self.inputs)
            return calls.product(x, how, matrix, row_type, residual, sizes)
        if stored.order is not None:
            x = stored.shuffled(calls.transform(x, how), sizes)
            how = UNCHANGED
        if stored.int8_rows(grouped=stored.group_size < self.inputs):
            row_type = "int8"
        elif (self.kind, row_type) == ("uint8", "bfloat16"):
            row_type = "int16" if stored.group_size <= LONGEST_INT16_GROUP else row_type
            row_type = "int8" if self.is_w4a8 else row_type
        arrays = (stored.codes, stored.scales, stored.zeros)
        matrix = calls.Panels(
            *arrays, "fp4" if stored.fp4 else self.kind, self.outputs, stored.group_size
        )
        return calls.product(x, how._replace(block=stored.block), matrix, row_type, residual, sizes)

    def project_groups(self, x: Float[Array, "M I"], groups: Groups) -> Array:
        return self.project(x, sizes=groups.sizes)

    def rows(self, ids: Int[Array, "*batch"]) -> Float[Array, "*batch I"]:
        flat = jnp.clip(ids.ravel(), 0, self.outputs - 1).astype(jnp.int32)
        selected = _converted(
            self.stored, self, lambda x, step, size: panels.rows(x, flat, step, size)
        )
        if isinstance(selected, Dense):
            rows = lax.bitcast_convert_type(selected.weight, self.kind).astype(jnp.float32)
        else:
            codes = lax.bitcast_convert_type(selected.codes, self.kind)
            scales = selected.scales
            if self.has_short_scales:
                scales = lax.bitcast_convert_type(scales, jnp.bfloat16).astype(jnp.float32)
            weights = Weights(codes, scales, selected.zeros, selected.group_size, selected.fp4)
            rows = weights.expand(self.inputs)
            rows = (
                calls.transform(rows, Transform(block=selected.block))
                if selected.block > 1
                else rows
            )
            rows = rows if selected.order is None else rows[:, jnp.argsort(selected.order)]
        return rows.reshape(*ids.shape, self.inputs)

    def select(self, ids: Int[np.ndarray, " W"]) -> Weight:
        return self.unpacked().select(ids)

    def expanded(self) -> Float[Array, "*E O I"]:
        return self.unpacked().expanded()

    def unpacked(self) -> Weight:
        def restore(array: np.ndarray, step: int, columns: int, kind: Any = None) -> np.ndarray:
            return panels.unpacked(array, step, self.outputs, columns).view(kind or array.dtype)

        def restore_scales(array: np.ndarray, step: int, columns: int) -> np.ndarray:
            scales = restore(array, step, columns, jnp.bfloat16 if self.has_short_scales else None)
            return scales.astype(np.float32) if self.is_w4a8 else scales

        ways: tuple[Convert, ...] = (
            restore,
            partial(restore, kind=jnp.dtype(self.kind)),
            restore_scales,
        )
        return _converted(self.stored, self, *map(_on_each_shard, ways))


def is_matrix(node: object) -> bool:
    return isinstance(node, Dense | Quantized | Packed)


def holds_packed(tree: object) -> bool:
    return any(isinstance(x, Packed) for x in jax.tree.leaves(tree, is_matrix))


def pack_all(tree: Tree) -> Tree:
    """Pack every matrix in `tree`, and delete its old arrays, so that no second copy is kept.

    A matrix that two models share is still shared afterwards.
    """
    done: dict[int, Any] = {}

    def once(node: Any) -> Any:
        if not isinstance(node, Dense | Quantized):
            return node
        if (key := id(_codes(node))) not in done:
            done[key] = pack(node)
            for old, new in zip(*map(jax.tree.leaves, (node, done[key])), strict=True):
                if old is not new:
                    old.delete()
        return done[key]

    return jax.tree.map(once, tree, is_leaf=is_matrix)


def pack(matrix: Weight) -> Packed | Weight:
    """A matrix whose groups end inside a step is returned as it is, for XLA to multiply."""
    codes = _codes(matrix)
    traced = isinstance(codes, Tracer)  # It is then one shard, in the place of a packed one.
    *_, outputs, inputs = codes.shape if traced else codes.sharding.shard_shape(codes.shape)
    if isinstance(matrix, Quantized):
        inputs = matrix.inputs
        uneven = matrix.group_size % calls.CODES[codes.dtype.name]
        if (matrix.group_size < inputs and uneven) or (not traced and _holds_fp8_nan(codes)):
            return matrix

    def arrange(array: np.ndarray, step: int, _: int) -> np.ndarray:
        return panels.packed(array, step)

    def arrange_codes(array: np.ndarray, step: int, _: int) -> np.ndarray:
        return panels.packed(array.view(f"u{array.itemsize}"), step)

    def arrange_scales(array: np.ndarray, step: int, _: int) -> np.ndarray:
        halved = array.astype(jnp.bfloat16).view(np.uint16) if form.has_short_scales else array
        return panels.packed(halved, step)

    form = Packed(matrix, codes.dtype.name, outputs, inputs)
    stored = _converted(
        matrix, form, *map(_on_each_shard, (arrange, arrange_codes, arrange_scales))
    )
    return replace(form, stored=stored)


def _holds_fp8_nan(codes: Array) -> bool:
    """The kernels would read that code as a number."""
    if codes.dtype != FP8:
        return False
    shards = (np.asarray(x.data).view(np.uint8) for x in codes.addressable_shards)
    found = any((x & 0x7F).max() == 0x7F for x in shards)
    return in_any_process(found, getattr(codes.sharding, "mesh", None))


def _codes(matrix: Weight) -> Array:
    return matrix.weight if isinstance(matrix, Dense) else matrix.codes


# (an array of a matrix, the elements in a step of its panels, its columns when unpacked) -> array
Convert = Callable[[Any, int, int], Any]


def _converted(
    matrix: Weight,
    form: Packed,
    convert: Convert,
    convert_codes: Convert | None = None,
    convert_scales: Convert | None = None,
) -> Weight:
    each = 2 if form.kind == "uint8" else 1  # codes in an element
    sizes = (calls.CODES[form.kind] // each, -(-form.inputs // each))
    codes = (convert_codes or convert)(_codes(matrix), *sizes)
    if isinstance(matrix, Dense):
        return Dense(codes)
    groups = -(-form.inputs // matrix.group_size)
    scales = (convert_scales or convert)(matrix.scales, 1, groups)
    zeros = None if matrix.zeros is None else convert(matrix.zeros, 1, groups)
    return replace(matrix, codes=codes, scales=scales, zeros=zeros)


def _on_each_shard(convert: Convert) -> Convert:
    """Convert with NumPy, which reads a CPU device's memory where it lies, and compiles nothing."""

    def run(array: Array, step: int, columns: int) -> Array:
        if isinstance(array, Tracer):
            return convert(array, step, columns)
        sharding = array.sharding
        shards = array.addressable_shards
        parts = [convert(np.asarray(x.data), step, columns) for x in shards]
        if not array.committed:  # It must stay free to follow the arrays that it meets.
            return jax.device_put(parts[0])
        placed = [jax.device_put(part, x.device) for part, x in zip(parts, shards, strict=True)]
        counts = np.floor_divide(array.shape, sharding.shard_shape(array.shape))
        shape = tuple((counts * parts[0].shape).tolist())
        return jax.make_array_from_single_device_arrays(shape, sharding, placed)

    return run

"""The two sides of a product, and how their codes stand for numbers."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

FP8 = jnp.float8_e4m3fn


class Rows(NamedTuple):
    """Activations. The type of their values is the type in which the product is taken."""

    values: Array  # [M, I]: floats, or else 8-bit codes of the same type as the weights'
    scales: Array | None = None  # float32 [M, G] for codes, with the same groups as the weights

    def expand(self) -> Array:
        """Return the float32 numbers that the rows stand for."""
        values = self.values.astype(jnp.float32)
        if self.scales is None:
            return values
        return values * jnp.repeat(self.scales, values.shape[1] // self.scales.shape[1], axis=1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Weights:
    """`(codes - zeros) * scales`. In a stack of experts, each array has a leading axis more."""

    codes: Array  # [O, I] floats, int8 or FP8; or [O, I / 2] uint8, with the low 4 bits first
    scales: Array | None = None  # float32 [O, G]; None for plain weights
    zeros: Array | None = None  # int8 [O, G]
    group_size: int = field(default=0, metadata={"static": True})  # inputs that share a scale
    # Whether 4-bit codes are FP4's. Each stands for twice its value, and the scales are bfloat16.
    fp4: bool = field(default=False, metadata={"static": True})

    @property
    def outputs(self) -> int:
        return self.codes.shape[-2]

    @property
    def packed(self) -> bool:
        return self.codes.dtype == jnp.uint8

    @property
    def needs_expanding(self) -> bool:
        """Whether it takes more than a cast of the codes, and a scale for each output."""
        grouped = self.scales is not None and self.scales.shape[-1] > 1
        return grouped or self.packed or self.zeros is not None

    def multiplies_as_stored(self, rows: Rows) -> bool:
        """Return whether the product with these rows needs not even a cast of the codes."""
        return not self.needs_expanding and self.codes.dtype == rows.values.dtype

    def halves(self, inputs: int) -> "tuple[Weights, ...]":
        """Return the weights of the even and the odd inputs, if they are the halves of bytes.

        Taking the low and the high 4 bits as two matrices saves interleaving them.
        """
        if not self.packed or inputs % 2 or self.group_size % 2:
            return ()
        return tuple(
            Weights(self._integers(half), self.scales, self.zeros, self.group_size // 2)
            for half in (self.codes & 15, self.codes >> 4)
        )

    def _integers(self, nibbles: Array) -> Array:
        codes = nibbles.astype(jnp.int8)
        if not self.fp4:
            return codes
        size = codes & 7
        size = jnp.where(size == 7, 12, size + jnp.maximum(size - 4, 0))
        return jnp.where(codes > 7, -size, size)

    def expand(self, inputs: int) -> Array:
        """Return the float32 weights, whose last axis has the length `inputs`."""

        def spread(per_group: Array) -> Array:
            return jnp.repeat(per_group, self.group_size, axis=-1)[..., :inputs]

        codes = self.codes
        if self.packed:
            codes = jnp.stack([codes & 15, codes >> 4], axis=-1).reshape(*codes.shape[:-1], -1)
            codes = self._integers(codes) if self.fp4 else codes
        values = codes[..., :inputs].astype(jnp.float32)
        values = values if self.zeros is None else values - spread(self.zeros)
        return values if self.scales is None else values * spread(self.scales)


def round_rows(x: Array, dtype: DTypeLike, groups: int = 1) -> Rows:
    """Round float32 `[..., I]` to int8 or FP8, with a scale for each of `groups` equal runs.

    A run that holds a NaN or an infinity gets a scale of NaN, since int8 has no code for either.
    """
    integer = jnp.issubdtype(dtype, jnp.integer)
    largest = jnp.iinfo(dtype).max if integer else float(jnp.finfo(dtype).max)
    runs = x if groups == 1 else x.reshape(*x.shape[:-1], groups, -1)
    scales = jnp.abs(runs).max(-1, keepdims=True) / largest + 0 * runs.sum(-1, keepdims=True)
    codes = runs / jnp.maximum(scales, 1e-30)
    codes = (jnp.round(codes) if integer else codes).astype(dtype)
    return Rows(codes.reshape(x.shape), scales.reshape(*x.shape[:-1], groups))


def evens_first(values: Array, run: int) -> Array:
    """Put the even columns of each `run` before its odd ones.

    A kernel can then multiply the low and the high halves of packed bytes without interleaving.
    """
    return values.reshape(len(values), -1, run // 2, 2).swapaxes(2, 3).reshape(values.shape)

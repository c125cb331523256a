"""How a checkpoint stores its matrices."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jspec.checkpoints.tensors import FLOAT_TYPES, Tensors
from jspec.errors import JspecError
from jspec.ops.float16 import cast_weight
from jspec.ops.matrices import Dense, Weight, to_int4, to_int8

# Static scales for activations and the KV cache, which jspec never uses.
UNUSED_SCALE = re.compile(r".*\.(input|output|activation|q|k|v|kv|prob)_(scale|zero_point)")

AT_LOAD = {"int8": to_int8, "int4": to_int4}

Spellings = Callable[[str], Sequence[str]]  # a module's name -> its possible names in a config


def names_in_config(tensors: Tensors, name: str, spellings: Spellings) -> list[str]:
    """Return what a config may call the module of this tensor, the likeliest first."""
    in_file = tensors.name_in_file(name).rpartition(".")[0]
    return [in_file, *spellings(name.rpartition(".")[0])]


class Scheme:
    """The base scheme, which reads unquantized weights.

    In every format, a module is quantized exactly when it has a scale tensor. Skip lists such as
    `ignore` are therefore never read, and it does not matter how they number a head's layers.
    """

    label = ""

    @property
    def for_tables(self) -> "Scheme":
        return self

    def read(
        self, tensors: Tensors, name: str, outputs: int, inputs: int, dtype: jnp.dtype
    ) -> Weight:
        """Return the weight of the module `name`, on the host."""
        weight = f"{name}.weight"
        if weight not in tensors and (others := [x for x in tensors if x.startswith(f"{name}.")]):
            raise JspecError(
                f"There is {tensors.describe(min(others))}, but no {weight}, nor the tensors that "
                "the config's quantization_config would explain."
            )
        if weight in tensors and tensors.dtype(weight) not in FLOAT_TYPES:
            raise JspecError(
                f"{tensors.describe(weight)} is {tensors.dtype(weight)}, so it needs a scale "
                "tensor, and a quantization_config that describes it."
            )
        on_host = tensors.read(weight, outputs, inputs)
        return Dense(cast_weight(on_host, dtype, f"{weight} in {tensors.where}"))

    def quantize(self, matrix: Any, unit: int) -> Any:
        """Quantize at load, if asked. The columns can still be sharded at multiples of `unit`."""
        return matrix

    def finish(self, matrix: Any, unit: int) -> Any:
        """Like `quantize`, but return the matrix in host memory."""
        return jax.device_get(self.quantize(matrix, unit))

    def drop_unused_bias(self, tensors: Tensors, name: str, size: int) -> None:
        """Discard a bias that the format writes although the model has none."""

    def drop_unused_scales(self, tensors: Tensors) -> None:
        if self.label:
            tensors.discard(*filter(UNUSED_SCALE.fullmatch, tensors))


class AtLoad(Scheme):
    """Quantizes a plain checkpoint. `tables` is the kind for the LM head, if it is another."""

    def __init__(self, label: str, tables: str | None = None):
        self.label = label
        self._tables = tables or label

    @property
    def for_tables(self) -> Scheme:
        return AtLoad(self._tables)

    def quantize(self, matrix: Any, unit: int) -> Any:
        return AT_LOAD[self.label](matrix, unit) if isinstance(matrix, Dense) else matrix

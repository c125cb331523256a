"""GPTQ and AWQ, which store a weight transposed, as unsigned codes in int32 words."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import UInt8

from jspec.checkpoints.quantization import arrays
from jspec.checkpoints.quantization.scheme import Scheme
from jspec.checkpoints.tensors import Tensors
from jspec.errors import JspecError, check_choice, check_int
from jspec.models.matrices import Weight

AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the position of each of eight outputs in a packed int32


class _Transposed(Scheme):
    def __init__(self, config: Mapping[str, Any], name: str, widths: tuple[int, ...]):
        self._bits = arrays.check_bits(f"{name}'s bits", config.get("bits", 4), widths)
        size = config.get("group_size", 128)
        self._group_size = None if size == -1 else check_int("group_size", size, 1)
        self.label = f"{self._bits}-bit {name}"

    def _codes(self, tensors: Tensors, name: str, *shape: int) -> UInt8[np.ndarray, "I O"]:
        raise NotImplementedError

    def _zeros(self, tensors: Tensors, name: str, *shape: int) -> UInt8[np.ndarray, "G O"]:
        raise NotImplementedError

    def read(
        self, tensors: Tensors, name: str, outputs: int, inputs: int, dtype: jnp.dtype
    ) -> Weight:
        if f"{name}.scales" not in tensors:
            return super().read(tensors, name, outputs, inputs, dtype)
        size = self._group_size or inputs
        groups = arrays.ceil_div(inputs, size)
        return arrays.from_unsigned(
            self._codes(tensors, f"{name}.qweight", inputs, outputs).T,
            tensors.read(f"{name}.scales", groups, outputs).T.astype(np.float32),
            self._zeros(tensors, f"{name}.qzeros", groups, outputs).T,
            self._order(tensors, f"{name}.g_idx", inputs, size),
            self._bits,
            size,
            dtype,
        )

    def _order(self, tensors: Tensors, name: str, inputs: int, size: int) -> np.ndarray | None:
        return None


class Gptq(_Transposed):
    def __init__(self, config: Mapping[str, Any]):
        super().__init__(config, "GPTQ", (4, 8))
        written = config.get("checkpoint_format") or config.get("format") or "gptq"
        written = "marlin" if config.get("is_marlin_format") else str(written).lower()
        version = check_choice("GPTQ's checkpoint_format", written, ("gptq", "gptq_v2"))
        self._zero_offset = int(version == "gptq")  # GPTQ v1 stores each zero point minus 1.
        self._shuffled = bool(config.get("desc_act"))

    def _codes(self, tensors: Tensors, name: str, *shape: int) -> UInt8[np.ndarray, "I O"]:
        return arrays.read_packed(tensors, name, shape, self._bits, axis=0)

    def _zeros(self, tensors: Tensors, name: str, *shape: int) -> UInt8[np.ndarray, "G O"]:
        stored = arrays.read_packed(tensors, name, shape, self._bits, axis=1)
        return (stored + self._zero_offset) & (2**self._bits - 1)

    def _order(self, tensors: Tensors, name: str, inputs: int, size: int) -> np.ndarray | None:
        wanted = name in tensors or (self._shuffled and size < inputs)
        return arrays.read_order(tensors, name, inputs, size) if wanted else None

    def drop_unused_bias(self, tensors: Tensors, name: str, size: int) -> None:
        if (bias := f"{name}.bias") in tensors:  # AutoGPTQ saves an all-zero bias.
            described = tensors.describe(bias)
            if tensors.read(bias, size).any():
                raise JspecError(f"{described} is not zero, but the config gives it no bias.")


class Awq(_Transposed):
    def __init__(self, config: Mapping[str, Any]):
        super().__init__(config, "AWQ", (4,))
        version = config.get("version") or config.get("format") or "gemm"
        check_choice("AWQ's version", str(version).lower(), ["gemm"])
        self._symmetric = config.get("zero_point") is False

    def _codes(self, tensors: Tensors, name: str, *shape: int) -> UInt8[np.ndarray, "I O"]:
        rows, outputs = shape
        whole_words = (rows, 8 * arrays.ceil_div(outputs, 8))
        codes = arrays.read_packed(tensors, name, whole_words, 4, axis=1)
        return codes.reshape(rows, -1, 8)[:, :, AWQ_PLACES].reshape(rows, -1)[:, :outputs]

    def _zeros(self, tensors: Tensors, name: str, *shape: int) -> UInt8[np.ndarray, "G O"]:
        if self._symmetric and name not in tensors:
            return np.full(shape, 8, np.uint8)
        return self._codes(tensors, name, *shape)

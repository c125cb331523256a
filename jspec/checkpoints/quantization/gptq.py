"""GPTQ and AWQ, which store a weight transposed, as unsigned codes in int32 words."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import UInt8

from jspec.checkpoints.quantization import arrays
from jspec.checkpoints.quantization.scheme import Scheme, Spellings, names_in_config
from jspec.checkpoints.tensors import Tensors
from jspec.errors import JspecError, check_choice, check_int, check_object, check_pattern, located
from jspec.ops.matrices import Weight

AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the position of each of eight outputs in a packed int32


class Packing(NamedTuple):
    bits: int
    group_size: int | None  # `None` is a whole row
    symmetric: bool
    shuffled: bool


def _packing(config: Mapping[str, Any], name: str, widths: tuple[int, ...]) -> Packing:
    size = config.get("group_size", 128)
    return Packing(
        bits=arrays.check_bits(f"{name}'s bits", config.get("bits", 4), widths),
        group_size=None if size == -1 else check_int("group_size", size, 1),
        symmetric=config.get("sym") is True or config.get("zero_point") is False,
        shuffled=bool(config.get("desc_act")),
    )


class _Transposed(Scheme):
    def __init__(self, config: Mapping[str, Any], name: str, widths: tuple[int, ...]):
        self._usual = _packing(config, name, widths)
        self.label = f"{self._usual.bits}-bit {name}"

    def _packing_of(self, tensors: Tensors, name: str) -> Packing:
        return self._usual

    def _codes(
        self, tensors: Tensors, name: str, packing: Packing, *shape: int
    ) -> UInt8[np.ndarray, "I O"]:
        raise NotImplementedError

    def _zeros(
        self, tensors: Tensors, name: str, packing: Packing, *shape: int
    ) -> UInt8[np.ndarray, "G O"]:
        raise NotImplementedError

    def read(
        self, tensors: Tensors, name: str, outputs: int, inputs: int, dtype: jnp.dtype
    ) -> Weight:
        if f"{name}.scales" not in tensors:
            return super().read(tensors, name, outputs, inputs, dtype)
        packing = self._packing_of(tensors, f"{name}.scales")
        size = packing.group_size or inputs
        groups = arrays.ceil_div(inputs, size)
        order = f"{name}.g_idx"
        ordered = order in tensors or (packing.shuffled and size < inputs)
        return arrays.from_unsigned(
            self._codes(tensors, f"{name}.qweight", packing, inputs, outputs).T,
            tensors.read(f"{name}.scales", groups, outputs).T.astype(np.float32),
            self._zeros(tensors, f"{name}.qzeros", packing, groups, outputs).T,
            arrays.read_order(tensors, order, inputs, size) if ordered else None,
            packing.bits,
            size,
            dtype,
        )


class Gptq(_Transposed):
    def __init__(self, config: Mapping[str, Any], spellings: Spellings):
        super().__init__(config, "GPTQ", (4, 8))
        written = config.get("checkpoint_format") or config.get("format") or "gptq"
        written = "marlin" if config.get("is_marlin_format") else str(written).lower()
        version = check_choice("GPTQ's checkpoint_format", written, ("gptq", "gptq_v2"))
        check_choice("GPTQ's pack_dtype", config.get("pack_dtype") or "int32", ["int32"])
        for key in ("rotation", "adapter"):
            if config.get(key):
                raise JspecError(f"GPTQModel's {key} is not supported.")
        self._zero_offset = int(version == "gptq")  # GPTQ v1 stores each zero point minus 1.
        self._spellings = spellings
        # GPTQModel's settings for single modules. One that "-:" excludes has no scales.
        self._dynamic = []
        for pattern, changes in check_object("dynamic", config.get("dynamic")).items():
            if not pattern.startswith("-:"):
                with located(f"dynamic: {pattern}"):
                    packing = _packing({**config, **check_object("It", changes)}, "GPTQ", (4, 8))
                    self._dynamic.append(
                        (check_pattern("Its key", pattern.removeprefix("+:")), packing)
                    )

    def _packing_of(self, tensors: Tensors, name: str) -> Packing:
        names = names_in_config(tensors, name, self._spellings)
        found = (packing for pattern, packing in self._dynamic if any(map(pattern.match, names)))
        return next(found, self._usual)

    def _codes(
        self, tensors: Tensors, name: str, packing: Packing, *shape: int
    ) -> UInt8[np.ndarray, "I O"]:
        return arrays.read_packed(tensors, name, shape, packing.bits, axis=0)

    def _zeros(
        self, tensors: Tensors, name: str, packing: Packing, *shape: int
    ) -> UInt8[np.ndarray, "G O"]:
        if (
            packing.symmetric
        ):  # Quantizers store it with and without the offset, so vLLM ignores it too.
            tensors.discard(name)
            return np.full(shape, 2 ** (packing.bits - 1), np.uint8)
        stored = arrays.read_packed(tensors, name, shape, packing.bits, axis=1)
        return (stored + self._zero_offset) & (2**packing.bits - 1)

    def drop_unused_bias(self, tensors: Tensors, name: str, size: int) -> None:
        if (bias := f"{name}.bias") in tensors:  # AutoGPTQ saves an all-zero bias.
            described = tensors.describe(bias)
            if tensors.read(bias, size).any():
                raise JspecError(f"{described} is not zero, but the config gives it no bias.")


class Awq(_Transposed):
    def __init__(self, config: Mapping[str, Any]):
        older = {"bits": config.get("w_bit", 4), "group_size": config.get("q_group_size", 128)}
        super().__init__({**older, **config, "desc_act": False}, "AWQ", (4,))
        version = config.get("version") or config.get("format") or "gemm"
        check_choice("AWQ's version", str(version).lower(), ["gemm"])

    def _codes(
        self, tensors: Tensors, name: str, packing: Packing, *shape: int
    ) -> UInt8[np.ndarray, "I O"]:
        rows, outputs = shape
        whole_words = (rows, 8 * arrays.ceil_div(outputs, 8))
        codes = arrays.read_packed(tensors, name, whole_words, 4, axis=1)
        return codes.reshape(rows, -1, 8)[:, :, AWQ_PLACES].reshape(rows, -1)[:, :outputs]

    def _zeros(
        self, tensors: Tensors, name: str, packing: Packing, *shape: int
    ) -> UInt8[np.ndarray, "G O"]:
        if packing.symmetric and name not in tensors:
            return np.full(shape, 8, np.uint8)
        return self._codes(tensors, name, packing, *shape)

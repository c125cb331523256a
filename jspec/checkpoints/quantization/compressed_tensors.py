"""The format of the compressed-tensors library, in which each group of modules has a scheme."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jspec.checkpoints.quantization import arrays
from jspec.checkpoints.quantization.scheme import Scheme, Spellings, names_in_config
from jspec.checkpoints.tensors import Tensors
from jspec.errors import JspecError, check_choice, check_int, check_object, check_pattern, located
from jspec.ops.matrices import Quantized, Weight

FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")
STRATEGIES = ("tensor", "channel", "group", "block")


class Group(NamedTuple):
    targets: list[str]
    floating: bool
    bits: int
    symmetric: bool
    block: tuple[int | None, int | None]  # the outputs and inputs that share a scale; None is all
    int8_inputs: bool

    @property
    def label(self) -> str:
        return "FP8" if self.floating else f"int{self.bits}"


class CompressedTensors(Scheme):
    def __init__(self, config: Mapping[str, Any], spellings: Spellings):
        if config.get("transform_config"):
            raise JspecError("A transform_config is not supported.")
        sparsity = check_object("sparsity_config", config.get("sparsity_config"))
        check_choice("The format of sparsity_config", sparsity.get("format", "dense"), ["dense"])
        self._spellings = spellings
        self._groups = []
        for name, group in check_object("config_groups", config.get("config_groups")).items():
            with located(name):
                if check_object("A group", group).get("weights"):
                    check_choice("format", group.get("format") or config.get("format"), FORMATS)
                    self._groups.append(_group(group))
        kinds = " and ".join(sorted({group.label for group in self._groups}))
        self.label = f"{kinds or 'plain'} compressed-tensors"

    def read(
        self, tensors: Tensors, name: str, outputs: int, inputs: int, dtype: jnp.dtype
    ) -> Weight:
        if f"{name}.weight_scale" not in tensors:
            return super().read(tensors, name, outputs, inputs, dtype)
        names = names_in_config(tensors, f"{name}.weight_scale", self._spellings)
        group = self._group_of(name, names)
        if group is None:
            raise JspecError(
                f"There is {tensors.describe(f'{name}.weight_scale')}, but none of the config's "
                "config_groups targets that module."
            )
        matrix = _read(tensors, name, (outputs, inputs), group, dtype)
        return replace(matrix, int8_inputs=group.int8_inputs and matrix.codes.dtype == np.int8)

    def _group_of(self, name: str, names: list[str]) -> Group | None:
        """Find the module's group: by exact name first, then by regex, then by class name."""
        tests: list[Callable[[str], object]] = [
            *(spelling.__eq__ for spelling in names),
            *(partial(_matches_pattern, spelling) for spelling in names),
            ("Embedding" if name.endswith("embed_tokens") else "Linear").__eq__,
        ]
        found = (group for test in tests for group in self._groups if any(map(test, group.targets)))
        return next(found, None)


def _matches_pattern(name: str, target: str) -> bool:
    return target.startswith("re:") and re.match(target[3:], name) is not None


def _group(written: Mapping[str, Any]) -> Group:
    weights = check_object("weights", written["weights"])
    floating = check_choice("type", _word(weights, "type", "int"), ("int", "float")) == "float"
    size = weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategy = check_choice("strategy", _word(weights, "strategy", implied), STRATEGIES)
    block: tuple[int | None, int | None] = (None if strategy == "tensor" else 1, None)
    if strategy == "group":
        block = (1, check_int("group_size", size, 1))
    elif strategy == "block":
        block = arrays.check_block("block_structure", weights.get("block_structure"))
    inputs = check_object("input_activations", written.get("input_activations"))
    return Group(
        targets=_targets(written.get("targets")),
        floating=floating,
        bits=arrays.check_bits(
            "num_bits", weights.get("num_bits", 8), (8,) if floating else (4, 8)
        ),
        symmetric=weights.get("symmetric") is not False,
        block=block,
        int8_inputs=bool(inputs) and _word(inputs, "type", "int") == "int",
    )


def _word(config: Mapping[str, Any], key: str, default: str) -> str:
    return str(config.get(key) or default).lower()


def _targets(targets: object) -> list[str]:
    if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
        raise JspecError(f"targets must be a list of names, not {targets!r}.")
    for pattern in (target[3:] for target in targets if target.startswith("re:")):
        check_pattern("The target", pattern)
    return targets


def _read(
    tensors: Tensors, name: str, shape: tuple[int, int], group: Group, dtype: jnp.dtype
) -> Quantized:
    outputs, inputs = shape
    bits = group.bits
    block = (group.block[0] or outputs, group.block[1] or inputs)
    scales = arrays.read_scales(tensors, f"{name}.weight_scale", outputs, inputs, block)
    shuffled = f"{name}.weight_g_idx" in tensors
    order = (
        arrays.read_order(tensors, f"{name}.weight_g_idx", inputs, block[1]) if shuffled else None
    )
    packed = f"{name}.weight_packed" in tensors
    zero_point = f"{name}.weight_zero_point"
    middle = 2 ** (bits - 1)  # Packed values are offset by this, not in two's complement.

    zeros = np.zeros(scales.shape, np.int16)
    if group.symmetric or group.floating:
        tensors.discard(zero_point)  # Early releases saved all-zero zero points.
    elif packed and block[0] == 1:
        zeros += arrays.read_packed(tensors, zero_point, scales.shape, bits, axis=0)
        zeros -= middle
    else:
        zeros += arrays.read_grid(tensors, zero_point, outputs, inputs, block, ("int8",))

    if packed:
        tensors.discard(f"{name}.weight_shape")
        codes = arrays.read_packed(tensors, f"{name}.weight_packed", shape, bits, axis=1)
        unsigned = (zeros + middle).astype(np.uint8)
        return arrays.from_unsigned(codes, scales, unsigned, order, bits, block[1], dtype)
    types = arrays.FLOAT8_TYPES if group.floating else ("int8",)
    codes = tensors.read(f"{name}.weight", *shape, types=types)
    codes = codes if order is None else codes[:, order]
    return arrays.quantized(codes, scales, zeros.astype(np.int8), order, inputs, block[1], dtype)

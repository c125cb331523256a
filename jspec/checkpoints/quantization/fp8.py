"""`quant_method: "fp8"`: transformers' fine-grained blocks, or one scale for a row or a matrix."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from jspec.checkpoints.quantization import arrays
from jspec.checkpoints.quantization.scheme import Scheme
from jspec.checkpoints.tensors import Tensors
from jspec.ops.matrices import Weight


class Fp8(Scheme):
    label = "FP8"

    def __init__(self, config: Mapping[str, Any]):
        block = config.get("weight_block_size")
        self._block = None if block is None else arrays.check_block("weight_block_size", block)

    def read(
        self, tensors: Tensors, name: str, outputs: int, inputs: int, dtype: jnp.dtype
    ) -> Weight:
        # Despite its name, `weight_scale_inv` multiplies.
        found = [x for x in (f"{name}.weight_scale_inv", f"{name}.weight_scale") if x in tensors]
        if not found:
            return super().read(tensors, name, outputs, inputs, dtype)
        single = math.prod(tensors.shape(found[0])) == 1
        block = self._block or (outputs if single else 1, inputs)
        scales = arrays.read_scales(tensors, found[0], outputs, inputs, block)
        codes = tensors.read(f"{name}.weight", outputs, inputs, types=arrays.FLOAT8_TYPES)
        return arrays.quantized(codes, scales, None, None, inputs, block[1], dtype)

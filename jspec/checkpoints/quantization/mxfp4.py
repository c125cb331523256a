"""`quant_method: "mxfp4"`: FP4 codes, with a power of two for each 32 inputs."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from jspec.checkpoints.quantization import arrays
from jspec.checkpoints.quantization.scheme import Scheme
from jspec.checkpoints.tensors import Tensors
from jspec.ops.matrices import Weight

GROUP = 32
BIAS = 127  # of a scale's exponent


class Mxfp4(Scheme):
    label = "MXFP4"

    def read(
        self, tensors: Tensors, name: str, outputs: int, inputs: int, dtype: jnp.dtype
    ) -> Weight:
        if f"{name}.weight_scales" not in tensors:
            return super().read(tensors, name, outputs, inputs, dtype)
        shape = (outputs, arrays.ceil_div(inputs, GROUP))
        exponents = tensors.read(f"{name}.weight_scales", *shape, types=["uint8"])
        blocks = tensors.read(f"{name}.weight_blocks", *shape, GROUP // 2, types=["uint8"])
        # A code stands for twice its value, which is a whole number.
        scales = np.ldexp(np.float32(0.5), exponents.astype(np.int32) - BIAS).astype(jnp.bfloat16)
        codes = blocks.reshape(outputs, -1)
        return replace(arrays.quantized(codes, scales, None, None, inputs, GROUP, dtype), fp4=True)

"""msModelSlim's int8 layout, which is described in a file of its own."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jspec.checkpoints.hub import Source, read_json
from jspec.checkpoints.quantization import arrays
from jspec.checkpoints.quantization.scheme import Scheme
from jspec.checkpoints.tensors import Tensors
from jspec.checkpoints.weight_files import list_file
from jspec.errors import JspecError, check_choice, check_object
from jspec.ops.matrices import Weight

DESCRIPTION = "quant_model_description.json"
KINDS = ("FLOAT", "W8A8", "W8A8_DYNAMIC", "W8A8_MIX", "W8A16")


class ModelSlim(Scheme):
    label = "int8 msModelSlim"

    def __init__(self, description: Mapping[str, Any]):
        kinds = {name: kind for name, kind in description.items() if name.endswith(".weight")}
        for name, kind in kinds.items():
            check_choice(f"The kind of {name}", kind, KINDS)
        self._int8_inputs = "W8A16" not in kinds.values()

    def read(
        self, tensors: Tensors, name: str, outputs: int, inputs: int, dtype: jnp.dtype
    ) -> Weight:
        if f"{name}.weight_scale" not in tensors:
            return super().read(tensors, name, outputs, inputs, dtype)
        scales = arrays.read_scales(tensors, f"{name}.weight_scale", outputs, inputs, (1, inputs))
        if (offsets := f"{name}.weight_offset") in tensors:
            described = tensors.describe(offsets)
            if arrays.read_scales(tensors, offsets, outputs, inputs, (1, inputs)).any():
                raise JspecError(f"{described} is not zero; only symmetric weights are supported.")
        # These tensors are for static activation quantization, which jspec does not use.
        tensors.discard(*(f"{name}.{x}" for x in ("input_offset", "deq_scale", "quant_bias")))
        codes = tensors.read(f"{name}.weight", outputs, inputs, types=["int8"])
        matrix = arrays.quantized(codes, scales, None, None, inputs, inputs, dtype)
        return replace(matrix, int8_inputs=self._int8_inputs)


def read_rotation(source: Source, width: int) -> Float[np.ndarray, "H H"] | None:
    """Return QuaRot's `Q`, if the residual stream of this model is `h @ Q`."""
    path = source.folder / DESCRIPTION
    found: Any = read_json(path) if path.exists() else {}
    for key in ("optional", "quarot", "rotation_map"):
        found = check_object(f"{key} in {path}", found.get(key))
    if (file := found.get("global_rotation")) is None:
        return None
    if not isinstance(file, str) or file.startswith("/") or ".." in PurePosixPath(file).parts:
        raise JspecError(f"global_rotation in {path} must name a file in its folder, not {file!r}.")
    if not source.has([file := str(PurePosixPath(file))]):
        raise JspecError(f"{source.folder} has no {file}, which {DESCRIPTION} names.")
    tensors = Tensors(list_file(source.folder / file), str(source.folder / file))
    rotation = tensors.read("global_rotation", width, width).astype(np.float32)
    probe = np.linspace(-1, 1, width, dtype=np.float32)
    if not np.allclose(probe @ rotation @ rotation.T, probe, atol=0.05):
        raise JspecError(f"global_rotation in {tensors.where} is not an orthogonal matrix.")
    return rotation

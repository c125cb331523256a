"""The trainable weights of a head: float32 arrays under their names in a checkpoint."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from jspec.checkpoints.eagle3 import build_head
from jspec.checkpoints.tensors import Tensors
from jspec.models.config import Eagle3Config
from jspec.models.eagle3 import Eagle3Head
from jspec.models.layers import Linear, RMSNorm

Weights = dict[str, Array]


class _New(Tensors):
    """Makes up each tensor that is asked for, and keeps it."""

    def __init__(self, final_norm: Float[Array, " H"], seed: int):
        super().__init__({}, "a new head", jnp.float32)
        self._final_norm = final_norm
        self._random = np.random.default_rng(seed)
        self.made: dict[str, np.ndarray] = {}

    def raw(self, name: str, *shape: int) -> np.ndarray:
        self.made[name] = self._make(name, shape).astype(np.float32)
        return self.made[name]

    def _make(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name == "norm.weight":  # The borrowed output rows expect the verifier's scale.
            return np.array(self._final_norm)
        if len(shape) == 1:
            return np.ones(shape)
        if name.endswith(("v_proj.weight", "o_proj.weight")):
            # Attention starts out passing on the embedding that it looks at. Copying from the
            # context then only has to learn where to look, and works for rare tokens too.
            return np.eye(shape[0], shape[1])
        if name.endswith("down_proj.weight"):
            return np.zeros(shape)
        return self._random.normal(0, shape[1] ** -0.5, shape)


def new_weights(config: Eagle3Config, final_norm: Float[Array, " H"], seed: int) -> Weights:
    tensors = _New(final_norm, seed)
    build_head(config, tensors)
    return {name: jnp.asarray(tensor) for name, tensor in tensors.made.items()}


class _Traced(Tensors):
    """Builds layers with JAX operations alone, so that gradients reach the weights."""

    def __init__(self, weights: Weights, dtype: DTypeLike):
        super().__init__({}, "a head under training", dtype)
        self._weights = weights

    def norm(self, name: str, size: int, eps: float) -> RMSNorm:
        return RMSNorm(self._weights[f"{name}.weight"], eps)

    def linear(self, outputs: Mapping[str, int], inputs: int, bias: bool = False) -> Linear:
        def joined(suffix: str) -> Array:
            return jnp.concatenate([self._weights[f"{name}.{suffix}"] for name in outputs])

        return Linear(joined("weight").astype(self._dtype), joined("bias") if bias else None)


def as_head(config: Eagle3Config, weights: Weights, dtype: DTypeLike) -> Eagle3Head:
    """Return the head that `weights` describe, with its products in `dtype`."""
    return build_head(config, _Traced(weights, dtype))

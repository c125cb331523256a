"""The trainable weights of a head: float32 arrays under their names in a checkpoint."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from jspec.checkpoints.builder import Builder
from jspec.checkpoints.hub import Source, read_json
from jspec.checkpoints.tensors import Tensors
from jspec.drafters.block import BlockHead
from jspec.drafters.config import HeadConfig
from jspec.drafters.eagle import Head
from jspec.drafters.formats.block import CONFIDENCE, MARKOV
from jspec.drafters.formats.build import build_head
from jspec.drafters.formats.mtp import build_mtp_head
from jspec.drafters.formats.new import ROPE_THETA
from jspec.drafters.unrolled.steps import Borrowed
from jspec.errors import JspecError
from jspec.layers.decoder import Decoder
from jspec.layers.linear import Linear, RMSNorm
from jspec.ops.experts import Stacks
from jspec.ops.matrices import Dense

Weights = dict[str, Array]
LOOK_BACK = 4.0  # the size of the biases that first steer a block head's attention


class _New(Tensors):
    """A tensor source that initialises each requested tensor, and records it in `made`."""

    def __init__(self, verifier: Decoder, seed: int):
        super().__init__({}, "a new head")
        self._verifier = verifier
        self._random = np.random.default_rng(seed)
        self.made: dict[str, np.ndarray] = {}

    def read(self, name: str, *shape: int, types: Collection[str] = ()) -> np.ndarray:
        self.made[name] = self._make(name, shape).astype(np.float32)
        return self.made[name]

    def _make(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name == "norm.weight":  # The borrowed `lm_head` expects the verifier's scale.
            return np.array(self._verifier.norm.scale[...])
        if name.endswith(("q_proj.bias", "k_proj.bias")):
            return self._looking_back(shape[0], steps=int("k_proj" in name))
        if name.endswith("bias") or name.startswith((MARKOV, CONFIDENCE)):
            return np.zeros(shape)
        if len(shape) == 1:
            return np.ones(shape)
        if name.endswith(("v_proj.weight", "o_proj.weight")):
            # With identity V and O, attention starts by copying the embedding that it attends to.
            # To copy from the context, the head then only has to learn where to attend, which works
            # for rare tokens too.
            return np.eye(shape[0], shape[1])
        if name.endswith("down_proj.weight"):
            return np.zeros(shape)
        return self._random.normal(0, shape[1] ** -0.5, shape)

    def _looking_back(self, size: int, steps: int) -> np.ndarray:
        """Return a bias on RoPE's fastest channels, turned ahead by so many positions.

        With these on its queries and keys, a block's first slot starts by attending to the
        verifier's last features, which it sees in no other way.
        """
        pairs = np.arange((dim := self._verifier.config.attention.heads.dim) // 2)
        angles = steps * ROPE_THETA ** (-2 * pairs / dim)
        sizes = LOOK_BACK * (pairs < dim / 8)
        return np.resize(np.concatenate([sizes * np.cos(angles), sizes * np.sin(angles)]), size)


def new_weights(config: HeadConfig, verifier: Decoder, seed: int) -> Weights:
    tensors = _New(verifier, seed)
    build_head(config, Builder(tensors, jnp.float32), verifier.norm)
    if config.method == "eagle1":  # No norm follows, so `fc` sets the initial logits' scale.
        tensors.made["fc.weight"] *= 0.1
    return {name: jnp.asarray(tensor) for name, tensor in tensors.made.items()}


def can_start_from(head: Source) -> bool:
    written = read_json(head.config_file)
    return written.get("speculators_model_type") == "eagle3" and "jspec_verifier_digest" in written


def read_weights(config: HeadConfig, start: Source, verifier: Decoder) -> Weights:
    """Return an earlier head's weights. Its vocabularies and attention window may differ."""
    if config.method != "eagle3" or not can_start_from(start):
        raise JspecError(
            "--init takes an EAGLE-3 head that jspec train made for a model of this width, and "
            "needs --method eagle3."
        )
    tensors = Tensors.of(start)
    return {
        name: jnp.asarray(tensors.read(name, *weight.shape), jnp.float32)
        for name, weight in new_weights(config, verifier, 0).items()
    }


def as_saved(config: HeadConfig, weights: Weights, borrowed: Borrowed) -> Weights:
    """Return the weights that a checkpoint holds.

    EAGLE-1 concatenates a raw embedding with a normalised hidden state, which may be a hundred
    times as large. Training scales the embedding to match, and that factor is folded into `fc`.
    The same is done for the taps of a block head, which has no norm on each.
    """
    if config.block and borrowed.feature_sizes is not None:
        sizes = jnp.repeat(borrowed.feature_sizes, config.verifier_hidden_size)
        return weights | {"fc.weight": weights["fc.weight"] / sizes}
    if config.method != "eagle1":
        return weights
    gain = jnp.sqrt(jnp.mean(borrowed.norm.scale[...] ** 2)) / borrowed.embedding_size()
    of_embedding, of_state = jnp.split(weights["fc.weight"], 2, axis=1)
    return weights | {"fc.weight": jnp.concatenate([gain * of_embedding, of_state], axis=1)}


def as_learned(config: HeadConfig, saved: Weights, borrowed: Borrowed) -> Weights:
    """Undo `as_saved`."""
    if config.method == "mtp" or "fc.weight" not in saved:
        return saved
    factors = as_saved(config, {"fc.weight": jnp.ones_like(saved["fc.weight"])}, borrowed)
    return saved | {"fc.weight": saved["fc.weight"] / factors["fc.weight"]}


def feature_sizes(features: Float[np.ndarray, "T F H"], config: HeadConfig) -> Float[Array, " F"]:
    """Return the usual RMS of each tap."""
    tapped = features[:, : len(config.taps)].astype(np.float32)
    return jnp.asarray(np.median(np.sqrt(np.mean(tapped**2, axis=2)), axis=0))


class _Traced(Builder):
    """Builds layers with JAX operations alone, so that gradients reach the weights."""

    def __init__(self, weights: Weights, dtype: DTypeLike):
        super().__init__(Tensors({}, "a head under training"), dtype)
        self._weights = weights

    def table(self, name: str, rows: int, width: int, multiplied: bool = True) -> Dense:
        weight = self._weights[f"{name}.weight"]
        return Dense(weight.astype(self.dtype) if multiplied else weight)

    def norm(self, name: str, size: int, eps: float, offset: float = 0.0) -> RMSNorm:
        return RMSNorm(self._weights[f"{name}.weight"] + offset, eps)

    def router(self, name: str, experts: int, inputs: int) -> Dense:
        return Dense(self._weights[f"{name}.weight"])

    def experts(
        self, name: str, count: int, hidden: int, inner: int, transposed: bool = False
    ) -> Stacks:
        each: list[Any] = [self.mlp(f"{name}.{i}", hidden, inner, False) for i in range(count)]
        experts = (Stacks(x.gate_up.matrices, x.down.matrices) for x in each)
        return jax.tree.map(lambda *x: jnp.stack(x), *experts)

    def linear(
        self, outputs: Mapping[str, int], inputs: int, bias: bool = False, picks: object = None
    ) -> Linear:
        def joined(suffix: str) -> Array:
            return jnp.concatenate([self._weights[f"{name}.{suffix}"] for name in outputs])

        return Linear(
            [Dense(joined("weight").astype(self.dtype))], joined("bias") if bias else None
        )

    def row_parallel(
        self, name: str, outputs: int, inputs: int, bias: bool, picks: object, unit: int
    ) -> Linear:
        return self.linear({name: outputs}, inputs, bias)


def as_head(config: HeadConfig, weights: Weights, borrowed: Borrowed) -> Head | BlockHead:
    """Return the head with its matmuls in the type of `lm_head`. Updates stay in float32."""
    builder = _Traced(as_saved(config, weights, borrowed), borrowed.lm_head.dtype)
    build = build_mtp_head if config.method == "mtp" else build_head
    return build(config, builder, borrowed.norm)

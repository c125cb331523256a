"""Strict reading of named tensors, and the layers that are built from them."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from safetensors import SafetensorError, safe_open

from jspec.checkpoints.hub import read_json
from jspec.errors import JspecError, first_line
from jspec.models.attention import Attention
from jspec.models.config import DecoderConfig
from jspec.models.layers import FeedForward, Linear, RMSNorm

WEIGHTS_FILE = "model.safetensors"
FLOAT_TYPES = ("bfloat16", "float16", "float32", "float64")


def _read(path: Path, name: str) -> np.ndarray:
    # Opened for each tensor, so that the mapped file does not count twice towards memory.
    with safe_open(path, framework="numpy") as file:
        return file.get_tensor(name)


class Tensors:
    """A checkpoint's tensors. A missing, misshapen or unused one is an error."""

    def __init__(
        self, readers: Mapping[str, Callable[[], np.ndarray]], source: str, dtype: DTypeLike
    ):
        self._unread = dict(readers)
        self._source = source
        self._dtype = jnp.dtype(dtype)

    @classmethod
    def in_folder(cls, folder: Path, dtype: DTypeLike) -> "Tensors":
        files, index = [WEIGHTS_FILE], folder / f"{WEIGHTS_FILE}.index.json"
        if not (folder / WEIGHTS_FILE).exists() and index.exists():
            files = sorted(set(read_json(index).get("weight_map", {}).values()))
        readers: dict[str, Callable[[], np.ndarray]] = {}
        for path in (folder / file for file in files):
            if not path.exists():
                raise JspecError(f"{folder} has no {path.name}; jspec reads safetensors weights.")
            try:
                with safe_open(path, framework="numpy") as file:
                    readers |= {name: partial(_read, path, name) for name in file.keys()}
            except (OSError, SafetensorError) as error:
                raise JspecError(f"Could not read {path}: {first_line(error)}") from error
        return cls(readers, str(folder), dtype)

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def raw(self, name: str, *shape: int) -> np.ndarray:
        if name not in self._unread:
            raise JspecError(f"{self._source} lacks the tensor {name}.")
        tensor = self._unread.pop(name)()
        if tensor.shape != shape:
            raise JspecError(
                f"{name} in {self._source} has shape {tensor.shape}, but the config needs {shape}."
            )
        return tensor

    def _floats(self, name: str, *shape: int) -> np.ndarray:
        tensor = self.raw(name, *shape)
        if tensor.dtype.name not in FLOAT_TYPES:
            raise JspecError(f"{name} in {self._source} is {tensor.dtype}, not a float type.")
        return tensor

    def matrix(self, name: str, *shape: int) -> Array:
        return jax.device_put(self._floats(name, *shape).astype(self._dtype, copy=False))

    def norm(self, name: str, size: int, eps: float) -> RMSNorm:
        scale = self._floats(f"{name}.weight", size).astype(np.float32)
        return RMSNorm(jax.device_put(scale), eps)

    def linear(self, outputs: Mapping[str, int], inputs: int, bias: bool = False) -> Linear:
        """Join the named projections of one input into a single product."""

        def joined(suffix: str, dtype: DTypeLike, *rest: int) -> Array:
            parts = [self._floats(f"{name}.{suffix}", n, *rest) for name, n in outputs.items()]
            return jax.device_put(np.concatenate([part.astype(dtype) for part in parts]))

        weight = joined("weight", self._dtype, inputs)
        return Linear(weight, joined("bias", np.float32) if bias else None)

    def attention(self, layer: str, config: DecoderConfig, inputs: int) -> Attention:
        width, out = config.num_heads * config.head_dim, f"{layer}.self_attn.o_proj"
        return Attention(
            config,
            self.linear(_qkv_sizes(layer, config), inputs, config.attention_bias),
            self.linear({out: config.hidden_size}, width, config.attention_bias),
        )

    def feed_forward(self, layer: str, config: DecoderConfig) -> FeedForward:
        hidden, inner = config.hidden_size, config.intermediate_size
        return FeedForward(
            self.norm(f"{layer}.post_attention_layernorm", hidden, config.norm_eps),
            self.linear(
                {f"{layer}.mlp.{x}_proj": inner for x in ("gate", "up")}, hidden, config.mlp_bias
            ),
            self.linear({f"{layer}.mlp.down_proj": hidden}, inner, config.mlp_bias),
        )

    def finish(self, *ignored: str) -> None:
        """Raise if a tensor was never read, unless its name ends with one of `ignored`."""
        endings = ("rotary_emb.inv_freq", *ignored)
        if unknown := sorted(name for name in self._unread if not name.endswith(endings)):
            raise JspecError(
                f"{self._source} has {len(unknown)} tensor(s) that its config does not explain, "
                f"such as {unknown[0]}."
            )


def _qkv_sizes(layer: str, config: DecoderConfig) -> dict[str, int]:
    heads = {"q": config.num_heads, "k": config.num_kv_heads, "v": config.num_kv_heads}
    return {f"{layer}.self_attn.{x}_proj": count * config.head_dim for x, count in heads.items()}

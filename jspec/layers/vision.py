"""What vision towers share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float

from jspec.layers.linear import Linear
from jspec.ops.attention import Heads, HeadShape, Rope, Rotary, full_attention
from jspec.ops.rows import rms_norm


class Tile(NamedTuple):
    """An image, or a part of one, that a tower reads alone. It gives `rows * columns` tokens."""

    patches: Float[np.ndarray, "N C"]
    rows: int
    columns: int


class Tower(nnx.Module):
    @property
    def side_inputs(self) -> int:
        """How many the decoder gets with each embedding."""
        return 0

    def encode(self, tile: Tile) -> Float[np.ndarray, "T E"]:
        raise NotImplementedError

    def blank(self) -> Tile:
        """Return a tile that makes `encode` compile all that it can need."""
        raise NotImplementedError


class LayerNorm(nnx.Module):
    def __init__(self, scale: Float[Array, " E"], bias: Float[Array, " E"], eps: float):
        self.scale = nnx.Param(scale)
        self.bias = nnx.Param(bias)
        self.eps = eps

    def __call__(self, x: Float[Array, "*batch E"]) -> Float[Array, "*batch E"]:
        centred = x - x.mean(axis=-1, keepdims=True)
        return rms_norm(centred, self.scale[...], self.eps) + self.bias[...]


class VitBlock(nnx.Module):
    """Attention over a whole tile, and an MLP with tanh GELU, each after a LayerNorm."""

    def __init__(
        self,
        heads: int,
        norm: LayerNorm,
        qkv: Linear,
        out: Linear,
        mlp_norm: LayerNorm,
        up: Linear,
        down: Linear,
    ):
        self.heads = heads
        self.norm = norm
        self.qkv = qkv
        self.out = out
        self.mlp_norm = mlp_norm
        self.up = up
        self.down = down

    @jax.jit  # All blocks share this program.
    def __call__(self, x: Float[Array, "B N E"]) -> Float[Array, "B N E"]:
        shape = HeadShape(self.heads, self.heads, x.shape[-1] // self.heads)
        no_rope = Rotary.at(jnp.zeros(x.shape[:2]), Rope())
        heads = Heads(self.qkv(self.norm(x)), no_rope, shape)
        x = self.out(full_attention(heads, self.out.matrices[0].dtype), residual=x)
        return self.down(jax.nn.gelu(self.up(self.mlp_norm(x))), residual=x)

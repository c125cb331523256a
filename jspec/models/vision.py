"""The vision tower of Qwen2.5-VL (Bai et al. 2025, arXiv 2502.13923).

An image is cut into windows, each padded to full size, and runs a fixed number of windows at a
time. So the same few programs serve every size of image.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jspec.models import kernels
from jspec.models.attention import Rotary
from jspec.models.config import VisionConfig
from jspec.models.float16 import cast_activation
from jspec.models.layers import FeedForward, Linear, RMSNorm
from jspec.models.products import product

CPU_WINDOWS, ACCELERATOR_WINDOWS = 4, 32  # that run at a time
MASKED = -1e30


class Windows(NamedTuple):
    """W windows of P patches. The patches that merge into one token are consecutive."""

    patches: Float[np.ndarray, "W P C"]
    places: Int[np.ndarray, "W P 2"]  # row and column in the image
    real: Bool[np.ndarray, "W P"]


def into_windows(
    patches: Float[np.ndarray, "N C"], rows: int, columns: int, config: VisionConfig, size: int
) -> tuple[list[Windows], Int[np.ndarray, " T"]]:
    """Take the image processor's patches for `rows` x `columns` tokens.

    Return groups of `size` windows, and where each token is among all their tokens.
    """
    side, merge = config.window_tokens, config.merge
    row, column = np.indices((rows, columns)).reshape(2, -1)
    window = row // side * -(-columns // side) + column // side
    slots = window * side**2 + row % side * side + column % side
    groups = int(window.max()) // size + 1
    inside = np.indices((merge, merge)).reshape(2, -1).T
    places = merge * np.stack([row, column], axis=1)[:, None] + inside

    def laid_out(values: np.ndarray) -> np.ndarray:
        padded = np.zeros((groups * size * side**2, *values.shape[1:]), values.dtype)
        padded[slots] = values
        return padded.reshape(groups, size, -1, *values.shape[2:])

    by_token = (patches.reshape(len(slots), merge**2, -1), places, np.ones(places.shape[:2], bool))
    return list(map(Windows, *map(laid_out, by_token))), slots


class _Sums(NamedTuple):
    """A running softmax, for each of Q queries."""

    top: Float[Array, "*batch Q 1"]
    total: Float[Array, "*batch Q 1"]
    mixed: Float[Array, "*batch Q D"]

    @classmethod
    def empty(cls, q: Float[Array, "*batch Q D"]) -> "_Sums":
        zeros = jnp.zeros_like(q)
        return cls(zeros[..., :1] + MASKED, zeros[..., :1], zeros)

    def added(self, q: Array, k: Array, v: Array, real: Bool[Array, " S"]) -> "_Sums":
        """Take in keys and values `[N, S, D]`, for queries `[N, Q, D]`."""
        scores = jnp.where(real, product("nqd,nsd->nqs", q, k), MASKED)
        top = jnp.maximum(self.top, scores.max(axis=-1, keepdims=True))
        weights, kept = jnp.exp(scores - top), jnp.exp(self.top - top)
        total = kept * self.total + weights.sum(axis=-1, keepdims=True)
        return _Sums(top, total, kept * self.mixed + product("nqs,nsd->nqd", weights, v))


class _Group(NamedTuple):
    x: Float[Array, "W P H"]
    rotary: Rotary
    real: Bool[Array, "W P"]


class _Heads(NamedTuple):
    q: Float[Array, "W N P D"]
    k: Float[Array, "W N P D"]
    v: Float[Array, "W N P D"]
    real: Bool[Array, "W P"]


class VisionBlock(nnx.Module):
    def __init__(self, norm: RMSNorm, qkv: Linear, out: Linear, feed_forward: FeedForward):
        self.norm = norm
        self.qkv = qkv
        self.out = out
        self.feed_forward = feed_forward

    def __call__(self, groups: Sequence[_Group], whole: bool) -> list[_Group]:
        """Attend within each window, or over the `whole` image."""
        heads, sums = zip(*map(self._project, groups), strict=True)
        done = (
            reduce(partial(_across_windows, own.q), heads, empty)
            if whole
            else _within_windows(empty, *own)
            for own, empty in zip(heads, sums, strict=True)
        )
        return [x._replace(x=self._finish(x.x, own)) for x, own in zip(groups, done, strict=True)]

    @jax.jit  # All blocks share these programs.
    def _project(self, group: _Group) -> tuple[_Heads, _Sums]:
        x, rotary, real = group
        dim, dtype = 2 * rotary.cos.shape[-1], self.qkv.matrices[0].dtype
        q, k, v = jnp.split(
            self.qkv(self.norm(x)).reshape(*real.shape, -1, dim).swapaxes(1, 2), 3, 1
        )
        q = rotary.apply(q) * dim**-0.5
        k = cast_activation(rotary.apply(k), dtype)
        return _Heads(q, k, cast_activation(v, dtype), real), _Sums.empty(q)

    @jax.jit
    def _finish(self, x: Float[Array, "W P H"], sums: _Sums) -> Float[Array, "W P H"]:
        mixed = (sums.mixed / sums.total).swapaxes(1, 2).reshape(x.shape)
        return self.feed_forward(x + self.out(mixed))


_within_windows = jax.jit(jax.vmap(_Sums.added))


@jax.jit
def _across_windows(q: Float[Array, "W N P D"], sums: _Sums, other: _Heads) -> _Sums:
    """Let the queries of one group see every key of another."""
    keys, values = (lax.collapse(x.swapaxes(0, 1), 1, 3) for x in (other.k, other.v))
    return jax.vmap(_Sums.added, (0, 0, None, None, None))(
        sums, q, keys, values, other.real.ravel()
    )


class PatchMerger(nnx.Module):
    def __init__(self, norm: RMSNorm, first: Linear, second: Linear, patches: int):
        self.norm = norm
        self.first = first
        self.second = second
        self.patches = patches  # in each token

    @jax.jit
    def __call__(self, x: Float[Array, "W P H"]) -> Float[Array, "T E"]:
        merged = self.norm(x).reshape(-1, self.patches * x.shape[-1])
        return self.second(jax.nn.gelu(self.first(merged), approximate=False))


class VisionTower(nnx.Module):
    def __init__(
        self,
        config: VisionConfig,
        embed: Linear,
        blocks: Sequence[VisionBlock],
        merger: PatchMerger,
    ):
        self.config = config
        self.embed = embed
        self.blocks = nnx.List(blocks)
        self.merger = merger

    def encode(
        self, patches: Float[np.ndarray, "N C"], rows: int, columns: int
    ) -> Float[np.ndarray, "T E"]:
        """Return the embeddings of an image of `rows` x `columns` tokens."""
        size = CPU_WINDOWS if kernels.current().platform == "cpu" else ACCELERATOR_WINDOWS
        windows, slots = into_windows(patches, rows, columns, self.config, size)
        # The tower runs outside `shard_map`, where a mesh cannot run a Pallas kernel.
        with replace(kernels.current(), products="xla").in_use():
            groups = [_enter(self.embed, own, self.config) for own in windows]
            for index, block in enumerate(self.blocks):
                groups = block(groups, whole=index in self.config.whole_image_blocks)
            return np.concatenate([np.asarray(self.merger(group.x)) for group in groups])[slots]


@partial(jax.jit, static_argnames="config")
def _enter(embed: Linear, windows: Windows, config: VisionConfig) -> _Group:
    """Half of a head's channel pairs turn with the row, and half with the column."""
    pairs = config.hidden_size // config.num_heads // 4
    frequencies = jnp.asarray(config.rope_theta ** -(np.arange(pairs) / pairs), jnp.float32)
    angles = lax.collapse(windows.places[:, None, :, :, None] * frequencies, 3)
    rotary = Rotary(jnp.cos(angles), jnp.sin(angles))
    return _Group(embed(jnp.asarray(windows.patches)), rotary, jnp.asarray(windows.real))

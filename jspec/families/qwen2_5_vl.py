"""Qwen2.5-VL (Bai et al. 2025, arXiv 2502.13923): Qwen2 with M-RoPE, behind a vision tower.

An image is cut into windows, each padded to full size, and runs a fixed number of windows at a
time. So the same few programs serve every size of image.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jaxtyping import Bool, Float, Int
from PIL import Image

from jspec.checkpoints.builder import Builder
from jspec.checkpoints.names import VISUAL
from jspec.errors import JspecError, check_choice, check_int, check_number, check_object, located
from jspec.families import qwen2
from jspec.families.common.config import Family, Keys
from jspec.families.common.rope import DEFAULT_THETA, rope_settings
from jspec.families.common.vision import Encode, ImageProcessor
from jspec.layers.config import DecoderConfig
from jspec.layers.linear import FeedForward, Linear, Mlp, RMSNorm
from jspec.layers.vision import LayerNorm, Tile, Tower
from jspec.ops import kernels
from jspec.ops.attention import MASKED, Rotary
from jspec.ops.float16 import cast_activation
from jspec.ops.products import product

EPS = 1e-6
VISION_DEFAULTS = {
    "depth": 32,
    "hidden_size": 3584,
    "intermediate_size": 3420,
    "num_heads": 16,
    "patch_size": 14,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "window_size": 112,
}
WINDOWS_AT_ONCE = {"cpu": 4, "gpu": 32, "tpu": 32}


def read(keys: Keys) -> DecoderConfig:
    rope = {"mrope_section": [16, 24, 24]} | rope_settings(keys)
    keys.update(rope_parameters=rope, rope_scaling=None)
    return qwen2.read(keys)


def read_vision(
    written: Mapping[str, Any], defaults: Mapping[str, int], activation: str, token: int = 151655
) -> tuple[Mapping[str, Any], dict[str, int], dict[str, Any]]:
    """Return `vision_config`, its sizes, and the fields that every Qwen tower reads alike."""
    given = check_object("vision_config", written.get("vision_config"))
    token = check_int("image_token_id", written.get("image_token_id", token), 0)
    with located("vision_config"):
        check_choice("hidden_act", given.get("hidden_act", activation), [activation])
        size = {key: check_int(key, given.get(key, x), 1) for key, x in defaults.items()}
        theta = rope_settings(given).get("rope_theta", DEFAULT_THETA)
        shared = {
            **{x: size[x] for x in ("depth", "hidden_size", "intermediate_size", "num_heads")},
            "image_token_id": token,
            "patch_shape": (3, size["temporal_patch_size"], size["patch_size"], size["patch_size"]),
            "merge": size["spatial_merge_size"],
            "rope_theta": check_number("rope_theta", theta, 0, above=True),
        }
    return given, size, shared


def read_blocks(
    given: Mapping[str, Any], key: str, default: list[int], last: float = math.inf
) -> tuple[int, ...]:
    if not isinstance(blocks := given.get(key, default), list):
        raise JspecError(f"{key} must be a list, not {blocks!r}.")
    return tuple(check_int(f"Each of {key}", x, 0, last) for x in blocks)


@dataclass(frozen=True)
class VisionConfig:
    image_token_id: int
    depth: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    patch_shape: tuple[int, int, int, int]  # colours, frames, rows and columns
    merge: int  # patches merged into one token, along each side
    window_tokens: int  # tokens along each side of an attention window
    whole_image_blocks: tuple[int, ...]
    rope_theta: float

    @classmethod
    def read(cls, written: Mapping[str, Any]) -> "VisionConfig":
        given, size, shared = read_vision(written, VISION_DEFAULTS, "silu")
        with located("vision_config"):
            window = size["window_size"] // size["spatial_merge_size"] // size["patch_size"]
            return cls(
                **shared,
                window_tokens=check_int("window_size in tokens", window, 1),
                whole_image_blocks=read_blocks(given, "fullatt_block_indexes", [7, 15, 23, 31]),
            )

    def build(self, builder: Builder, width: int) -> Tower:
        hidden = self.hidden_size
        inner = self.intermediate_size
        merged = self.merge**2 * hidden

        def linear(name: str, outputs: int, inputs: int) -> Linear:
            return builder.linear({f"{VISUAL}{name}": outputs}, inputs, bias=True)

        def block(name: str) -> VisionBlock:
            first, second = (builder.norm(f"{VISUAL}{name}.norm{i}", hidden, EPS) for i in (1, 2))
            gate_up = {f"{VISUAL}{name}.mlp.{x}_proj": inner for x in ("gate", "up")}
            down = linear(f"{name}.mlp.down_proj", hidden, inner)
            mlp = Mlp(builder.linear(gate_up, hidden, bias=True), down)
            qkv = linear(f"{name}.attn.qkv", 3 * hidden, hidden)
            out = linear(f"{name}.attn.proj", hidden, hidden)
            return VisionBlock(first, qkv, out, FeedForward(second, mlp))

        embed = builder.patch_embedding(f"{VISUAL}patch_embed.proj", (hidden, *self.patch_shape))
        merger = PatchMerger(
            builder.norm(f"{VISUAL}merger.ln_q", hidden, EPS),
            linear("merger.mlp.0", merged, merged),
            linear("merger.mlp.2", width, merged),
            self.merge**2,
        )
        return VisionTower(self, embed, [block(f"blocks.{i}") for i in range(self.depth)], merger)

    def processor(
        self, settings: Mapping[str, Any], options: Mapping[str, Any], encode: Encode
    ) -> ImageProcessor:
        for key, value in options.items():
            check_int(check_choice("Each key", key, ("min_pixels", "max_pixels")), value, 1)
        return _Processor(self, {**settings, **options})


class _Processor:
    def __init__(self, config: VisionConfig, settings: dict[str, Any]):
        from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl as pil

        self._token = config.image_token_id
        self._smart_resize = pil.smart_resize
        self._inner = inner = pil.Qwen2VLImageProcessorPil.from_dict(settings)
        self._side = inner.patch_size * inner.merge_size
        sizes = (inner.temporal_patch_size, inner.patch_size, inner.merge_size)
        if sizes != (*config.patch_shape[1:3], config.merge):
            raise ValueError("its patch sizes are not those of the model's config")

    def count(self, width: int, height: int) -> int:
        return math.prod(self._grid(width, height))

    def process(self, image: Image.Image) -> tuple[list[int], list[Tile]]:
        rows, columns = self._grid(*image.size)
        # The processor would resize in the same way, after several copies at full size.
        image = image.resize((columns * self._side, rows * self._side), self._inner.resample)
        patches = self._inner(image, do_resize=False, return_tensors="np")["pixel_values"]
        return [self._token] * (rows * columns), [Tile(patches, rows, columns)]

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Return the rows and columns of tokens that an image of this size takes."""
        if self._inner.do_resize:
            areas = (self._inner.size["shortest_edge"], self._inner.size["longest_edge"])
            height, width = self._smart_resize(height, width, self._side, *areas)
        if height % self._side or width % self._side:
            raise ValueError(f"its sides must be multiples of {self._side}")
        return height // self._side, width // self._side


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
    side = config.window_tokens
    merge = config.merge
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
        weights = jnp.exp(scores - top)
        kept = jnp.exp(self.top - top)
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
    def __init__(self, norm: RMSNorm | LayerNorm, qkv: Linear, out: Linear, feed_forward: Any):
        self.norm = norm
        self.qkv = qkv
        self.out = out
        self.feed_forward = feed_forward

    def __call__(self, groups: Sequence[_Group], whole: bool) -> list[_Group]:
        """Attend within each window, or over the `whole` image."""
        heads, sums = zip(*map(self._project, groups), strict=True)
        done = (
            reduce(partial(_across_windows, part.q), heads, empty)
            if whole
            else _within_windows(empty, *part)
            for part, empty in zip(heads, sums, strict=True)
        )
        return [x._replace(x=self._finish(x.x, part)) for x, part in zip(groups, done, strict=True)]

    @jax.jit  # All blocks share these programs.
    def _project(self, group: _Group) -> tuple[_Heads, _Sums]:
        x, rotary, real = group
        dim = 2 * rotary.cos.shape[-1]
        dtype = self.qkv.matrices[0].dtype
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
    def __init__(self, norm: RMSNorm | LayerNorm, first: Linear, second: Linear, patches: int):
        self.norm = norm
        self.first = first
        self.second = second
        self.patches = patches  # in each token

    @jax.jit
    def __call__(self, x: Float[Array, "W P H"]) -> Float[Array, "T E"]:
        """The norm is as wide as one patch, or as all those of a token."""
        normed = self.norm(x.reshape(-1, len(self.norm.scale[...])))
        merged = normed.reshape(-1, self.patches * x.shape[-1])
        return self.second(jax.nn.gelu(self.first(merged), approximate=False))


class VisionTower(Tower):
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

    def encode(self, tile: Tile) -> Float[np.ndarray, "T E"]:
        size = WINDOWS_AT_ONCE[kernels.current().platform]
        windows, slots = into_windows(*tile, self.config, size)
        groups = [enter(self.embed, group, self.config) for group in windows]
        for index, block in enumerate(self.blocks):
            groups = block(groups, whole=index in self.config.whole_image_blocks)
        return np.concatenate([np.asarray(self.merger(group.x)) for group in groups])[slots]

    def blank(self) -> Tile:
        shape = (self.config.merge**2, math.prod(self.config.patch_shape))
        return Tile(np.zeros(shape, np.float32), 1, 1)


@partial(jax.jit, static_argnames="config")
def enter(embed: Linear, windows: Windows, config: VisionConfig) -> _Group:
    """Half of a head's channel pairs turn with the row, and half with the column."""
    pairs = config.hidden_size // config.num_heads // 4
    frequencies = jnp.asarray(config.rope_theta ** -(np.arange(pairs) / pairs), jnp.float32)
    angles = lax.collapse(windows.places[:, None, :, :, None] * frequencies, 3)
    rotary = Rotary(jnp.cos(angles), jnp.sin(angles))
    return _Group(embed(jnp.asarray(windows.patches)), rotary, jnp.asarray(windows.real))


FAMILY = Family(
    read,
    defaults={
        **qwen2.DEFAULTS,
        "num_key_value_heads": 8,
        "max_window_layers": 80,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    },
    vision=VisionConfig.read,
    tokenizer=qwen2.TOKENIZER,
)

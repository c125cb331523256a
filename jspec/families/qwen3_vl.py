"""Qwen3-VL: Qwen3 with interleaved M-RoPE, whose first layers also get features from the tower.

The tower attends over a whole image. It runs in Qwen2.5-VL's groups, so that the same few programs
serve every size.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from jspec.checkpoints.builder import Builder
from jspec.checkpoints.names import VISUAL
from jspec.errors import located
from jspec.families import qwen2, qwen2_5_vl, qwen3
from jspec.families.common.config import Family, Keys
from jspec.families.common.rope import rope_settings
from jspec.families.qwen2_5_vl import (
    EPS,
    WINDOWS_AT_ONCE,
    PatchMerger,
    VisionBlock,
    read_blocks,
    read_vision,
)
from jspec.layers.config import DecoderConfig
from jspec.layers.linear import Linear
from jspec.layers.vision import LayerNorm, Tile
from jspec.ops import kernels
from jspec.ops.matrices import Matrix

VISION_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 2304,
}
WINDOW_TOKENS = 4


def interleave(keys: Keys, sections: Sequence[int] = (24, 20, 20)) -> Keys:
    rope = {"mrope_section": list(sections)} | rope_settings(keys) | {"mrope_interleaved": True}
    return keys.changed({"rope_parameters": rope, "rope_scaling": None})


def read(keys: Keys) -> DecoderConfig:
    return with_deepstack(qwen3.read(interleave(keys)))


def with_deepstack(config: DecoderConfig) -> DecoderConfig:
    return replace(config, side_width=config.hidden_size)


@dataclass(frozen=True)
class VisionConfig(qwen2_5_vl.VisionConfig):
    positions: int  # along each side of the learned table
    deepstack: tuple[int, ...]  # the blocks whose outputs are the decoder's side inputs

    @classmethod
    def read(
        cls, written: Mapping[str, Any], token: int = 151655, deepstack: bool = True
    ) -> "VisionConfig":
        given, size, shared = read_vision(written, VISION_DEFAULTS, "gelu_pytorch_tanh", token)
        key = "deepstack_visual_indexes"
        with located("vision_config"):
            blocks = read_blocks(given, key, [8, 16, 24], size["depth"] - 1) if deepstack else ()
            return cls(
                **shared,
                window_tokens=WINDOW_TOKENS,
                whole_image_blocks=tuple(range(size["depth"])),
                positions=math.isqrt(size["num_position_embeddings"]),
                deepstack=blocks,
            )

    def build(self, builder: Builder, width: int) -> "VisionTower":
        hidden = self.hidden_size
        merged = self.merge**2 * hidden

        def linear(name: str, outputs: int, inputs: int) -> Linear:
            return builder.linear({f"{VISUAL}{name}": outputs}, inputs, bias=True)

        def norm(name: str, size: int = hidden) -> LayerNorm:
            scale, bias = (
                builder.vectors({f"{VISUAL}{name}.{x}": size}) for x in ("weight", "bias")
            )
            return LayerNorm(scale, bias, EPS)

        def block(name: str) -> VisionBlock:
            up = linear(f"{name}.mlp.linear_fc1", self.intermediate_size, hidden)
            down = linear(f"{name}.mlp.linear_fc2", hidden, self.intermediate_size)
            qkv = linear(f"{name}.attn.qkv", 3 * hidden, hidden)
            out = linear(f"{name}.attn.proj", hidden, hidden)
            feed_forward = GeluFeedForward(norm(f"{name}.norm2"), up, down)
            return VisionBlock(norm(f"{name}.norm1"), qkv, out, feed_forward)

        def merger(name: str, normed: int) -> PatchMerger:
            first = linear(f"{name}.linear_fc1", merged, merged)
            second = linear(f"{name}.linear_fc2", width, merged)
            return PatchMerger(norm(f"{name}.norm", normed), first, second, self.merge**2)

        shape = (hidden, *self.patch_shape)
        tower = VisionTower(
            self,
            builder.patch_embedding(f"{VISUAL}patch_embed.proj", shape, bias=True),
            [block(f"blocks.{index}") for index in range(self.depth)],
            merger("merger", hidden),
        )
        tower.table = nnx.data(builder.router(f"{VISUAL}pos_embed", self.positions**2, hidden))
        tower.mergers = nnx.List(
            merger(f"deepstack_merger_list.{index}", merged) for index in range(len(self.deepstack))
        )
        return tower


class GeluFeedForward(nnx.Module):
    def __init__(self, norm: LayerNorm, up: Linear, down: Linear):
        self.norm = norm
        self.up = up
        self.down = down

    def __call__(self, x: Float[Array, "W P H"]) -> Float[Array, "W P H"]:
        return self.down(jax.nn.gelu(self.up(self.norm(x))), residual=x)


class VisionTower(qwen2_5_vl.VisionTower):
    config: VisionConfig
    table: Matrix
    mergers: nnx.List[PatchMerger]

    @property
    def side_inputs(self) -> int:
        return len(self.config.deepstack)

    def encode(self, tile: Tile) -> Float[np.ndarray, "T E"]:
        config = self.config
        size = WINDOWS_AT_ONCE[kernels.current().platform]
        windows, slots = qwen2_5_vl.into_windows(*tile, config, size)
        sides = config.merge * np.array([tile.rows, tile.columns], np.int32)
        groups = []
        for window in windows:
            group = qwen2_5_vl.enter(self.embed, window, config)
            x = _with_positions(group.x, self.table, window.places, sides, config.positions)
            groups.append(group._replace(x=x))

        def merged(merger: PatchMerger) -> np.ndarray:
            return np.concatenate([np.asarray(merger(group.x)) for group in groups])[slots]

        features = []
        for index, block in enumerate(self.blocks):
            groups = block(groups, whole=True)
            if index in config.deepstack:
                features.append(merged(self.mergers[config.deepstack.index(index)]))
        return np.concatenate([merged(self.merger), *features], axis=1)


@partial(jax.jit, static_argnames="side")
def _with_positions(
    x: Float[Array, "W P H"],
    table: Matrix,
    places: Int[Array, "W P 2"],
    sides: Int[Array, " 2"],
    side: int,
) -> Float[Array, "W P H"]:
    """Add the table, resized bilinearly so that its corners lie on those of the image."""
    exact = places * (side - 1) / jnp.maximum(sides - 1, 1)
    for corner in np.ndindex(2, 2):
        near = exact.astype(jnp.int32) + np.array(corner)
        row, column = jnp.unstack(jnp.minimum(near, side - 1), axis=-1)
        x += (1 - jnp.abs(exact - near)).prod(-1, keepdims=True) * table.rows(row * side + column)
    return x


FAMILY = Family(
    read,
    defaults={**qwen3.FAMILY.defaults, "max_position_embeddings": 128000, "rope_theta": 5e5},
    vision=VisionConfig.read,
    tokenizer=qwen2.TOKENIZER,
)

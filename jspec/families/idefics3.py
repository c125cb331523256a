"""Idefics3, the architecture of SmolVLM (Marafioti et al. 2025, arXiv 2504.05299).

A SigLIP tower reads each square tile of an image alone, and a Llama reads its output at ordinary
positions.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float
from PIL import Image

from jspec.checkpoints.builder import Builder
from jspec.checkpoints.names import VISUAL, Naming
from jspec.errors import (
    JspecError,
    check_choice,
    check_flag,
    check_int,
    check_number,
    check_object,
    located,
)
from jspec.families import llama
from jspec.families.common.config import Family
from jspec.families.common.vision import Encode, ImageProcessor
from jspec.layers.linear import Linear
from jspec.layers.vision import LayerNorm, Tile, Tower, VitBlock
from jspec.ops.matrices import Matrix

TOWER = f"{VISUAL}vision_model"
VISION_DEFAULTS = {
    "num_hidden_layers": 12,
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
}
FENCE = "<fake_token_around_image>"
LONGEST_EDGE = 4096  # to which transformers limits an image


@dataclass(frozen=True)
class VisionConfig:
    image_token_id: int
    scale_factor: int  # patches merged into one token, along each side
    norm_eps: float
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    image_size: int  # of a tile
    patch_size: int

    @classmethod
    def read(cls, written: Mapping[str, Any]) -> "VisionConfig":
        text = check_object("text_config", written.get("text_config"))
        check_choice("model_type in text_config", text.get("model_type", "llama"), ["llama"])
        token = check_int("image_token_id", written.get("image_token_id", 128257), 0)
        scale = check_int("scale_factor", written.get("scale_factor", 2), 1)
        given = check_object("vision_config", written.get("vision_config"))
        with located("vision_config"):
            gelu = "gelu_pytorch_tanh"
            check_choice("hidden_act", given.get("hidden_act", gelu), [gelu])
            eps = check_number("layer_norm_eps", given.get("layer_norm_eps", 1e-6), 0)
            sizes = {
                key: check_int(key, given.get(key, x), 1) for key, x in VISION_DEFAULTS.items()
            }
            if sizes["image_size"] % (scale * sizes["patch_size"]):
                raise JspecError("image_size must be a multiple of patch_size * scale_factor.")
        return cls(token, scale, eps, **sizes)

    @property
    def side(self) -> int:
        """The tokens along each side of a tile."""
        return self.image_size // self.patch_size // self.scale_factor

    def build(self, builder: Builder, width: int) -> Tower:
        hidden = self.hidden_size
        inner = self.intermediate_size

        def norm(name: str) -> LayerNorm:
            scale, bias = (builder.vectors({f"{name}.{x}": hidden}) for x in ("weight", "bias"))
            return LayerNorm(scale, bias, self.norm_eps)

        def block(name: str) -> VitBlock:
            qkv = {f"{name}.self_attn.{x}_proj": hidden for x in "qkv"}
            return VitBlock(
                self.num_attention_heads,
                norm(f"{name}.layer_norm1"),
                builder.linear(qkv, hidden, bias=True),
                builder.linear({f"{name}.self_attn.out_proj": hidden}, hidden, bias=True),
                norm(f"{name}.layer_norm2"),
                builder.linear({f"{name}.mlp.fc1": inner}, hidden, bias=True),
                builder.linear({f"{name}.mlp.fc2": hidden}, inner, bias=True),
            )

        kernel = (hidden, 3, self.patch_size, self.patch_size)
        patches = (self.image_size // self.patch_size) ** 2
        connector = f"{VISUAL}connector.modality_projection.proj"
        return SiglipTower(
            self,
            builder.patch_embedding(f"{TOWER}.embeddings.patch_embedding", kernel, bias=True),
            builder.router(f"{TOWER}.embeddings.position_embedding", patches, hidden),
            [block(f"{TOWER}.encoder.layers.{i}") for i in range(self.num_hidden_layers)],
            norm(f"{TOWER}.post_layernorm"),
            builder.linear({connector: width}, self.scale_factor**2 * hidden),
        )

    def processor(
        self, settings: Mapping[str, Any], options: Mapping[str, Any], encode: Encode
    ) -> ImageProcessor:
        for key in options:
            check_choice("Each key", key, ("size", "do_image_splitting"))
        check_flag("do_image_splitting", options.get("do_image_splitting", True))
        if "size" in options:
            size = check_object("size", options["size"])
            for key in size:
                check_choice("Each key of size", key, ["longest_edge"])
            check_int("longest_edge", size.get("longest_edge"), 1, LONGEST_EDGE)
        return _Processor(self, {**settings, **options}, encode)


class _Processor:
    def __init__(self, config: VisionConfig, settings: dict[str, Any], encode: Encode):
        from transformers.models.idefics3 import image_processing_pil_idefics3 as pil

        self._config = config
        self._encode = encode
        self._scaled_shape = pil.get_resize_output_image_size
        self._inner = pil.Idefics3ImageProcessorPil.from_dict(settings)
        if self._inner.max_image_size["longest_edge"] != config.image_size:
            raise ValueError("its max_image_size is not the image_size of the model's config")

    def count(self, width: int, height: int) -> int:
        tiles = math.prod(-(-x // self._config.image_size) for x in self._scaled(width, height))
        return self._config.side**2 * (
            tiles + 1 if tiles > 1 and self._inner.do_image_splitting else 1
        )

    def process(self, image: Image.Image) -> tuple[list[int], list[Tile]]:
        # The processor would resize in the same way, after several copies at full size.
        image = image.resize(self._scaled(*image.size), self._inner.resample)
        result = self._inner(image, do_resize=False, do_pad=False, return_row_col_info=True)
        side = self._config.side
        run = [self._config.image_token_id] * side**2
        ids: list[int] = []
        gap = ""  # Two newlines make one token, so they are encoded together.
        for row in range(result["rows"][0][0]):
            for column in range(result["cols"][0][0]):
                ids += self._encode(f"{gap}{FENCE}<row_{row + 1}_col_{column + 1}>") + run
                gap = ""
            gap = "\n"
        ids += self._encode(f"{2 * gap}{FENCE}<global-img>") + run + self._encode(FENCE)
        return ids, [Tile(self._patches(x), side, side) for x in result["pixel_values"][0]]

    def _scaled(self, width: int, height: int) -> tuple[int, int]:
        if not self._inner.do_resize:
            return width, height
        shape = np.broadcast_to(0, (height, width))
        return self._scaled_shape(shape, self._inner.size["longest_edge"])[::-1]

    def _patches(self, pixels: Float[np.ndarray, "3 S S"]) -> Float[np.ndarray, "N C"]:
        size = self._config.patch_size
        count = self._config.image_size // size
        squares = pixels.reshape(3, count, size, count, size).transpose(1, 3, 0, 2, 4)
        return squares.reshape(count**2, -1)


class SiglipTower(Tower):
    def __init__(
        self,
        config: VisionConfig,
        embed: Linear,
        positions: Matrix,
        blocks: Sequence[VitBlock],
        norm: LayerNorm,
        connector: Linear,
    ):
        self.config = config
        self.embed = embed
        self.positions = nnx.data(positions)
        self.blocks = nnx.List(blocks)
        self.norm = norm
        self.connector = connector

    def encode(self, tile: Tile) -> Float[np.ndarray, "T H"]:
        x = _embed(self.embed, self.positions, tile.patches)
        for block in self.blocks:
            x = block(x)
        return np.asarray(_connect(self.norm, self.connector, x, self.config.side))

    def blank(self) -> Tile:
        size = self.config.patch_size
        shape = ((self.config.image_size // size) ** 2, 3 * size**2)
        return Tile(np.zeros(shape, np.float32), self.config.side, self.config.side)


@jax.jit
def _embed(embed: Linear, positions: Matrix, patches: Array) -> Float[Array, "1 N E"]:
    return embed(patches, residual=positions.rows(jnp.arange(len(patches))))[None]


@partial(jax.jit, static_argnames="side")
def _connect(
    norm: LayerNorm, connector: Linear, x: Float[Array, "1 N E"], side: int
) -> Float[Array, "T H"]:
    """The pixel shuffle joins each square of patches, row by row, into one token."""
    scale = math.isqrt(x.shape[1]) // side
    squares = norm(x).reshape(side, scale, side, -1).swapaxes(1, 2)
    return connector(squares.reshape(side**2, -1))


FAMILY = Family(
    llama.read,
    llama.FAMILY.defaults,
    naming=Naming(
        renamed={
            r"^model\.text_model\.": "model.",
            r"^model\.(?=vision_model\.|connector\.)": VISUAL,
        },
        wrapped={r"^model\.": "model.text_model.", f"^{VISUAL}": "model."},
    ),
    vision=VisionConfig.read,
)

"""What a family that reads images provides."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from PIL import Image

from jspec.checkpoints.builder import Builder
from jspec.layers.vision import Tile, Tower

Encode = Callable[[str], list[int]]


class ImageProcessor(Protocol):
    """Its methods raise a `ValueError` for an image that the model cannot take."""

    def count(self, width: int, height: int) -> int:
        """Return the placeholders that an image of this size takes, or a lower bound."""

    def process(self, image: Image.Image) -> tuple[list[int], list[Tile]]:
        """Return the ids that stand for an image, and a tile for each run of placeholders."""


class Vision(Protocol):
    @property
    def image_token_id(self) -> int: ...

    def build(self, builder: Builder, width: int) -> Tower:
        """Every device gets the whole tower. `width` is the decoder's."""

    def processor(
        self, settings: Mapping[str, Any], options: Mapping[str, Any], encode: Encode
    ) -> ImageProcessor:
        """`settings` come from the checkpoint, and `options` are `mm_processor_kwargs`."""

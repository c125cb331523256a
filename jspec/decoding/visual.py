"""What the images of a prompt change: the embeddings of their tokens, and all later positions."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jspec.layers.vision import Tile


class Picture(NamedTuple):
    """A tile in a prompt, where it takes `rows * columns` tokens from `start`."""

    start: int
    rows: int
    columns: int
    tile: Callable[[], Tile]
    digest: bytes  # of its size and its patches
    mrope: bool = True  # whether its tokens take positions by row and column

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns


class Visual(NamedTuple):
    """Runs of T tokens."""

    embeddings: Float[np.ndarray, "*batch T E"]  # with any side inputs
    in_image: Bool[np.ndarray, "*batch T"]
    positions: Int[np.ndarray, "*batch T+1 3"]  # time, row and column; of the next token too

    def over(self, text: Float[Array, "B T H"]) -> Float[Array, "B T E"]:
        wide = jnp.pad(text, ((0, 0), (0, 0), (0, self.embeddings.shape[-1] - text.shape[-1])))
        return jnp.where(self.in_image[..., None], self.embeddings, wide)


def before_deepstack(
    features: Sequence[Array], taps: Sequence[int], sides: Sequence[Array]
) -> tuple[Array, ...]:
    """Return the taps as they were before an image's features were added to the layers' outputs."""
    pairs = zip(features, taps, strict=True)
    return tuple(x - sides[tap - 1] if 0 < tap <= len(sides) else x for x, tap in pairs)


def position_shift(pictures: Sequence[Picture]) -> int:
    """Return the rotary position less the index, of the text after these images."""
    return sum(max(x.rows, x.columns) - x.rows * x.columns for x in pictures if x.mrope)


class Images(NamedTuple):
    """The pictures of one prompt, with the embeddings of those that are about to be prefilled."""

    pictures: Sequence[Picture]
    embeddings: Mapping[Picture, Float[np.ndarray, "T H"]]

    def fill(self, visual: Visual, start: int) -> None:
        """Correct one run of tokens, which holds plain text from `start`.

        An image's tokens share a time. Text goes on from the largest position so far.
        """
        indices = start + np.arange(len(visual.positions))
        for number, picture in enumerate(self.pictures):
            inside = (picture.start <= indices) & (indices < picture.end)
            offsets = indices[inside] - picture.start
            origin = picture.start
            origin += position_shift(self.pictures[:number])
            if picture.mrope:
                places = [0 * offsets, *np.divmod(offsets, picture.columns)]
                visual.positions[inside] = origin + np.column_stack(places)
            visual.positions[indices >= picture.end] += position_shift([picture])
            if picture in self.embeddings:
                (tokens,) = inside[:-1].nonzero()
                visual.embeddings[tokens] = self.embeddings[picture][offsets[: len(tokens)]]
                visual.in_image[tokens] = True


def plain_text(starts: Int[np.ndarray, "*batch"], size: int, width: int) -> Visual:
    """Return runs of `size` tokens that no image changes."""
    indices = starts[..., None] + np.arange(size + 1)
    return Visual(
        np.zeros((*starts.shape, size, width), np.float32),
        np.zeros((*starts.shape, size), bool),
        np.repeat(indices[..., None], 3, axis=-1).astype(np.int32),
    )

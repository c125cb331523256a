"""What vision towers share."""

from typing import NamedTuple

import numpy as np
from flax import nnx
from jaxtyping import Float


class Tile(NamedTuple):
    """An image, or a part of one, that a tower reads alone. It gives `rows * columns` tokens."""

    patches: Float[np.ndarray, "N C"]
    rows: int
    columns: int


class Tower(nnx.Module):
    def encode(self, tile: Tile) -> Float[np.ndarray, "T H"]:
        raise NotImplementedError

    def blank(self) -> Tile:
        """Return a tile that makes `encode` compile all that it can need."""
        raise NotImplementedError

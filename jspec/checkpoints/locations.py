"""Where each of a checkpoint's tensors lies in the model that was built from it."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jspec.checkpoints.shards import Picks, take

ONE_EXPERT = re.compile(r"\.experts\.0\.(gate|up|down)_proj\.weight$")


class Location(NamedTuple):
    shape: tuple[int, ...]  # as transformers saves it
    # Casts, quantizes and reorders it as the loader did. `None` if the checkpoint quantized it.
    arrange: Callable[[Any], Any] | None
    target: Any  # what holds it: while building, the arrays; then their indices among the leaves
    first_row: int = 0  # within each shard's rows, where projections share a matrix
    picks: Picks | None = None  # along `axis`, if it is split among shards
    axis: int = 0
    offset: float = 0.0  # that was added to it
    expert: int | None = None  # its index in a stack
    transposed: bool = False  # whether transformers holds that stack's matrices so

    def laid_out(self, array: Array) -> Array:
        """Do all that `arrange` does but cast and quantize. An expert's is laid out already."""
        if self.expert is not None:
            return array
        array = array.reshape(len(array), -1) if array.ndim > 2 else array
        array = array.astype(jnp.float32) + self.offset if self.offset else array
        return array if self.picks is None else take(array, self.picks, self.axis)

    def read(self, held: Array) -> Array:
        """Take the tensor out of its expanded target. An expert's comes with all the others'."""
        start = self.first_row
        if self.expert is not None:
            return lax.slice_in_dim(held, start, start + self.shape[0], axis=1)
        if self.picks is None:
            array = held[start : start + self.shape[0]]
        else:
            shards, each = self.picks.shape
            step = held.shape[self.axis] // shards
            places = (np.arange(shards)[:, None] * step + start + np.arange(each)).ravel()
            indices, firsts = np.unique(self.picks, return_index=True)
            array = take(held, places[firsts[indices >= 0]][:, None], self.axis)
        return (array - self.offset if self.offset else array).reshape(self.shape)


Locations = dict[str, Location]  # by the names that `with_common_names` gives


def by_leaf(locations: Locations, model: Any) -> Locations:
    """Replace each target by the indices of its arrays, so that no old weight is kept alive."""
    indices = {id(leaf): index for index, leaf in enumerate(jax.tree.leaves(model))}
    return {
        name: location._replace(target=[indices[id(x)] for x in jax.tree.leaves(location.target)])
        for name, location in locations.items()
    }


def as_parameters(
    locations: Locations, renamed: Mapping[str, str] | None = None
) -> dict[str, list[Location]]:
    """Group locations as transformers' parameters, in which a layer's experts are fused.

    The first pattern of `renamed` that fits a name applies to it.
    """

    def fused(match: re.Match[str]) -> str:
        return ".experts.down_proj" if match[1] == "down" else ".experts.gate_up_proj"

    parameters: dict[str, list[Location]] = {}
    for common, location in locations.items():
        if not location.expert:
            name = ONE_EXPERT.sub(fused, common)
            new = (re.sub(x, y, name) for x, y in (renamed or {}).items() if re.search(x, name))
            parameters.setdefault(next(new, name), []).append(location)
    return parameters

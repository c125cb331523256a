"""Where each of a checkpoint's tensors went in the model that was built from them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax


class Location(NamedTuple):
    shape: tuple[int, ...]  # as transformers saves it
    # Casts, quantizes and reorders it as the loader did. `None` if the checkpoint quantized it.
    arrange: Callable[[Any], Any] | None
    target: Any  # what holds it: while building, the arrays; then their indices among the leaves
    first_row: int = 0  # within each shard's rows, where projections share a matrix
    shards: int = 1  # that its rows are split among
    expert: int | None = None  # its index in a stack


Locations = dict[str, Location]  # by the names that `with_common_names` gives


def by_leaf(locations: Locations, model: Any) -> Locations:
    """Replace each target by the indices of its arrays, so that no old weight is kept alive."""
    indices = {id(leaf): index for index, leaf in enumerate(jax.tree.leaves(model))}
    return {
        name: own._replace(target=[indices[id(x)] for x in jax.tree.leaves(own.target)])
        for name, own in locations.items()
    }

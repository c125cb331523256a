"""Reading and replacing the tensors that a model holds fused, sharded, quantized or packed."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from jspec.checkpoints.locations import Location, Locations
from jspec.checkpoints.tensors import Given
from jspec.loading.placement import Place
from jspec.ops.float16 import cast_weight
from jspec.ops.packed import Packed, is_matrix, pack
from jspec.ops.spliced import Part, spliced

Specs = tuple[PartitionSpec, ...]


class Held:
    """A model as a list of nodes, which are its matrices and its other arrays."""

    def __init__(self, model: Any, specs: Specs, mesh: Mesh | None):
        """`specs` has the sharding of each of the model's leaves."""
        nodes, self._structure = jax.tree.flatten(model, is_matrix)
        sizes = [len(jax.tree.leaves(node)) for node in nodes]
        self._nodes = dict(zip(accumulate(sizes, initial=0), nodes, strict=False))
        self._specs = specs
        self._mesh = mesh

    def read(self, parameters: Mapping[str, Sequence[Location]]) -> Iterator[tuple[str, Array]]:
        """Yield a new array for each, dequantized, with the rows of its locations joined."""

        @lru_cache(1)
        def expanded(first: int) -> Array:
            return _expanded(self._nodes[first], self._specs_of(first), self._mesh)

        for name, locations in parameters.items():
            parts = [x.read(expanded(x.target[0])) for x in locations]
            whole = parts[0] if len(parts) == 1 else jnp.concatenate(parts, axis=1)
            yield name, whole.swapaxes(1, 2) if locations[0].transposed else whole

    def parts(
        self,
        locations: Locations,
        tensors: Mapping[str, Given],
        place: Place,
        convert: Callable[[str, Location, Array], Any],
    ) -> Iterator[tuple[int, tuple[Part, ...]]]:
        """Yield the parts of each node that changes. Experts' tensors are converted as a stack."""
        grouped: dict[int, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        for name in tensors:
            grouped[locations[name].target[0]][locations[name].first_row].append(name)

        def part(first: int, names: list[str]) -> Part:
            location = locations[names[0]]
            given = None
            with place.outside():
                if location.expert is None:
                    array = place.put(tensors[names[0]].view())
                else:
                    count = len(jax.tree.leaves(self._nodes[first])[0])
                    by_number = {locations[name].expert: tensors[name] for name in names}
                    array = _stacked([by_number.get(i) for i in range(count)], place)
                    if len(names) < count:
                        given = place.put(np.array([i in by_number for i in range(count)]))
            return Part(convert(names[0], location, array), given, location.first_row)

        for first, by_row in grouped.items():
            yield first, tuple(part(first, by_row[row]) for row in sorted(by_row))

    def updated(self, locations: Locations, tensors: Mapping[str, Given], place: Place) -> Any:
        """Return a model that shares the unchanged arrays, and none of the caller's."""

        def arranged(name: str, location: Location, array: Array) -> Any:
            assert location.arrange is not None
            if location.expert is None:
                return location.arrange(array)
            dtype = self._nodes[location.target[0]].dtype
            return jax.vmap(location.arrange)(cast_weight(array, dtype, name))

        nodes = dict(self._nodes)
        for first, parts in self.parts(locations, tensors, place, arranged):
            new = _with_parts(nodes[first], parts, self._specs_of(first), self._mesh)
            nodes[first] = jax.tree.map(place.as_loaded, new, nodes[first])
        return jax.tree.unflatten(self._structure, nodes.values())

    def _specs_of(self, first: int) -> Specs:
        return self._specs[first : first + len(jax.tree.leaves(self._nodes[first]))]


def _stacked(tensors: Sequence[Given | None], place: Place) -> Array:
    """Experts that were given as one array stay one. Any that is lacking gets another's values."""
    some = next(x for x in tensors if x is not None)
    rows = some.selection[1:]
    alike = (
        x and x.array is some.array and x.selection == (i, *rows) for i, x in enumerate(tensors)
    )
    if all(alike):
        return place.put(some.array[:, *rows])
    return jnp.stack([place.put((x or some).view()) for x in tensors])


def _on_shards(function: Callable[..., Any], mesh: Mesh | None, inputs: Any, outputs: Any) -> Any:
    if mesh is None:
        return function
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


@partial(jax.jit, static_argnames=("specs", "mesh"))
def _expanded(node: Any, specs: Specs, mesh: Mesh | None) -> Array:
    def expand(node: Any) -> Array:
        return jnp.copy(node.expanded() if is_matrix(node) else node)

    return _on_shards(
        expand, mesh, (jax.tree.unflatten(jax.tree.structure(node), specs),), specs[0]
    )(node)


@partial(jax.jit, static_argnames=("specs", "mesh"))
def _with_parts(node: Any, parts: tuple[Part, ...], specs: Specs, mesh: Mesh | None) -> Any:
    def write(node: Any, parts: tuple[Part, ...]) -> Any:
        leaves, structure = jax.tree.flatten(node.unpacked() if isinstance(node, Packed) else node)
        by_leaf = [[replace(x, values=leaf) for leaf in jax.tree.leaves(x.values)] for x in parts]
        new = jax.tree.unflatten(structure, map(spliced, leaves, zip(*by_leaf, strict=True)))
        return pack(new) if isinstance(node, Packed) else new

    own = jax.tree.unflatten(jax.tree.structure(node), specs)
    return _on_shards(write, mesh, (own, specs[0]), own)(node, parts)

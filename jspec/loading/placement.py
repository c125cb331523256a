"""Moving a caller's arrays to a loaded model, inside `jit` or outside, but not by the host."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jspec.checkpoints.shards import Shards
from jspec.ops.meshes import use_mesh


def is_traced(arrays: Any) -> bool:
    """Inside `jit`, even a constant is put on its device by the trace."""
    return any(
        isinstance(x, Tracer) for x in jax.tree.leaves((arrays, jax.device_put(np.zeros(()))))
    )


class Place:
    """Where a model's arrays are. Under a trace, the caller's `jit` places everything."""

    def __init__(self, mesh: Mesh | None, arrays: Any):
        """The first of the leaves of `arrays` is one of the model's."""
        self._mesh = mesh
        self._like = jax.tree.leaves(arrays)[0]
        self.traced = is_traced(arrays)

    def in_use(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.traced else use_mesh(self._mesh)

    def outside(self) -> AbstractContextManager[Any]:
        """The caller's arrays may lie on another mesh than the model's."""
        return nullcontext() if self.traced or self._mesh is None else jax.set_mesh(None)

    def put(self, array: Any) -> Array:
        if self.traced:
            return jax.numpy.asarray(array)
        if self._mesh is None:
            return jax.device_put(array, self._like.sharding)
        if isinstance(array, np.ndarray):
            return Shards(self._mesh).place(array)
        return jax.device_put(array, NamedSharding(self._mesh, PartitionSpec()))

    def like(self, values: np.ndarray, old: Array) -> Array:
        return self.as_loaded(self.put(values), old)

    def as_loaded(self, array: Array, old: Array) -> Array:
        """Give an array the placement of `old`, since `jit` would compile again for any other."""
        if self.traced:
            return array
        if self._mesh is not None:
            return jax.device_put(array, old.sharding)
        # JAX has no function that frees an array to follow others, short of a copy on the host.
        kind: Any = type(array)
        return kind(array.aval, array.sharding, [array], committed=old.committed)

"""Cutting matrices into shards on the host, and sending each shard straight to its devices.

A shard is a list of row or column indices. If they do not divide evenly among the shards, the index
-1 stands for a padding row or column of zeros.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Int

from jspec.errors import JspecError
from jspec.ops.matrices import Dense, Weight
from jspec.ops.meshes import MODEL

Picks = Int[np.ndarray, "S N"]  # the indices that each shard takes


@dataclass(frozen=True)
class Shards:
    mesh: Mesh | None = None

    @property
    def count(self) -> int:
        return 1 if self.mesh is None else self.mesh.shape[MODEL]

    def even(self, size: int, unit: int = 1) -> Picks:
        """Give each shard a contiguous range of the same length, which is a multiple of `unit`."""
        each = size if self.count == 1 else -(-size // (self.count * unit)) * unit
        picks = np.arange(self.count * each).reshape(self.count, each)
        return np.where(picks < size, picks, -1)

    def heads(self, queries: int, keys: int) -> tuple[Picks, Picks]:
        """Return each shard's query and KV heads. KV heads are replicated if there are too few."""
        group = queries // keys
        copies = max(self.count // keys, 1)
        of_keys = self.even(keys * copies)  # The replicas of a KV head split its query heads.
        each = -(-group // copies)
        members = (of_keys % copies)[..., None] * each + np.arange(each)
        of_queries = (of_keys // copies)[..., None] * group + members
        of_queries[(of_keys < 0)[..., None] | (members >= group)] = -1
        return of_queries.reshape(self.count, -1), np.where(of_keys < 0, -1, of_keys // copies)

    def place(self, tree: Any, axis: int | None = None, rank: int = 2) -> Any:
        """Shard the arrays that have `rank` axes along `axis`, and replicate the others.

        This waits for the transfers, so that the host holds only one matrix at a time.
        """
        if self.mesh is None:
            return jax.block_until_ready(jax.device_put(tree))

        def put(array: Any) -> jax.Array:
            array = np.asarray(array)
            sharding = self._sharding(axis if array.ndim == rank else None)
            return jax.make_array_from_callback(array.shape, sharding, lambda part: array[part])

        return jax.block_until_ready(jax.tree.map(put, tree))

    def stack(self, size: int, read: Callable[[range], Any]) -> Any:
        """Shard a stack of `size` items on axis 0. A process reads only its own devices' items."""
        if self.mesh is None:
            return self.place(read(range(size)))
        sharding = self._sharding(0)
        holders: dict[range, list[jax.Device]] = {}
        for device, (part,) in sharding.addressable_devices_indices_map((size,)).items():  # type: ignore[misc]
            holders.setdefault(range(size)[part], []).append(device)
        pieces = []
        for part, devices in holders.items():
            on_host = read(part)
            pieces += jax.block_until_ready([jax.device_put(on_host, x) for x in devices])

        def whole(*arrays: jax.Array) -> jax.Array:
            shape = (size, *arrays[0].shape[1:])
            return jax.make_array_from_single_device_arrays(shape, sharding, list(arrays))

        return jax.tree.map(whole, *check_alike(pieces))

    def _sharding(self, axis: int | None) -> NamedSharding:
        assert self.mesh is not None
        split = axis is not None and self.count > 1
        return NamedSharding(
            self.mesh, PartitionSpec(*[None] * (axis or 0), MODEL) if split else PartitionSpec()
        )


def check_alike(experts: Sequence[Any]) -> Sequence[Any]:
    if len({jax.tree.structure(expert) for expert in experts}) > 1:
        raise JspecError("The experts of a layer must all be quantized in the same way.")
    return experts


def channels(heads: Picks, dim: int) -> Picks:
    picks = np.where(heads[..., None] < 0, -1, heads[..., None] * dim + np.arange(dim))
    return picks.reshape(len(heads), -1)


def take(array: Any, picks: Picks, axis: int = 0) -> Any:
    if len(picks) == 1:
        return array
    if isinstance(array, jax.Array):
        if np.array_equal(picks.ravel(), np.arange(array.shape[axis])):  # It may stay sharded.
            return array
        past_the_end = np.where(picks < 0, array.shape[axis], picks).ravel()
        return jnp.take(array, past_the_end, axis, mode="fill", fill_value=0)
    taken = np.take(array, picks.ravel(), axis)
    np.moveaxis(taken, axis, 0)[picks.ravel() < 0] = 0
    return taken


def take_rows(matrix: Weight, picks: Picks) -> Weight:
    return jax.tree.map(lambda x: take(x, picks) if x.ndim == 2 else x, matrix)


def take_columns(matrix: Weight, picks: Picks, unit: int) -> Weight:
    """Concatenate the shards' columns. `picks` come in contiguous runs of `unit`.

    The result's `inputs` and `group_size` describe a single shard.
    """
    if isinstance(matrix, Dense) or len(picks) == 1:
        return jax.tree.map(lambda x: take(x, picks, 1), matrix)
    if matrix.order is not None:
        raise JspecError(
            "Weights that are quantized in activation order (desc_act, actorder) cannot be "
            "sharded; use a checkpoint without it."
        )
    packed = matrix.codes.dtype == np.uint8
    inputs = picks.shape[1]
    codes = take(matrix.codes, picks[:, ::2] // 2 if packed else picks, 1)
    if matrix.scales.shape[1] == 1 and matrix.zeros is None:
        size = inputs
        groups = np.zeros((len(picks), 1), int)
    else:  # A quantization group that spans two shards is split into smaller groups.
        size = math.gcd(matrix.group_size, unit) if matrix.scales.shape[1] > 1 else unit
        groups = picks[:, ::size] // matrix.group_size
    scales, zeros = jax.tree.map(lambda x: take(x, groups, 1), (matrix.scales, matrix.zeros))
    return replace(matrix, codes=codes, scales=scales, zeros=zeros, inputs=inputs, group_size=size)


def side_by_side(parts: Sequence[Any], shards: int) -> Any:
    """Join arrays that are split by rows, so that each shard gets its rows of every part."""
    if len(parts) == 1:
        return parts[0]
    joined = np.concatenate([x.reshape(shards, -1, *x.shape[1:]) for x in parts], axis=1)
    return joined.reshape(-1, *joined.shape[2:])

"""Building layers from tensors, which go to their devices one matrix at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import groupby, product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jspec.checkpoints.locations import Location, Locations, by_leaf
from jspec.checkpoints.quantization.scheme import Scheme
from jspec.checkpoints.shards import (
    Picks,
    Shards,
    check_alike,
    side_by_side,
    take,
    take_columns,
    take_rows,
)
from jspec.checkpoints.tensors import Tensors
from jspec.errors import JspecError
from jspec.layers.linear import Linear, Mlp, RMSNorm
from jspec.ops.experts import Stacks
from jspec.ops.float16 import cast_weight
from jspec.ops.matrices import ROTATION_BLOCK, Dense, Matrix, Quantized, Weight
from jspec.ops.parallel import RowSharded


class _OnHost(Shards):
    def place(self, tree: object, axis: int | None = None, rank: int = 2) -> object:
        return tree


class Builder:
    """Over a mesh, each shard gets some of a layer's heads and of its MLP's channels."""

    def __init__(
        self,
        tensors: Tensors,
        dtype: DTypeLike,
        scheme: Scheme | None = None,
        shards: Shards | None = None,
    ):
        self.tensors = tensors
        self.dtype = jnp.dtype(dtype)
        self.scheme = scheme or Scheme()
        self.shards = shards or Shards()
        self.locations: Locations = {}

    def building(self, label: str) -> AbstractContextManager[None]:
        """Show progress, and raise at the end if a tensor was left over."""
        self.scheme.drop_unused_scales(self.tensors)
        return self.tensors.reading(label)

    def has_matrix(self, name: str) -> bool:
        return any(tensor.startswith(f"{name}.") for tensor in self.tensors)

    def table(self, name: str, rows: int, width: int, multiplied: bool = True) -> Matrix:
        """Read a row for each token. A table that is only looked up is not quantized at load."""
        cut = _cutting(take_rows, picks := self.shards.even(rows))
        tables = Builder(self.tensors, self.dtype, self.scheme.for_tables)
        matrix, location = tables._matrix(name, rows, width, width if multiplied else None, cut)
        self.scheme.drop_unused_bias(self.tensors, name, rows)
        placed = self.shards.place(matrix, axis=0)
        self.locations[f"{name}.weight"] = location._replace(target=placed, picks=_split(picks))
        return placed if self.shards.count == 1 else RowSharded(placed, rows)

    def norm(self, name: str, size: int, eps: float, offset: float = 0.0) -> RMSNorm:
        return RMSNorm(self.vectors({f"{name}.weight": size}, offset=offset), eps)

    def filters(self, name: str, count: int, size: int, picks: Picks) -> Array:
        """Read a depthwise convolution as `[count, size]`, in float32."""
        cut = _cutting(take, picks)

        def arrange(array: Any) -> Any:
            return _vector(array[:, 0], cut)

        placed = self.shards.place(arrange(self.tensors.read(name, count, 1, size)), axis=0)
        self.locations[name] = Location((count, 1, size), arrange, placed, picks=_split(picks))
        return placed

    def vectors(
        self, sizes: Mapping[str, int], picks: Sequence[Picks] | None = None, offset: float = 0.0
    ) -> Array:
        """Join the named vectors, in float32. With `picks`, each shard gets those entries."""
        axis, count = (0, self.shards.count) if picks else (None, 1)
        picks = picks or [Shards().even(size) for size in sizes.values()]
        arrangers = [partial(_vector, cut=_cutting(take, taken), offset=offset) for taken in picks]
        parts = [
            f(self.tensors.read(x, n)) for f, (x, n) in zip(arrangers, sizes.items(), strict=True)
        ]
        placed = self.shards.place(side_by_side(parts, count), axis, rank=1)
        first = 0
        for (name, size), arrange, taken in zip(sizes.items(), arrangers, picks, strict=True):
            self.locations[name] = Location(
                (size,), arrange, placed, first, _split(taken), 0, offset
            )
            first += taken.shape[1]
        return placed

    def linear(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        bias: bool = False,
        picks: Mapping[str, Picks] | None = None,
    ) -> Linear:
        """Join the named projections of one input into as few products as their storage allows.

        With `picks`, each shard computes those outputs. Else each computes them all.
        """
        axis, count = (0, self.shards.count) if picks else (None, 1)
        rows = picks or {name: Shards().even(size) for name, size in outputs.items()}
        parts = (
            (name, *self._matrix(name, size, inputs, inputs, _cutting(take_rows, rows[name])))
            for name, size in outputs.items()
        )
        matrices = []
        for _, run in groupby(parts, lambda part: _storage(part[1])):
            names, pieces, locations = zip(*run, strict=True)
            joined = jax.tree.map(lambda *x: side_by_side(x, count), *pieces)
            matrices.append(placed := self.shards.place(joined, axis))
            first = 0
            for name, location in zip(names, locations, strict=True):
                self.locations[f"{name}.weight"] = Location(
                    location.shape, location.arrange, placed, first, _split(rows[name])
                )
                first += rows[name].shape[1]
        return Linear(matrices, self._bias(outputs, bias, picks and list(picks.values())))

    def row_parallel(
        self, name: str, outputs: int, inputs: int, bias: bool, picks: Picks, unit: int
    ) -> Linear:
        """Read a projection whose inputs lie on the shards that `picks` says, in runs of `unit`."""
        # Quantizing at load sees the same runs on any mesh, so that it gives the same weights.
        longest = unit if (np.diff(picks) != 1).any() else picks.shape[1]
        cut = _cutting(partial(take_columns, unit=longest), picks)
        matrix, location = self._matrix(name, outputs, inputs, unit, cut)
        placed = self.shards.place(matrix, axis=1)
        self.locations[f"{name}.weight"] = location._replace(
            target=placed, picks=_split(picks), axis=1
        )
        return Linear([placed], self._bias({name: outputs}, bias), summed=self.shards.count > 1)

    def router(self, name: str, experts: int, inputs: int) -> Weight:
        """Rounding decides which experts run, so a router keeps all the precision it was given."""
        exact = Builder(self.tensors, jnp.float32, self.scheme)
        matrix, location = exact._matrix(name, experts, inputs, None, lambda matrix: matrix)
        placed = self.shards.place(matrix)
        self.locations[f"{name}.weight"] = location._replace(target=placed)
        return placed

    def patch_embedding(self, name: str, shape: tuple[int, ...], bias: bool = False) -> Linear:
        """Read a convolution whose stride is its size, which is a product."""
        dtype = self.dtype

        def flat(kernel: Any) -> Any:
            return cast_weight(kernel.reshape(shape[0], -1), dtype, f"{name}.weight")

        placed = self.shards.place(flat(self.tensors.read(f"{name}.weight", *shape)))
        self.locations[f"{name}.weight"] = Location(shape, flat, placed)
        return Linear([Dense(placed)], self._bias({name: shape[0]}, bias))

    def mlp(self, name: str, hidden: int, inner: int, bias: bool) -> Mlp:
        unit = math.gcd(inner, ROTATION_BLOCK)
        picks = self.shards.even(inner, math.lcm(unit, 2))
        sizes = {f"{name}.{x}_proj": inner for x in ("gate", "up")}
        gate_up = self.linear(sizes, hidden, bias, dict.fromkeys(sizes, picks))
        return Mlp(
            gate_up, self.row_parallel(f"{name}.down_proj", hidden, inner, bias, picks, unit)
        )

    def experts(
        self, name: str, count: int, hidden: int, inner: int, transposed: bool = False
    ) -> Stacks:
        """Each shard gets some of the experts, whole."""
        shards = self.shards
        if count % shards.count:
            raise JspecError(f"{count} experts cannot be shared evenly by {shards.count} devices.")
        inside: Locations = {}  # of one expert's tensors, by the end of their names. All are alike.

        def read_one(number: int) -> Stacks:
            on_host = Builder(self.tensors, self.dtype, self.scheme, _OnHost())
            prefix = f"{name}.{number}"
            mlp: Any = on_host.mlp(prefix, hidden, inner, False)
            expert = Stacks(mlp.gate_up.matrices, mlp.down.matrices)
            for tensor, location in by_leaf(on_host.locations, expert).items():
                inside[tensor.removeprefix(prefix)] = location
            return expert

        def read(numbers: range) -> Stacks:
            return jax.tree.map(lambda *x: np.stack(x), *check_alike(list(map(read_one, numbers))))

        stacks = shards.stack(count, read)
        arrays = jax.tree.leaves(stacks)
        for number, (ending, location) in product(range(count), inside.items()):
            self.locations[f"{name}.{number}{ending}"] = location._replace(
                target=[arrays[index] for index in location.target],
                expert=number,
                transposed=transposed,
            )
        if jax.process_count() > 1:  # Other processes read the rest.
            self.tensors.discard_under(*(f"{name}.{number}." for number in range(count)))
        return stacks

    def expert_vectors(self, name: str, count: int, size: int) -> Array:
        """Read a vector for each expert, in float32. They are shared out as the experts are."""
        arrange = partial(_vector, cut=lambda whole: whole)
        placed = self.shards.place(arrange(self.tensors.read(name, count, size)), axis=0)
        self.locations[name] = Location((count, size), arrange, placed)
        return placed

    def _matrix(
        self, name: str, outputs: int, inputs: int, unit: int | None, cut: Callable[[Any], Weight]
    ) -> tuple[Weight, Location]:
        """Return a weight on the host, cut into its shards, and how to do that on a device.

        With a `unit` it is quantized at load if that was asked, in runs of that many columns.
        """
        scheme = self.scheme if unit else Scheme()
        dtype = self.dtype
        matrix = self.scheme.read(self.tensors, name, outputs, inputs, dtype)
        if isinstance(matrix, Quantized):
            matrix.check_range(name)

        def arrange(array: Array) -> Weight:
            plain = Dense(cast_weight(array, dtype, f"{name}.weight"))
            return cut(scheme.quantize(plain, unit or inputs))

        location = Location((outputs, inputs), arrange if isinstance(matrix, Dense) else None, None)
        return cut(scheme.finish(matrix, unit or inputs)), location

    def _bias(self, outputs: Mapping[str, int], wanted: bool, picks: Any = None) -> Array | None:
        if wanted:
            return self.vectors({f"{name}.bias": size for name, size in outputs.items()}, picks)
        for name, size in outputs.items():
            self.scheme.drop_unused_bias(self.tensors, name, size)
        return None


def _split(picks: Picks) -> Picks | None:
    return None if len(picks) == 1 else picks


def _cutting(cut: Callable[[Any, Picks], Any], picks: Picks) -> Callable[[Any], Any]:
    """A location keeps this function. For one shard it need not keep the picks too."""
    return (lambda whole: whole) if len(picks) == 1 else lambda whole: cut(whole, picks)


def _vector(array: Any, cut: Callable[[Any], Any], offset: float = 0.0) -> Any:
    array = array.astype(np.float32)
    return cut(array + offset if offset else array)  # Adding 0 would lose the sign of a zero.


def _storage(matrix: Weight) -> object:
    """Return a value that is equal for matrices whose rows can be stacked."""
    if isinstance(matrix, Quantized) and matrix.order is not None:
        return object()
    leaves, structure = jax.tree.flatten(matrix)
    return structure, [(x.dtype, x.shape[1:]) for x in leaves]

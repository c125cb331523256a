"""Running layers of one structure as a loop, so that their code is compiled once.

A `scan` over stacked weights would copy each matrix before multiplying by it. Here the weights stay
where they are, and only the products are in branches that the loop's index chooses among.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jspec.ops import kernels
from jspec.ops.kernels import Op
from jspec.ops.matrices import Dense, Quantized
from jspec.ops.packed import holds_packed
from jspec.ops.products import as_batch
from pallas_kernels.products import Rows

Layer = TypeVar("Layer")


@dataclass(frozen=True)
class _OneOf:
    """Stands for the matrix, or the mixture of experts, of the layer that `index` names."""

    options: Sequence[Any]
    index: Int[Array, ""]

    @property
    def dtype(self) -> jnp.dtype:
        return self.options[0].dtype

    def project(self, x: Float[Array, "*batch I"]) -> Float[Array, "*batch O"]:
        branches = [partial(_multiply, matrix) for matrix in self.options]
        return as_batch(lax.switch(self.index, branches, self.options[0].prepare(x)), x)

    def __call__(self, x: Float[Array, "*batch H"]) -> Float[Array, "*batch H"]:
        return lax.switch(self.index, [mixture.__call__ for mixture in self.options], x)


@jax.jit  # All the branches then share one trace.
def _multiply(matrix: Dense | Quantized, rows: Rows) -> Float[Array, "N O"]:
    return matrix.multiply(rows)


def _is_large(node: object) -> bool:
    return isinstance(node, Dense | Quantized) or hasattr(node, "too_large_to_stack")


@Op
def loops(layers: Sequence[Any]) -> list[range]:
    """Group the layers that run as one loop. A GPU would wait for the host at each branch."""
    return [range(index, index + 1) for index in range(len(layers))]


loops.on("gradients")(loops.xla)


@loops.on("cpu")
def _(layers: Sequence[Any]) -> list[range]:
    if holds_packed(layers):  # A call of a kernel leaves XLA nothing to compile.
        return NotImplemented

    def structure(index: int) -> object:
        leaves, tree = jax.tree.flatten(layers[index])
        return tree, [(x.shape, x.dtype) for x in leaves]

    runs = (list(run) for _, run in groupby(range(len(layers)), structure))
    return [range(run[0], run[-1] + 1) for run in runs]


@Op
def run_layer(layer: Callable[..., Any], *inputs: Any) -> Any:
    return layer(*inputs)


@run_layer.on("gradients")
def _(layer: Callable[..., Any], *inputs: Any) -> Any:
    """A layer's inputs are kept, and the backward pass computes the rest again."""
    return (layer if kernels.current().keeps_activations else jax.checkpoint(layer))(*inputs)


def by_index(layers: Sequence[Layer]) -> Callable[[Int[Array, ""]], Layer]:
    """Return a function from a traced index to that layer. Call this outside the loop."""
    parts, trees = zip(*(jax.tree.flatten(x, is_leaf=_is_large) for x in layers), strict=True)
    columns = [x if _is_large(x[0]) else jnp.stack(x) for x in zip(*parts, strict=True)]
    return lambda index: trees[0].unflatten(
        [_OneOf(x, index) if isinstance(x, tuple) else x[index] for x in columns]
    )

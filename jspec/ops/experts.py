"""Mixing the experts that tokens chose, without reading the others."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jspec.cpu.calls import Transform
from jspec.ops.kernels import Op
from jspec.ops.matrices import Groups, Weight
from jspec.ops.packed import holds_packed
from jspec.ops.products import lookup, on_cpu
from jspec.ops.rows import linear, swiglu

TILE = 32  # the most tokens in one product of the CPU's loop
MOST_COMPARED = 8192  # choices that are sorted by comparing all pairs, which takes fewer launches


class Stacks(NamedTuple):
    """The MLPs of one shard's experts. Each array has a leading axis over them."""

    gate_up: tuple[Weight, ...]
    down: tuple[Weight, ...]


class Routing(NamedTuple):
    chosen: Int[Array, "M K"]
    weights: Float[Array, "M K"]
    local: Int[Array, " E"]  # the numbers of this shard's experts


@Op
def mix_experts(
    stacks: Stacks, tokens: Float[Array, "M H"], routing: Routing, count: int
) -> Float[Array, "M H"]:
    """Each projection is one grouped product. `count` is that of the experts on all shards."""
    chosen, weights, local = routing
    choices = chosen.ravel()
    groups = Groups((choices == local[:, None]).sum(1), most=len(tokens))

    def project(matrices: tuple[Weight, ...], rows: Array) -> Array:
        return jnp.concatenate([x.project_groups(rows, groups) for x in matrices], axis=-1)

    # Choices of other shards' experts are sorted to the end, where the products are zero.
    order, places = _sorted((choices - local[0]) % count)
    rows = tokens[order // chosen.shape[1]]
    outputs = project(stacks.down, swiglu(project(stacks.gate_up, rows)))
    # A gather sums in the same order on every run, which a scatter on GPU does not.
    return (outputs[places.reshape(chosen.shape)] * weights[..., None]).sum(1)


@mix_experts.on("cpu")
def _(
    stacks: Stacks, tokens: Float[Array, "M H"], routing: Routing, count: int
) -> Float[Array, "M H"]:
    """XLA is faster there with a loop that takes one expert at a time."""
    if holds_packed(stacks):
        return NotImplemented
    chosen, weights, local = routing
    size = min(len(tokens), TILE)
    # Sort the choices by expert, and cut each expert's run into tiles.
    order = jnp.argsort(chosen.ravel())
    starts = (chosen.ravel() < local[:, None]).sum(1)
    counts = (chosen.ravel() == local[:, None]).sum(1)
    tiles = -(-counts // size)
    ends = jnp.cumsum(tiles)

    def add_tile(tile: Array, total: Array) -> Array:
        index = (ends <= tile).sum()
        places = (tile - ends[index] + tiles[index]) * size + jnp.arange(size)
        choices = jnp.take(order, starts[index] + places, mode="clip")
        rows = choices // chosen.shape[1]
        gate_up, down = jax.tree.map(lambda stack: lookup(stack, index), stacks)
        inner = linear(gate_up, tokens[rows], Transform(), None)
        outputs = linear(down, inner, Transform(gated=True), None) * weights.ravel()[choices, None]
        rows = jnp.where(places < counts[index], rows, len(tokens))
        return total.at[rows].add(outputs, mode="drop")

    return lax.fori_loop(0, ends[-1], add_tile, jnp.zeros_like(tokens))


def _sorted(keys: Int[Array, " M"]) -> tuple[Int[Array, " M"], Int[Array, " M"]]:
    """Return the stable order of the keys, and the place that each has in it."""
    indices = jnp.arange(len(keys))
    if on_cpu() or len(keys) > MOST_COMPARED:
        order = jnp.argsort(keys)
        return order, jnp.zeros_like(order).at[order].set(indices, unique_indices=True)
    distinct = keys * len(keys) + indices
    places = (distinct < distinct[:, None]).sum(1)
    return ((places == indices[:, None]) * indices).sum(1), places

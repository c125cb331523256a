"""Mixing the experts that tokens chose, without reading the others."""

from collections.abc import Callable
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
from jspec.ops.spliced import is_spliced

TILE = 32  # the most tokens in one product of the CPU's loop
MOST_COMPARED = 8192  # choices that are sorted by comparing all pairs, which takes fewer launches

Activation = Callable[[Array], Array]  # from the gate and the values, to what `down` reads


class Stacks(NamedTuple):
    """The MLPs of one shard's experts. Each array has a leading axis over them."""

    gate_up: tuple[Weight, ...]
    down: tuple[Weight, ...]
    biases: tuple[Float[Array, "E 2*I"], Float[Array, "E H"]] | None = None

    def apply(
        self,
        rows: Float[Array, "M H"],
        activation: Activation,
        project: Callable[[tuple[Weight, ...], Array], Array],
        experts: Int[Array, "*M"],
    ) -> Float[Array, "M H"]:
        """Run the MLPs. `experts` has each row's, and one past the last has no bias."""

        def biased(y: Array, which: int) -> Array:
            if self.biases is None:
                return y
            return y + jnp.take(self.biases[which], experts, axis=0, mode="fill", fill_value=0)

        return biased(project(self.down, activation(biased(project(self.gate_up, rows), 0))), 1)


class Routing(NamedTuple):
    chosen: Int[Array, "M K"]
    weights: Float[Array, "M K"]
    local: Int[Array, " E"]  # the numbers of this shard's experts


@Op
def mix_experts(
    stacks: Stacks,
    tokens: Float[Array, "M H"],
    routing: Routing,
    count: int,
    activation: Activation = swiglu,
) -> Float[Array, "M H"]:
    """Each projection is one grouped product. `count` is that of the experts on all shards."""
    chosen, weights, local = routing
    choices = chosen.ravel()
    groups = Groups((choices == local[:, None]).sum(1), most=len(tokens))

    def project(matrices: tuple[Weight, ...], rows: Array) -> Array:
        return jnp.concatenate([x.project_groups(rows, groups) for x in matrices], axis=-1)

    # Choices of other shards' experts are sorted to the end, where the products are zero.
    order, places = _sorted(experts := (choices - local[0]) % count)
    rows = tokens[order // chosen.shape[1]]
    outputs = stacks.apply(rows, activation, project, experts[order])
    # A gather sums in the same order on every run, which a scatter on GPU does not.
    return (outputs[places.reshape(chosen.shape)] * weights[..., None]).sum(1)


@mix_experts.on("cpu")
def _(
    stacks: Stacks,
    tokens: Float[Array, "M H"],
    routing: Routing,
    count: int,
    activation: Activation = swiglu,
) -> Float[Array, "M H"]:
    """XLA is faster there with a loop that takes one expert at a time."""
    if holds_packed(stacks):
        return NotImplemented
    tiles, run_tile = _tiles(stacks, tokens, routing, min(len(tokens), TILE), activation)

    def add_tile(tile: Array, total: Array) -> Array:
        rows, outputs = run_tile(tile)
        return total.at[rows].add(outputs, mode="drop")

    return lax.fori_loop(0, tiles, add_tile, jnp.zeros_like(tokens))


@mix_experts.on("gradients")
def _(
    stacks: Stacks,
    tokens: Float[Array, "M H"],
    routing: Routing,
    count: int,
    activation: Activation = swiglu,
) -> Float[Array, "M H"]:
    """A loop of unknown length has no gradient, so this runs as many tiles as there can be."""
    choices = routing.chosen.size
    size = max(choices // count, 1)
    whole = jax.tree.map(lambda x: x.whole() if is_spliced(x) else x, stacks, is_leaf=is_spliced)
    _, run_tile = _tiles(whole, tokens, routing, size, activation)
    most = min(choices, len(routing.local) + choices // size)
    rows, outputs = jax.vmap(run_tile)(jnp.arange(most))
    return jnp.zeros_like(tokens).at[rows].add(outputs, mode="drop")


def _tiles(
    stacks: Stacks, tokens: Float[Array, "M H"], routing: Routing, size: int, activation: Activation
) -> tuple[Int[Array, ""], Callable[[Array], tuple[Int[Array, " S"], Float[Array, "S H"]]]]:
    """Sort the choices by expert, and cut each expert's run into tiles of `size`.

    Return their count, and a function that runs one. Its padding gets a row past the last.
    """
    chosen, weights, local = routing
    order = jnp.argsort(chosen.ravel())
    starts = (chosen.ravel() < local[:, None]).sum(1)
    counts = (chosen.ravel() == local[:, None]).sum(1)
    tiles = -(-counts // size)
    ends = jnp.cumsum(tiles)

    def run_tile(tile: Array) -> tuple[Array, Array]:
        index = (ends[:-1] <= tile).sum()
        places = (tile - ends[index] + tiles[index]) * size + jnp.arange(size)
        choices = jnp.take(order, starts[index] + places, mode="clip")
        rows = choices // chosen.shape[1]

        def project(matrices: tuple[Weight, ...], x: Array) -> Array:
            own = jax.tree.map(lambda stack: lookup(stack, index), matrices)
            return linear(own, x, Transform(), None)

        outputs = stacks.apply(tokens[rows], activation, project, index)
        outputs *= weights.ravel()[choices, None]
        return jnp.where(places < counts[index], rows, len(tokens)), outputs

    return ends[-1], run_tile


def _sorted(keys: Int[Array, " M"]) -> tuple[Int[Array, " M"], Int[Array, " M"]]:
    """Return the stable order of the keys, and the place that each has in it."""
    indices = jnp.arange(len(keys))
    if on_cpu() or len(keys) > MOST_COMPARED:
        order = jnp.argsort(keys)
        return order, jnp.zeros_like(order).at[order].set(indices, unique_indices=True)
    distinct = keys * len(keys) + indices
    places = (distinct < distinct[:, None]).sum(1)
    return ((places == indices[:, None]) * indices).sum(1), places

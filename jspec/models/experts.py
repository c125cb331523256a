"""A mixture of experts that reads only the experts that its tokens chose."""

from typing import cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Float, Int

from jspec.models.config import ExpertsConfig
from jspec.models.layers import Linear, Mlp, RMSNorm, swiglu
from jspec.models.matrices import Groups, Matrix, Weight
from jspec.models.meshes import MODEL
from jspec.models.packed import Packed, is_matrix
from jspec.models.parallel import summed
from jspec.models.products import lookup, on_cpu

TILE = 32  # the most tokens in one product of the CPU's loop
MOST_COMPARED = 8192  # choices that are sorted by comparing all pairs, which takes fewer launches


class SharedExpert(nnx.Module):
    def __init__(self, gate: Matrix, mlp: Mlp):
        self.gate = nnx.data(gate)
        self.mlp = mlp

    def __call__(self, tokens: Float[Array, "M H"]) -> Float[Array, "M H"]:
        return jax.nn.sigmoid(self.gate.project(tokens)) * self.mlp(tokens)


class Experts(nnx.Module):
    """A norm and the mixture, with the residual connection around them.

    Each projection is one grouped product over all the chosen experts. XLA on a CPU is faster with
    a loop that takes one expert at a time.
    """

    def __init__(
        self,
        config: ExpertsConfig,
        norm: RMSNorm,
        router: Matrix,
        selection_bias: Float[Array, " E"] | None,
        experts: Mlp,
        sharded: bool,
        shared: SharedExpert | None = None,
    ):
        """Each array of `experts` has a leading axis, over the experts of this shard."""
        self.config = config
        self.norm = norm
        self.router = nnx.data(router)
        self.selection_bias = nnx.data(selection_bias)
        self.experts = experts
        self.sharded = sharded
        self.shared = shared

    def __call__(self, x: Float[Array, "*batch H"]) -> Float[Array, "*batch H"]:
        tokens = self.norm(x).reshape(-1, x.shape[-1])
        packed = any(isinstance(x, Packed) for x in jax.tree.leaves(self.experts, is_matrix))
        mix = self._mix_in_a_loop if on_cpu() and not packed else self._mix_grouped
        mixed = summed(mix(tokens, *self._route(tokens)), self.sharded)
        mixed = mixed if self.shared is None else mixed + self.shared(tokens)
        return x + mixed.reshape(x.shape)

    def _route(self, tokens: Float[Array, "M H"]) -> tuple[Int[Array, "M K"], Float[Array, "M K"]]:
        logits = self.router.project(tokens)
        scores = jax.nn.sigmoid(logits) if self.config.sigmoid else jax.nn.softmax(logits)
        ranked = scores if self.selection_bias is None else scores + self.selection_bias
        _, chosen = lax.top_k(ranked, self.config.active)
        weights = jnp.take_along_axis(scores, chosen, axis=-1)
        return chosen, weights / weights.sum(-1, keepdims=True) if self.config.normed else weights

    def _own(self) -> Int[Array, " E"]:
        """Return the numbers of this shard's experts."""
        held = len(jax.tree.leaves(self.experts)[0])
        return jnp.arange(held) + (lax.axis_index(MODEL) * held if self.sharded else 0)

    def _mix_grouped(
        self, tokens: Float[Array, "M H"], chosen: Int[Array, "M K"], weights: Float[Array, "M K"]
    ) -> Float[Array, "M H"]:
        own, choices = self._own(), chosen.ravel()
        groups = Groups((choices == own[:, None]).sum(1), most=len(tokens))
        # Choices of other shards' experts are sorted to the end, where the products are zero.
        order, places = _sorted((choices - own[0]) % self.config.count)
        rows = tokens[order // self.config.active]
        inner = swiglu(_project_groups(self.experts.gate_up, rows, groups))
        outputs = _project_groups(self.experts.down, inner, groups)
        # A gather sums in the same order on every run, which a scatter on GPU does not.
        return (outputs[places.reshape(chosen.shape)] * weights[..., None]).sum(1)

    def _mix_in_a_loop(
        self, tokens: Float[Array, "M H"], chosen: Int[Array, "M K"], weights: Float[Array, "M K"]
    ) -> Float[Array, "M H"]:
        own, size = self._own(), min(len(tokens), TILE)
        # Sort the choices by expert, and cut each expert's run into tiles.
        order = jnp.argsort(chosen.ravel())
        starts = (chosen.ravel() < own[:, None]).sum(1)
        counts = (chosen.ravel() == own[:, None]).sum(1)
        tiles = -(-counts // size)
        ends = jnp.cumsum(tiles)

        def add_tile(tile: Array, total: Array) -> Array:
            index = (ends <= tile).sum()
            places = (tile - ends[index] + tiles[index]) * size + jnp.arange(size)
            choices = jnp.take(order, starts[index] + places, mode="clip")
            rows = choices // self.config.active
            expert = jax.tree.map(lambda stack: lookup(stack, index), self.experts)
            outputs = expert(tokens[rows]) * weights.ravel()[choices, None]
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


def _project_groups(stack: Linear, rows: Float[Array, "M I"], groups: Groups) -> Array:
    assert stack.bias is None and not stack.summed, "An expert is whole, and has no biases."
    matrices = cast(tuple[Weight, ...], stack.matrices)
    return jnp.concatenate([matrix.project_groups(rows, groups) for matrix in matrices], axis=-1)

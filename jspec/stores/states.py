"""The states of recurrent layers, which a length cannot roll back as it does a cache of keys.

Verification only reads a state, and notes what each token would add to it. The accepted tokens are
then replayed onto it, so no state is kept for each draft.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jspec.errors import JspecError
from jspec.ops import buffers
from jspec.stores.base import NO_SLOT, Accepted, Placement, Store

CHUNK = 64  # tokens


class Update(NamedTuple):
    """What each token of a block adds to a layer's state."""

    keys: Float[Array, "B N T K"]
    values: Float[Array, "B N T V"]
    decays: Float[Array, "B N T"]  # the log of what remains of the state, since the block's start
    inputs: Float[Array, "B T C"]  # of the convolution


class LayerState(NamedTuple):
    matrix: Float[Array, "B N K V"]
    inputs: Float[Array, "B W C"]  # the convolution's last ones

    def after(self, update: Update, count: Int[Array, " B"]) -> "LayerState":
        """Replay each row's first `count` tokens."""
        decays = jnp.pad(update.decays, ((0, 0), (0, 0), (1, 0)))
        last = jnp.take_along_axis(decays, count[:, None, None], axis=2)
        kept = jnp.arange(update.decays.shape[2]) < count[:, None, None]
        keys = update.keys * jnp.where(kept, jnp.exp(last - update.decays), 0)[..., None]
        added = jnp.matmul(keys.mT, update.values, precision="highest")
        inputs = jnp.concatenate([self.inputs, update.inputs], axis=1)
        return LayerState(
            jnp.exp(last)[..., None] * self.matrix + added,
            buffers.read(inputs, buffers.span(count, self.inputs.shape[1])),
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StatePool(Store):
    """S slots, each with the states of L layers, in float32."""

    paged: ClassVar[bool] = False

    matrices: Float[Array, "S L N K V"]
    inputs: Float[Array, "S L W C"]

    def read(self, slots: Int[Array, " B"], layer: Int[Array, ""]) -> LayerState:
        parts = (self.matrices, self.inputs)
        return LayerState(*(x.at[slots, layer].get(mode="fill", fill_value=0) for x in parts))

    def written(
        self, slots: Int[Array, " B"], layer: Int[Array, ""], state: LayerState
    ) -> "StatePool":
        pairs = zip((self.matrices, self.inputs), state, strict=True)
        return StatePool(*(x.at[slots, layer].set(new, mode="drop") for x, new in pairs))

    def committed(
        self, at: Placement, pending: Sequence[Update], accepted: Accepted
    ) -> "StatePool":
        assert at.slots is not None
        slots = at.slots

        def advance(pool: StatePool, of_layer: tuple[Array, Update]) -> tuple[StatePool, None]:
            layer, update = of_layer
            state = pool.read(slots, layer).after(update, accepted.length)
            return pool.written(slots, layer, state), None

        stacked = jax.tree.map(lambda *x: jnp.stack(x), *pending)
        return lax.scan(advance, self, (jnp.arange(len(pending)), stacked))[0]

    def run(
        self,
        at: Placement,
        layer: Int[Array, ""],
        recur: Callable[[LayerState, Any], tuple[Array, Update]],
        inputs: Any,
    ) -> tuple[Float[Array, "B T N V"], "StatePool", Update | None]:
        """Rows that write run in order, since they may be consecutive parts of one prompt."""
        if at.visible.mask is not None:
            raise JspecError("Recurrent layers can verify a chain of drafts, not a tree.")
        sources = jnp.full(len(at.positions), NO_SLOT) if at.slots is None else at.slots
        if not at.writes:
            outputs, update = recur(self.read(sources, layer), inputs)
            return outputs, self, update

        def run_row(pool: StatePool, row: Any) -> tuple[StatePool, Array]:
            source, writes, row_inputs = jax.tree.map(lambda x: x[None], row)
            outputs, update = recur(before := pool.read(source, layer), row_inputs)
            # Without the barrier XLA fuses the read into the writes, and so copies the whole pool.
            after = lax.optimization_barrier([before.after(update, x.counts) for x in writes])
            for write, state in zip(writes, after, strict=True):
                pool = pool.written(write.slots, layer, state)
            return pool, outputs[0]

        pool, outputs = lax.scan(run_row, self, (sources, at.writes, inputs))
        return outputs, pool, None


@jax.tree_util.register_static
@dataclass(frozen=True)
class NoStates:
    """Runs whole rows from the empty state, a chunk at a time."""

    shapes: tuple[tuple[int, ...], ...]

    def run(
        self,
        at: Placement,
        layer: Int[Array, ""],
        recur: Callable[[LayerState, Any], tuple[Array, Update]],
        inputs: Any,
    ) -> tuple[Float[Array, "B T N V"], "NoStates", None]:
        rows, count = at.cache_indices.shape

        def in_chunks(x: Float[Array, "B T C"]) -> Array:
            padded = jnp.pad(x, ((0, 0), (0, -count % CHUNK), (0, 0)))
            return padded.reshape(rows, -1, CHUNK, x.shape[2]).swapaxes(0, 1)

        def step(state: LayerState, chunk: Any) -> tuple[LayerState, Array]:
            outputs, update = recur(state, chunk)
            return state.after(update, jnp.full(rows, CHUNK)), outputs

        empty = LayerState(*(jnp.zeros((rows, *x), jnp.float32) for x in self.shapes))
        _, outputs = lax.scan(step, empty, jax.tree.map(in_chunks, inputs))
        return lax.collapse(outputs.swapaxes(0, 1), 1, 3)[:, :count], self, None


@dataclass(frozen=True)
class StateLayout:
    paged: ClassVar[bool] = False
    slides: ClassVar[bool] = False

    matrix: tuple[int, int, int]
    inputs: tuple[int, int]

    def empty(self, layers: int, pages: int, slots: int, dtype: DTypeLike) -> StatePool:
        shapes = (self.matrix, self.inputs)
        return StatePool(*(jnp.zeros((slots, layers, *x), jnp.float32) for x in shapes))

    def unstored(self, dtype: DTypeLike) -> NoStates:
        return NoStates((self.matrix, self.inputs))

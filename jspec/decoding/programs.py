"""The compiled functions. Over a mesh, each runs whole inside one `shard_map`.

So the Pallas kernels see plain arrays, and the only collectives are those that the models call.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Bool, Int

from jspec.decoding.logits import Logprobs
from jspec.decoding.prefill import Visual, catch_up, prefill_chunk
from jspec.decoding.round import Emitted, run_rounds
from jspec.decoding.state import FAILED, STOPPED, Models, Plan, State, empty_state, is_cache
from jspec.models.parallel import DATA, MODEL

EVERYWHERE = PartitionSpec()


@dataclass(frozen=True)
class Layout:
    """The models without their arrays. Flattening them for each call would cost milliseconds."""

    structure: Any
    mesh: Mesh | None
    specs: tuple[PartitionSpec, ...]

    @classmethod
    def of(cls, models: Models) -> tuple["Layout", tuple[Array, ...]]:
        leaves, structure = jax.tree.flatten(models)
        shardings = [x.sharding if isinstance(x.sharding, NamedSharding) else None for x in leaves]
        specs = tuple(x.spec if x else EVERYWHERE for x in shardings)
        return cls(structure, models.verifier.mesh, specs), tuple(leaves)

    @property
    def data_shards(self) -> int:
        return 1 if self.mesh is None else self.mesh.shape[DATA]

    def state_specs(self, state: Any, batch: bool) -> Any:
        """Caches are split by heads. A batch's rows are split too, but a lone row is copied."""
        rows = DATA if batch and self.data_shards > 1 else None
        return jax.tree.map(
            lambda x: PartitionSpec(rows, MODEL) if is_cache(x) else PartitionSpec(rows),
            state,
            is_leaf=is_cache,
        )

    def shard(self) -> Int[Array, ""]:
        """Slot `s` is row `s // data_shards` of shard `s % data_shards`."""
        return lax.axis_index(DATA) if self.data_shards > 1 else jnp.int32(0)

    def spread(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
        if self.mesh is None:
            return function
        # `jit` keeps constants inside. As an input of `shard_map`, an empty one crashes jax 0.11.2.
        return jax.shard_map(
            jax.jit(function), mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )

    def update(
        self,
        step: Callable[..., tuple[State, Any]],
        batch: bool,
        leaves: Any,
        state: State,
        *rest: Any,
    ) -> tuple[State, Any]:
        """Run `step(models, state, *rest)`, whose second result is the same on every device."""
        specs = self.state_specs(state, batch)
        return self.spread(
            lambda leaves, *others: step(self.structure.unflatten(leaves), *others),
            (self.specs, specs, *[EVERYWHERE] * len(rest)),
            (specs, EVERYWHERE),
        )(leaves, state, *rest)


class Progress(NamedTuple):
    """What some rounds did, by slot."""

    added: Int[Array, " B"]
    status: Int[Array, " B"]
    active: Bool[Array, " B"]
    drafter_gave_nan: Bool[Array, " B"]
    emitted: Emitted


@partial(jax.jit, static_argnames=("layout", "rows", "capacity"))
def empty(layout: Layout, leaves: tuple[Array, ...], rows: int, capacity: int) -> State:
    """Return one row, or a batch that the data shards divide."""
    models = layout.structure.unflatten(leaves)
    make = partial(empty_state, models, max(rows // layout.data_shards, 1), capacity)
    return layout.spread(make, (), layout.state_specs(jax.eval_shape(make), rows > 1))()


@partial(jax.jit, static_argnames="layout", donate_argnames="row", keep_unused=True)
def begin(layout: Layout, row: State, fields: dict[str, Any]) -> State:
    """Clear a row in its own memory, and give it a request's fields."""

    def clear(row: State, fields: dict[str, Any]) -> State:
        return jax.tree.map(jnp.zeros_like, row)._replace(**fields)

    specs = layout.state_specs(row, False)
    return layout.spread(clear, (specs, EVERYWHERE), specs)(row, fields)


@partial(jax.jit, static_argnames=("layout", "size"), donate_argnames="row")
def prefill(
    layout: Layout,
    leaves: tuple[Array, ...],
    row: State,
    start: Array,
    visual: Visual | None,
    size: int,
) -> tuple[State, Logprobs]:
    return layout.update(partial(prefill_chunk, size=size), False, leaves, row, start, visual)


@partial(jax.jit, static_argnames=("layout", "plan"), donate_argnames="state")
def rounds(
    layout: Layout,
    leaves: tuple[Array, ...],
    state: State,
    wanted: Bool[Array, " R"],
    count: Array,
    plan: Plan,
) -> tuple[State, tuple[Progress, Array]]:
    """Advance those of the first R slots that are `wanted`. Also return how many rounds ran."""
    shards = layout.data_shards

    def by_slot(own: Array) -> Array:
        return lax.collapse(lax.all_gather(own, DATA, axis=1), 0, 2) if shards > 1 else own

    def step(models: Models, state: State, wanted: Array, count: Array) -> tuple[State, Any]:
        before = state.first(len(wanted) // shards)
        wanted = wanted.reshape(-1, shards)[:, layout.shard()]
        before = before._replace(status=jnp.where(wanted, before.status, STOPPED))
        after, emitted, done = run_rounds(models, before, count, plan)
        # The model's own NaN reaches the drafter too, and is not its fault.
        nan = (after.status != FAILED) & models.drafter.gave_nan(after.drafter)
        progress = Progress(after.length - before.length, after.status, after.active, nan, emitted)
        return state.with_first(after), (jax.tree.map(by_slot, progress), by_slot(done[None]).max())

    return layout.update(step, True, leaves, state, wanted, count)


@partial(jax.jit, static_argnames=("layout", "rows"), donate_argnames="state")
def caught_up(layout: Layout, leaves: tuple[Array, ...], state: State, rows: int) -> State:
    def step(models: Models, state: State) -> tuple[State, None]:
        return state.with_first(catch_up(models, state.first(rows // layout.data_shards))), None

    return layout.update(step, True, leaves, state)[0]


@partial(jax.jit, static_argnames="layout", donate_argnames="state")
def insert(layout: Layout, state: State, row: State | None, slot: Array, source: Array) -> State:
    """Fill a slot from `row`, or else from the slot `source` of the same shard."""
    shards = layout.data_shards

    def put(state: State, row: State | None, slot: Array, source: Array) -> State:
        index = jnp.where(slot % shards == layout.shard(), slot // shards, len(state.length))
        new = jax.tree.map(lambda x: x[source // shards], state if row is None else row)
        return jax.tree.map(lambda old, x: old.at[index].set(x, mode="drop"), state, new)

    specs = layout.state_specs(state, True)
    inputs = (specs, layout.state_specs(row, False), EVERYWHERE, EVERYWHERE)
    return layout.spread(put, inputs, specs)(state, row, slot, source)


@partial(jax.jit, static_argnames=("layout", "function"))
def call(
    layout: Layout, leaves: tuple[Array, ...], function: Callable[..., Any], *rest: Any
) -> Any:
    """Return `function(models, *rest)`, which must be the same on every device."""
    return layout.spread(
        lambda leaves, *others: function(layout.structure.unflatten(leaves), *others),
        (layout.specs, *[EVERYWHERE] * len(rest)),
        EVERYWHERE,
    )(leaves, *rest)

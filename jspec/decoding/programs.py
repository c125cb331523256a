"""The compiled functions. Over a mesh, each runs whole inside one `shard_map`.

So the Pallas kernels see plain arrays, and the only collectives are those that the models call.
Each shard of the axis "data" has slots and pages of its own. What the host gives or gets has a
leading axis over those D shards.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Bool, Int

from jspec.decoding import guided
from jspec.decoding.drafting import NO_HINTS, Hints
from jspec.decoding.logits import Logprobs
from jspec.decoding.prefill import Reuse, catch_up, prefill_chunk
from jspec.decoding.round import Emitted, run_rounds
from jspec.decoding.state import (
    BACKLOG,
    FAILED,
    STOPPED,
    Backlog,
    Models,
    Plan,
    State,
    cleared,
    empty_state,
    put_rows,
    take_rows,
)
from jspec.decoding.visual import Visual
from jspec.drafters.tree import Tree
from jspec.ops.buffers import when
from jspec.ops.meshes import DATA, MODEL
from jspec.stores.base import is_store
from jspec.stores.pages import with_window_tables

GPU_OPTIONS = {
    # This pass counts the page pool several times, and then repeats products to save memory.
    "xla_disable_hlo_passes": "rematerialization",
    # This tuner compiles each write to the pool alone, with room for two pools.
    "xla_gpu_experimental_enable_fusion_autotuner": False,
    # Such a fusion keeps a branch of XLA's attention out of CUDA graphs, so the host would take it.
    "xla_gpu_enable_dynamic_slice_fusion": False,
}


class OnPlatform(Protocol):
    @property
    def platform(self) -> str: ...


class Program:
    """A function of a static model and more, which updates its `state` in place."""

    def __init__(self, function: Callable[..., Any], static: str):
        names: dict[str, Any] = {"static_argnames": ("model", static), "donate_argnames": "state"}
        self.__name__ = function.__name__
        self._function = function
        self._static = static
        self._on_gpu = jax.jit(function, compiler_options=GPU_OPTIONS, **names)
        self._elsewhere = jax.jit(function, **names)

    def __call__(self, model: OnPlatform, *arguments: Any) -> Any:
        return self._jitted(model)(model, *arguments)

    def trace(self, model: OnPlatform, *arguments: Any) -> Any:
        return self._jitted(model).trace(model, *arguments)

    def lower(self, model: OnPlatform, *arguments: Any) -> jax.stages.Lowered:
        return self.trace(model, *arguments).lower()

    def copy(self) -> "Program":
        """JAX holds what it compiles as long as the function lives, so the copy has its own."""
        return Program(wraps(self._function)(partial(self._function)), self._static)

    def _jitted(self, model: OnPlatform) -> Any:
        return self._on_gpu if model.platform == "gpu" else self._elsewhere


REPLICATED = PartitionSpec()
Weights = tuple[Array, ...]


@dataclass(frozen=True)
class ModelDef:
    """The models without their arrays. Flattening them for each call would cost milliseconds."""

    structure: Any
    mesh: Mesh | None
    specs: tuple[PartitionSpec, ...]
    platform: str

    @classmethod
    def of(cls, models: Models) -> tuple["ModelDef", Weights]:
        leaves, structure = jax.tree.flatten(models)
        shardings = [x.sharding if isinstance(x.sharding, NamedSharding) else None for x in leaves]
        specs = tuple(x.spec if x else REPLICATED for x in shardings)
        verifier = models.verifier
        return cls(structure, verifier.mesh, specs, verifier.kernels.platform), tuple(leaves)

    @property
    def data_shards(self) -> int:
        return 1 if self.mesh is None else self.mesh.shape[DATA]

    def state_specs(self, state: Any) -> Any:
        """Rows and pages are split along "data", and the heads of a cache along "model"."""
        rows = DATA if self.data_shards > 1 else None
        return jax.tree.map(
            lambda x: PartitionSpec(rows, None, MODEL) if is_store(x) else PartitionSpec(rows),
            state,
            is_leaf=is_store,
        )

    def sharded(
        self, function: Callable[..., Any], inputs: Any, outputs: Any
    ) -> Callable[..., Any]:
        if self.mesh is None:
            return function
        # `jit` keeps constants inside. As an input of `shard_map`, an empty one crashes jax 0.11.2.
        return jax.shard_map(
            jax.jit(function), mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )

    def update(
        self, step: Callable[..., tuple[Any, Any]], weights: Any, state: Any, *inputs: Any
    ) -> tuple[Any, Any]:
        """Run `step(models, state, *inputs)` on each data shard, with that shard's inputs.

        Every device gets the second results of all the shards.
        """
        several = self.data_shards > 1
        specs = self.state_specs(state)

        def on_shard(weights: Weights, state: Any, inputs: Any) -> tuple[Any, Any]:
            local = jax.tree.map(lambda x: x[lax.axis_index(DATA) if several else 0], inputs)
            state, results = step(self.structure.unflatten(weights), state, *local)
            gather = partial(lax.all_gather, axis_name=DATA) if several else lambda x: x[None]
            return state, jax.tree.map(gather, results)

        run = self.sharded(on_shard, (self.specs, specs, REPLICATED), (specs, REPLICATED))
        return run(weights, state, inputs)


class Batch(NamedTuple):
    """The R rows of a call. A row that only pads it has a slot past the last, and no pages."""

    slots: Int[Array, "*D R"]
    page_tables: Int[Array, "*D R W"]
    drafted: Bool[Array, "*D R"] | None = None  # by default, every row is
    hints: Hints = NO_HINTS
    checked: guided.Checked | None = None  # if any row has a grammar
    reuse: Reuse | None = None  # in prefill
    window_tables: Int[Array, "*D R W"] | None = None  # of the verifier's sliding layers

    def rows_of(self, state: State) -> State:
        rows = take_rows(state, self.slots)
        real = self.slots < len(state.length)
        # Padding copies the last slot, and must not ask for the costly work that it asked for.
        s = rows.settings
        settings = s._replace(
            prompt_logprobs=real & s.prompt_logprobs, temperature=jnp.where(real, s.temperature, 0)
        )
        status = jnp.where(real, rows.status, STOPPED)
        return rows._replace(
            settings=settings,
            page_tables=self.page_tables,
            cache=with_window_tables(rows.cache, self.window_tables),
            status=status,
            slots=self.slots,
            drafted=self.drafted,
        )


class Progress(NamedTuple):
    """What some rounds did, by row."""

    added: Int[Array, "*B"]
    status: Int[Array, "*B"]
    active: Bool[Array, "*B"]
    backlog: Int[Array, "*B"]  # tokens that the drafter has yet to see
    drafter_gave_nan: Bool[Array, "*B"]
    emitted: Emitted


@partial(
    jax.jit,
    static_argnames=("model", "rows", "capacity", "pages", "window_pages"),
    keep_unused=True,
)
def empty(
    model: ModelDef,
    weights: Weights,
    rows: int,
    capacity: int,
    pages: int | None = None,
    window_pages: int | None = None,
) -> State:
    """Give each data shard `rows` and `pages`, as `empty_state` does."""
    make = partial(
        empty_state, model.structure.unflatten(weights), rows, capacity, pages, window_pages
    )
    return model.sharded(make, (), model.state_specs(jax.eval_shape(make)))()


class Arrival(NamedTuple):
    """Where a request goes. Other shards get a slot and scopes past the last."""

    slot: Int[Array, "*D 1"]
    scope: Int[Array, "*D"]
    emptied: Int[Array, "*D"]  # its scope again, if that was another's until now
    answers: Int[Array, "*D T"]  # that its scope has yet to learn
    length: Int[Array, "*D"]  # of those


@partial(jax.jit, static_argnames="model", donate_argnames="state")
def admit(
    model: ModelDef, weights: Weights, state: State, arrival: Arrival, fields: dict[str, Any]
) -> State:
    """Clear a slot, and give it a request's fields."""

    def step(_: Models, state: State, to: Arrival, fields: dict[str, Any]) -> tuple[State, None]:
        row = cleared(take_rows(state, to.slot))._replace(scopes=to.scope[None], **fields)
        if row.learned is not None:
            learned = row.learned.without(to.emptied).with_answers(to.scope, to.answers, to.length)
            row = row._replace(learned=learned)
        return put_rows(state, to.slot, row), None

    copies = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(arrival.slot), *x.shape)), fields)
    return model.update(step, weights, state, arrival, copies)[0]


@partial(Program, static="size")
def prefill(
    model: ModelDef,
    weights: Weights,
    state: State,
    segments: Batch,
    starts: Int[Array, "D R"],
    visual: Visual | None,
    size: int,
) -> tuple[State, Logprobs]:
    """Run R segments of `size` tokens. Those of one prompt must be neighbours, and in order."""

    def step(
        models: Models, state: State, segments: Batch, starts: Array, visual: Visual | None
    ) -> tuple[State, Logprobs]:
        rows = segments.rows_of(state)
        after, scores = prefill_chunk(models, rows, starts, visual, size, segments.reuse)
        slots = segments.slots
        nowhere = len(state.length)
        last = jnp.where(slots == jnp.append(slots[1:], nowhere), nowhere, slots)
        drafter = put_rows(state.drafter, last, after.drafter)
        return state._replace(cache=with_window_tables(after.cache, None), drafter=drafter), scores

    return model.update(step, weights, state, segments, starts, visual)


@partial(Program, static="plan")
def rounds(
    model: ModelDef,
    weights: Weights,
    state: State,
    batch: Batch,
    count: Int[Array, " D"],
    plan: Plan,
) -> tuple[State, tuple[Progress, Int[Array, " D"]]]:
    """Run up to `count` rounds, and also return how many ran.

    Under a plan that defers the drafter, a `count` of 0 makes it catch up. It also does so when the
    backlog is full, and when a row ends, so that all of that row's pages can be reused.
    """

    def step(models: Models, state: State, batch: Batch, count: Array) -> tuple[State, Any]:
        before = batch.rows_of(state)
        unseen = before.if_drafted(before.backlog.size)
        before = before._replace(backlog=Backlog(unseen, state.backlog.features, batch.slots))
        after, emitted, done = run_rounds(models, before, count, plan, batch.hints, batch.checked)
        if plan.defers and models.drafter.follows_text:
            size = after.backlog.size
            due = (size == BACKLOG) | (after.active != before.active) | (count == 0)
            after = when((due & (size > 0)).any(), partial(catch_up, models), after)
        # The model's own NaN reaches the drafter too, and is not its fault.
        nan = (after.status != FAILED) & models.drafter.gave_nan(after.drafter)
        added = after.length - before.length
        progress = Progress(added, after.status, after.active, after.backlog.size, nan, emitted)
        whole, rows = (
            x._replace(backlog=Backlog(x.backlog.size, ()), slots=None, drafted=None)
            for x in (state, after)
        )
        new = put_rows(whole, batch.slots, rows)
        backlog = Backlog(new.backlog.size, after.backlog.features)
        new = new._replace(settings=state.settings, page_tables=state.page_tables, backlog=backlog)
        return new._replace(cache=with_window_tables(new.cache, None)), (progress, done)

    return model.update(step, weights, state, batch, count)


@partial(Program, static="plan")
def draft(
    model: ModelDef,
    weights: Weights,
    state: State,
    batch: Batch,
    opening: guided.Opening,
    plan: Plan,
) -> tuple[State, tuple[Tree, Array | None]]:
    """Run the first half of a round under a grammar. `rounds` runs the second."""

    def step(
        models: Models, state: State, batch: Batch, given: guided.Opening
    ) -> tuple[State, Any]:
        with models.verifier.kernels.in_use():
            tree, probs, after = guided.draft(models, batch.rows_of(state), plan, given)
        drafter = put_rows(state.drafter, batch.slots, after.drafter)
        cache = with_window_tables(after.cache, None)
        return state._replace(drafter=drafter, cache=cache), (tree, probs)

    return model.update(step, weights, state, batch, opening)


@partial(jax.jit, static_argnames=("model", "function"))
def call(model: ModelDef, weights: Weights, function: Callable[..., Any], *rest: Any) -> Any:
    """Return `function(models, *rest)`, which must be the same on every device."""

    def on_shard(weights: Weights, *others: Any) -> Any:
        models = model.structure.unflatten(weights)
        with models.verifier.kernels.in_use():
            return function(models, *others)

    inputs = (model.specs, *[REPLICATED] * len(rest))
    return model.sharded(on_shard, inputs, REPLICATED)(weights, *rest)

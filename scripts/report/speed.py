"""What a plain step, each round and prefill cost, on random weights in a real model's shapes."""

import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from bandwidth import read_bandwidth

from jspec.decoding import programs
from jspec.decoding.state import Models, Plan, State
from jspec.drafters import growth
from jspec.drafters.tree import Shape
from jspec.layers.experts import Experts
from jspec.loading.limits import ACCELERATOR_CHUNKS
from jspec.loading.plans import ACCELERATOR_DRAFTS, ACCELERATOR_TREES
from jspec.ops.attention import consecutive_pages
from jspec.ops.buffers import size_in_bytes
from jspec.ops.kernels import Kernels
from report import device
from report.random_models import abstract_state, random_models, random_state
from report.runner import Json, Results, attempt

TURNS = 3  # timed calls for each round
ROUNDS = 8  # in a call, or fewer if they would take longer than this:
CALL_SECONDS = 2.0
ROOM = 128  # A row starts this far from the end of its cache.
PLAIN = "plain"
PREFILL = "prefill"
CHUNK = ACCELERATOR_CHUNKS[1]


def measure(
    config: dict[str, Any],
    rows: int,
    context: int,
    tiny: bool,
    kernels: str,
    fp8: bool = False,
    head: str = "eagle3",
) -> Results:
    yield (setup := device.describe(tiny, kernels))
    bandwidth = read_bandwidth(2**20 if tiny else 2**32)
    yield {"memory_bytes_per_second": bandwidth}
    models = random_models(config, fp8, Kernels(**setup["model_kernels"]), head)
    abstract = abstract_state(models, rows, context)
    weights = size_in_bytes(models.verifier)
    cache = size_in_bytes([x for x in abstract.cache if x.paged])
    yield {
        "weight_bytes": weights,
        "cache_bytes": cache,
    }
    memory = jax.devices()[0].memory_stats()
    if memory and memory["bytes_in_use"] + size_in_bytes(abstract) > memory["bytes_limit"]:
        yield {"does_not_fit": f"The device has {memory['bytes_limit']:,} bytes."}
        return

    growth.LEAST_CHANCE = 0.0  # A random head is never sure, and would stop at the first level.
    plans = _plans(setup["kernels"], models.drafter.block_size or ACCELERATOR_DRAFTS)
    if not models.verifier.config.paged:
        plans = {name: plan for name, plan in plans.items() if not plan.shape.branches}
    if tiny:  # A rehearsal takes the chain for one row, and else the largest tree.
        plans = {name: plans[name] for name in (PLAIN, list(plans)[1 if rows == 1 else -1])}
    calls, results = _compile(models, abstract, plans)
    yield {"programs": results}

    bench = _Bench(models, rows, context)
    read = step_bytes(models, rows) + cache * (context - ROOM) / context
    read += size_in_bytes([x for x in abstract.cache if not x.paged])
    counts = {}
    times = defaultdict(list)
    for name in (x for x in plans if x in calls):  # A first call may find too little memory.
        if isinstance(first := attempt(partial(bench.rounds, calls[name], 1)), dict):
            results[name] |= first
            yield {"programs": results}
        else:
            counts[name] = int(np.clip(CALL_SECONDS / first, 2, ROUNDS))
    for _, name in product(range(TURNS), counts):
        times[name].append(bench.rounds(calls[name], counts[name]))
        own = results[name]["seconds"] = statistics.median(times[name])
        if name == PLAIN:
            results[name] |= {"bytes_read": read, "bandwidth_share": read / own / bandwidth}
        elif PLAIN in times:
            results[name]["plain_steps"] = own / results[PLAIN]["seconds"]
        yield {"programs": results, "peak_bytes": device.peak_bytes()}
    if PREFILL in calls:
        bench.prefill(calls[PREFILL], 1)
        results[PREFILL]["tokens_per_second"] = context / bench.prefill(calls[PREFILL], context)
        yield {"programs": results, "peak_bytes": device.peak_bytes()}


def _plans(kernels: str, length: int = ACCELERATOR_DRAFTS) -> dict[str, Plan]:
    """Return the plain step, and each draft that the engine takes on an accelerator."""
    chain = Plan(Shape.chain(length), kernels, "block")
    drafts = {f"chain of {length}": chain}
    drafts |= {f"tree of {x.nodes}": Plan(x, kernels, "coupled") for x in ACCELERATOR_TREES}
    return {PLAIN: Plan(Shape.chain(0), kernels, "coupled", defers=True), **drafts}


def _batch(state: State, slots: np.ndarray) -> programs.Batch:
    tables = np.asarray(consecutive_pages(len(state.length), state.capacity)[0])
    return programs.Batch(*jax.device_put((slots[None].astype(np.int32), tables[slots][None])))


def _segments(state: State, start: int) -> tuple[programs.Batch, np.ndarray]:
    """Return a whole chunk of the first row's prompt."""
    starts = start + CHUNK.size * np.arange(CHUNK.segments, dtype=np.int32)
    return _batch(state, 0 * starts), starts[None]


def _compile(
    models: Models, state: State, plans: dict[str, Plan]
) -> tuple[dict[str, Any], dict[str, Json]]:
    """Compile in parallel, to save the chip's time. Return the programs, and a report on each."""
    model, weights = programs.ModelDef.of(models)
    rows = len(state.length)
    inputs = (_batch(state, np.arange(rows)), np.ones(1, np.int32))
    lowerings = {
        name: partial(programs.rounds.lower, model, weights, state, *inputs, plan)
        for name, plan in plans.items()
    }
    if rows == 1:  # A chunk has the same shape, whatever the batch.
        lowerings[PREFILL] = partial(
            programs.prefill.lower, model, weights, state, *_segments(state, 0), None, CHUNK.size
        )
    calls = {}

    def finish(name: str, lowered: Any, seconds: float) -> Json:
        started = time.perf_counter()
        calls[name] = lowered.compile()
        return {
            "compile_seconds": seconds + time.perf_counter() - started,
            "scratch_bytes": calls[name].memory_analysis().temp_size_in_bytes,
        }

    def begin(name: str) -> Any:
        started = time.perf_counter()
        lowered = lowerings[name]()
        return pool.submit(attempt, partial(finish, name, lowered, time.perf_counter() - started))

    with ThreadPoolExecutor(len(lowerings)) as pool:
        begun = {name: attempt(partial(begin, name)) for name in lowerings}
    return calls, {name: x if isinstance(x, dict) else x.result() for name, x in begun.items()}


class _Bench:
    """Times compiled programs on one state, which each of them updates in place."""

    def __init__(self, models: Models, rows: int, context: int):
        self._leaves = programs.ModelDef.of(models)[1]
        self._rows = rows
        self._length = context - ROOM
        self._new_state = partial(random_state, models, rows, context, self._length)
        self._state: State | None = None

    def _take(self, length: int) -> State:
        """A call consumes the state, so after one that failed there is a new one."""
        state = self._state or self._new_state()
        self._state = None
        lengths = jnp.full(self._rows, length, jnp.int32)
        state = state._replace(length=lengths, backlog=state.backlog._replace(size=0 * lengths))
        return jax.block_until_ready(state)

    def rounds(self, call: Any, count: int) -> float:
        """Return the time of one round, from a call that loops on the device as the engine's do."""
        state = self._take(self._length)
        batch = _batch(state, np.arange(self._rows))
        started = time.perf_counter()
        state, (progress, done) = call(self._leaves, state, batch, np.full(1, count, np.int32))
        ran = int(done[0])
        seconds = time.perf_counter() - started
        if not np.all(progress.active):
            raise RuntimeError(f"A row failed or ended after {ran} of {count} rounds.")
        self._state = state
        return seconds / ran

    def prefill(self, call: Any, length: int) -> float:
        """Return the time to read a prompt. Like the engine, this waits for each chunk."""
        state = self._take(length)
        chunks = [_segments(state, x) for x in range(0, length, CHUNK.segments * CHUNK.size)]
        started = time.perf_counter()
        for chunk in chunks:
            state, scores = call(self._leaves, state, *chunk, None)
            jax.block_until_ready(scores)
        self._state = state
        return time.perf_counter() - started


def step_bytes(models: Models, rows: int) -> float:
    """Return the weights that a plain step must read, if its tokens choose their experts evenly."""
    total = float(models.verifier.step_bytes)
    for layer in models.verifier.layers:
        if isinstance(mixture := layer.feed_forward, Experts):
            unused = (1 - mixture.config.active / mixture.config.count) ** rows
            total -= unused * size_in_bytes(mixture.experts)
    return total

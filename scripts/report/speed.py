"""What a plain step, each round and prefill cost, on random weights in a real model's shapes."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from bandwidth import read_bandwidth

from jspec.decoding import programs
from jspec.decoding.batch import LONG_CHUNK
from jspec.decoding.state import Models, Plan, State
from jspec.drafters import growth
from jspec.drafters.tree import Shape
from jspec.engine.bench import in_turns
from jspec.engine.choices import ACCELERATOR_DRAFTS, ACCELERATOR_TREES
from jspec.models.buffers import size_in_bytes
from jspec.models.experts import Experts
from report import device
from report.random_models import abstract_state, random_models, random_state
from report.runner import Json, Results, attempt

ROUNDS, TURNS = 8, 3  # in a timed call, and timed calls for each program
ROOM = 128  # A row starts this far from the end of its cache.
PLAIN, PREFILL = "plain", "prefill"


def measure(
    config: dict[str, Any], rows: int, context: int, tiny: bool, fp8: bool = False
) -> Results:
    yield (setup := device.describe(tiny))
    bandwidth = read_bandwidth(2**20 if tiny else 2**32)
    yield {"memory_bytes_per_second": bandwidth}
    models = random_models(config, fp8)
    abstract = abstract_state(models, rows, context)
    weights, cache = size_in_bytes(models.verifier), size_in_bytes(abstract.cache)
    yield {
        "attention": models.verifier.fused or "xla",
        "weight_bytes": weights,
        "cache_bytes": cache,
    }
    memory = jax.devices()[0].memory_stats()
    if memory and memory["bytes_in_use"] + size_in_bytes(abstract) > memory["bytes_limit"]:
        yield {"does_not_fit": f"The device has {memory['bytes_limit']:,} bytes."}
        return

    growth.LEAST_CHANCE = 0.0  # A random head is never sure, and would stop at the first level.
    plans = _plans(setup["kernels"])
    if tiny:  # A rehearsal takes the chain for one row, and else the largest tree.
        plans = {name: plans[name] for name in (PLAIN, list(plans)[1 if rows == 1 else -1])}
    calls, results = _compile(models, abstract, plans)
    yield {"programs": results}

    bench = _Bench(models, random_state(models, rows, context, context - ROOM))
    timed = {
        name: partial(bench.prefill if name == PREFILL else bench.rounds, call)
        for name, call in calls.items()
    }
    for name in list(timed):  # A first call is slow, and may find too little memory.
        if isinstance(failure := attempt(partial(timed[name], 0)), dict):
            results[name] |= failure
            del timed[name]
            yield {"programs": results}
            bench.state = None  # The failed call may have consumed it.
            bench.state = random_state(models, rows, context, context - ROOM)
    seconds = {name: statistics.median(x) for name, x in in_turns(timed, range(TURNS)).items()}
    for name, own in seconds.items():
        results[name]["seconds"] = own
        if name == PREFILL:
            results[name]["tokens_per_second"] = context / own
        elif name == PLAIN:
            read = step_bytes(models, rows) + cache * (context - ROOM) / context
            results[name] |= {"bytes_read": read, "bandwidth_share": read / own / bandwidth}
        elif PLAIN in seconds:
            results[name]["plain_steps"] = own / seconds[PLAIN]
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    yield {"programs": results, "peak_bytes": peak}


def _plans(kernels: str) -> dict[str, Plan]:
    """Return the plain step, and each draft that the engine takes on an accelerator."""
    chain = Plan(Shape.chain(ACCELERATOR_DRAFTS), kernels, "block")
    drafts = {f"chain of {ACCELERATOR_DRAFTS}": chain}
    drafts |= {f"tree of {x.nodes}": Plan(x, kernels, "coupled") for x in ACCELERATOR_TREES}
    return {PLAIN: Plan(Shape.chain(0), kernels, "coupled", defers=True), **drafts}


def _compile(
    models: Models, state: State, plans: dict[str, Plan]
) -> tuple[dict[str, Any], dict[str, Json]]:
    """Compile in parallel, to save the chip's time. Return the programs, and a report on each."""
    (layout, leaves), rows = programs.Layout.of(models), len(state.length)
    lowerings = {
        name: partial(
            programs.rounds.lower, layout, leaves, state, np.ones(rows, bool), np.int32(1), plan
        )
        for name, plan in plans.items()
    }
    if rows == 1:  # The engine reads one prompt at a time, whatever its batch.
        start = np.zeros(1, np.int32)
        lowerings[PREFILL] = partial(
            programs.prefill.lower, layout, leaves, state, start, None, LONG_CHUNK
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

    def __init__(self, models: Models, state: State):
        self.state: Any = state
        self._leaves, self._length = programs.Layout.of(models)[1], np.array(state.length)

    def rounds(self, call: Any, _: object) -> float:
        """Return the time of one round, from a call that loops on the device as the engine's do."""
        state = self.state._replace(length=jnp.array(self._length))
        state = state._replace(backlog=state.backlog._replace(size=0 * state.length))
        wanted = np.ones(len(self._length), bool)
        jax.block_until_ready(state)
        started = time.perf_counter()
        self.state, (progress, done) = call(self._leaves, state, wanted, np.int32(ROUNDS))
        count = int(done)
        seconds = time.perf_counter() - started
        if not np.all(progress.active):
            raise RuntimeError(f"A row failed or ended after {count} of {ROUNDS} rounds.")
        return seconds / count

    def prefill(self, call: Any, _: object) -> float:
        """Return the time to fill the whole cache. Like the engine, it waits for each chunk."""
        capacity = self.state.capacity
        self.state = self.state._replace(length=jnp.full(1, capacity, jnp.int32))
        started = time.perf_counter()
        for start in range(0, capacity, LONG_CHUNK):
            self.state, scores = call(self._leaves, self.state, np.array([start], np.int32), None)
            jax.block_until_ready(scores)
        return time.perf_counter() - started


def step_bytes(models: Models, rows: int) -> float:
    """Return the weights that a plain step must read, if its tokens choose their experts evenly."""
    total = float(models.verifier.step_bytes)
    for layer in models.verifier.layers:
        if isinstance(mixture := layer.feed_forward, Experts):
            unused = (1 - mixture.config.active / mixture.config.count) ** rows
            total -= unused * size_in_bytes(mixture.experts)
    return total

"""The device's side of the engine: it turns a step's work into calls, and fetches the results."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from tqdm.auto import tqdm

from jspec.checkpoints.tensors import BAR
from jspec.decoding import programs, visual
from jspec.decoding.guided import Checked
from jspec.decoding.logits import Logprobs
from jspec.decoding.programs import Progress
from jspec.decoding.state import Models, State
from jspec.drafters.tree import Tree
from jspec.engine import packing
from jspec.engine.guidance import Guidance
from jspec.engine.launcher import Launcher
from jspec.engine.work import Decoded, Prefilled, Rounds, Row, Span, Work
from jspec.loading.compilation import Stopwatch, announcing_compilation
from jspec.loading.limits import ChunkShape, Limits
from jspec.ops.meshes import broadcast, use_mesh

COMPILERS = min(os.cpu_count() or 1, 8)  # threads, each of which takes a few hundred MB


class _Call(NamedTuple):
    """The program takes the model, its weights and the state first, and returns the state first."""

    program: Any
    inputs: tuple[Any, ...]


class _Fetched(NamedTuple):
    value: Any
    seconds: float  # that the device spent on the call


class Runner:
    """`launch` returns while the device works, and `wait` gives what came of it."""

    def __init__(self, models: Models, limits: Limits):
        self._limits = limits
        self._launcher = Launcher(models.verifier.kernels.platform)
        self._state: State | None = None  # Only the launcher's calls touch it.
        self.allocated = False
        self._pending: list[Callable[[], Prefilled | Decoded]] = []
        # It notes when each call ends, which the engine's thread may be too busy to see.
        self._fetcher, self._idle_since = ThreadPoolExecutor(1, "jspec-fetch"), 0.0
        self.use(models)

    def use(self, models: Models) -> None:
        self._verifier = models.verifier
        self._model, weights = programs.ModelDef.of(models)
        # New weights may be committed to their device. `jit` would compile again if these were not.
        self._weights = jax.device_put(weights, tuple(x.sharding for x in weights))

    @property
    def busy(self) -> bool:
        return bool(self._pending) or self._launcher.busy

    @property
    def state(self) -> State:
        """As the calls so far leave it."""
        self._launcher.wait()
        assert self._state is not None
        return self._state

    def free(self) -> None:
        """Give up the cache, and any results that are on their way."""

        def drop_state() -> None:
            self._state = None

        self.allocated = False
        self._pending = []
        self._launcher.abandon(drop_state)

    def allocate(self, pages: int) -> State:
        sizes = (self._limits.slots, self._limits.max_model_len, pages)

        def make() -> None:
            self._state = None  # Ctrl-C may have left a call running that `free` never saw.
            with self._on_device():
                empty = programs.empty(self._model, self._weights, *sizes)
                self._state = jax.block_until_ready(empty)

        self._launcher.run(make)
        self.allocated = True
        return self.state

    def encode_images(self, span: Span) -> None:
        row, tower = span.row, self._verifier.vision
        if tower is not None and (pictures := row.job.request.pictures):
            row.images = row.images or visual.Images(tower, pictures)
            with (
                (watch := Stopwatch()).running(),
                self._on_device(),
                self._verifier.kernels.outside_shard_map().in_use(),
                announcing_compilation("the vision tower"),
            ):
                row.images.encode(span.start, span.end)
            row.job.prefill_seconds += watch.seconds

    def launch(self, work: Work) -> None:
        for row in work.admitted:
            self.admit(row)
        if work.spans:
            self.prefill(work.spans, packing.chunk_shape(work.spans, self._limits))
        if work.rounds:
            self.decode(work.rounds)
        self._launcher.give_way()

    def wait(self) -> list[Prefilled | Decoded]:
        self._launcher.wait()
        results = [read() for read in self._pending]
        self._pending = []
        return results

    def admit(self, row: Row) -> None:
        request, limits = row.job.request, self._limits
        tokens = np.zeros((1, limits.max_model_len), np.int32)
        tokens[0, : len(row.tokens)] = row.tokens
        output = tokens[0, len(request.prompt) : len(row.tokens)]
        fields: dict[str, Any] = {
            "settings": request.settings,
            "tokens": tokens,
            "length": np.array([len(row.tokens)], np.int32),
            "shift": np.array([visual.position_shift(request.pictures)], np.int32),
            "counts": np.bincount(output, minlength=request.vocab_size)[None].astype(np.int32),
        }
        if request.params.seed is None:  # Each process drew entropy of its own.
            seed = broadcast(request.seed[None], self._model.mesh)
            fields["settings"] = fields["settings"]._replace(seed=seed)
        slot = np.full((limits.shards, 1), limits.slots, np.int32)
        slot[row.shard] = row.slot

        def write() -> None:
            with self._on_device():
                self._state = programs.admit(self._model, self._weights, self._state, slot, fields)

        self._launcher.submit(write)

    def prefill(self, spans: list[Span], shape: ChunkShape) -> None:
        scored = any(span.row.scores_prompt for span in spans)

        def wanted(scores: Logprobs) -> Logprobs | Array:
            return scores if scored else scores.logprob  # Some result must show when it is done.

        calls = [
            (chunk, self._start("prefill", self._prefill_call(chunk, shape), wanted))
            for chunk in packing.chunks(spans, shape, self._limits)
        ]

        def read() -> Prefilled:
            scores: dict[Row, list[Logprobs]] = {}
            for chunk, call in calls:
                for place, (row, start, end) in packing.places(chunk):
                    if row.scores_prompt:
                        own = _own(call().value, place, end - start)
                        scores.setdefault(row, []).append(own)
            return Prefilled(spans, scores, sum(call().seconds for _, call in calls))

        self._pending.append(read)

    def decode(self, rounds: Rounds) -> None:
        by_shard = packing.rows_by_shard(rounds.rows, self._limits)
        scored = any(row.job.request.params.logprobs is not None for row in rounds.rows)

        def wanted(results: tuple[Progress, Array]) -> tuple[Progress, Array]:
            progress, done = results
            emitted: Any = progress.emitted
            emitted = emitted if scored else emitted._replace(scores=None)
            return progress._replace(emitted=emitted), done

        def launch(own: Rounds, checked: Checked | None = None) -> Callable[[], _Fetched]:
            call = self._rounds_call(own, checked)
            return self._start(f"a round of {own.plan.shape.nodes} drafts", call, wanted)

        if rounds.catch_up:
            launch(rounds._replace(plan=rounds.catch_up, most=0))
        checked, drafting = self._guided_draft(rounds) if rounds.guided else (None, 0.0)
        call = launch(rounds, checked)

        def read() -> Decoded:
            (progress, done), seconds = call()
            by_row = {
                row: jax.tree.map(itemgetter(place), progress)._replace(
                    emitted=_own(progress.emitted, place, progress.added[place])
                )
                for place, row in packing.places(by_shard)
            }
            # Every process must go on to choose the same plan.
            seconds = float(broadcast(np.array(drafting + seconds, np.float32), self._model.mesh))
            return Decoded(rounds, [by_row[row] for row in rounds.rows], int(done.max()), seconds)

        self._pending.append(read)

    def _guided_draft(self, rounds: Rounds) -> tuple[Checked, float]:
        """Draft, and check that against the rows' grammars. Also return the time that it took."""
        on_host, limits, probs = Stopwatch(), self._limits, None

        def wanted(results: tuple[Tree, Array | None]) -> Tree:
            nonlocal probs  # They stay on the device.
            tree, probs = results
            return tree

        with on_host.running():
            guidance = Guidance(rounds, limits)
            opening = guidance.opening() if rounds.plan.shape.nodes else None
        tree, seconds = None, 0.0
        if opening is not None:
            call = _Call(programs.draft, (self._batch(rounds), opening, rounds.plan))
            tree, seconds = self._start("drafting under a grammar", call, wanted)()
        with on_host.running():
            checked = guidance.checked(tree, probs)
        return checked, seconds + on_host.seconds

    def drafter_pages(self, row: Row) -> np.ndarray:
        """Return the entries of a row, if the drafter's state is a cache of one layer."""
        table = packing.batch([[row]], 1, self._limits).page_tables[0, 0]
        return np.concatenate(np.asarray(self.state.drafter.pages[table]))[: len(row.tokens) - 1]

    def compile(
        self, prefills: Sequence[tuple[Span, ChunkShape]], rounds: Sequence[Rounds]
    ) -> None:
        """Compile the programs for such work side by side. JAX keeps them for their first calls."""
        calls = [call for one in rounds for call in self._calls_of(one)]
        for span, shape in prefills:
            calls += [
                self._prefill_call(x, shape) for x in packing.chunks([span], shape, self._limits)
            ]

        def lower(call: _Call) -> jax.stages.Lowered:
            with self._on_device():
                return call.program.lower(*self._arguments(call))

        def finish(lowered: jax.stages.Lowered) -> None:
            with self._on_device():
                lowered.compile()

        # The processes of one mesh must compile in the same order.
        pool = ThreadPoolExecutor(COMPILERS if jax.process_count() == 1 else 1)
        try:
            begun = [pool.submit(finish, self._launcher.run(partial(lower, x))) for x in calls]
            for future in tqdm(begun, "Compiling", **BAR):
                future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _calls_of(self, rounds: Rounds) -> Iterator[_Call]:
        """Yield a round's calls, but for one that takes a sampled draft from the device."""
        if not rounds.guided:
            yield self._rounds_call(rounds)
            return
        guidance = Guidance(rounds, self._limits)
        if rounds.plan.shape.nodes:
            yield _Call(programs.draft, (self._batch(rounds), guidance.opening(), rounds.plan))
        if not rounds.plan.shape.nodes or rounds.plan.verification == "coupled":
            yield self._rounds_call(rounds, guidance.checked())

    def _batch(self, rounds: Rounds) -> programs.Batch:
        by_shard = packing.rows_by_shard(rounds.rows, self._limits)
        return packing.batch(by_shard, rounds.size, self._limits)

    def _rounds_call(self, rounds: Rounds, checked: Checked | None = None) -> _Call:
        limits = self._limits
        batch = self._batch(rounds)._replace(checked=checked)
        if rounds.plan.prunes and checked is None:  # The host has pruned a checked tree.
            prices: Any = np.full((limits.shards, rounds.plan.shape.nodes), rounds.prices or 0.0)
            batch = batch._replace(prices=prices.astype(np.float32))
        counts = np.full(limits.shards, rounds.most, np.int32)
        return _Call(programs.rounds, (batch, counts, rounds.plan))

    def _prefill_call(self, chunk: packing.Chunk, shape: ChunkShape) -> _Call:
        width = self._verifier.config.hidden_size
        inputs = packing.prefill_inputs(chunk, shape, self._limits, width)
        return _Call(programs.prefill, (*inputs, shape.size))

    def _arguments(self, call: _Call) -> tuple[Any, ...]:
        return self._model, self._weights, self._state, *call.inputs

    def _start(
        self, what: str, call: _Call, wanted: Callable[[Any], Any]
    ) -> Callable[[], _Fetched]:
        """Start a program. Return a function that waits for its `wanted` results."""
        launched = self._launcher.submit(partial(self._dispatch, what, call, wanted))
        return lambda: launched.result().result()

    def _dispatch(self, what: str, call: _Call, wanted: Callable[[Any], Any]) -> Future[_Fetched]:
        """Call a program, and have the `wanted` results copied to the host once it is done."""
        with (watch := Stopwatch()).running(), self._on_device(), announcing_compilation(what):
            self._state, results = call.program(*self._arguments(call))
        arrays = wanted(results)
        started = time.perf_counter() - watch.seconds

        def fetch() -> _Fetched:
            value, since = jax.device_get(arrays), max(started, self._idle_since)
            self._idle_since = time.perf_counter()
            return _Fetched(value, self._idle_since - since)

        return self._fetcher.submit(fetch)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with use_mesh(self._model.mesh), self._verifier.kernels.in_use():
            yield


def _own(tree: Any, place: tuple[int, int], count: Any) -> Any:
    """Return the first `count` tokens of one row of `[D, R, T, ...]` arrays."""
    return jax.tree.map(lambda x: x[place][:count], tree)

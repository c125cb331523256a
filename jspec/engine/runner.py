"""The device's side of the engine: it turns a step's work into calls, and fetches the results."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float
from tqdm.auto import tqdm

from jspec.checkpoints.tensors import BAR
from jspec.decoding import programs, visual
from jspec.decoding.drafting import Hints
from jspec.decoding.guided import Checked, Opening
from jspec.decoding.logits import Logprobs
from jspec.decoding.programs import Progress
from jspec.decoding.settings import Settings
from jspec.decoding.state import Models, Plan, State
from jspec.decoding.visual import Images
from jspec.drafters.tree import Tree
from jspec.engine import packing
from jspec.engine.executables import THREADS, Call, Executables, Traced
from jspec.engine.launcher import Launcher
from jspec.engine.scopes import NO_ENTRY, Entry
from jspec.engine.work import Decoded, Prefilled, Rounds, Row, Span
from jspec.layers.vision import Tile
from jspec.loading.compilation import Stopwatch, announcing_compilation
from jspec.loading.limits import ChunkShape, Limits
from jspec.ops.meshes import broadcast, use_mesh


class _Fetched(NamedTuple):
    value: Any
    seconds: float  # that the device spent on the call


_Launched = Future[Future[_Fetched]]  # the call, and then the copy of its results


class _Prefilling(NamedTuple):
    spans: list[Span]
    calls: list[tuple[packing.Chunk, _Launched]]


class _Decoding(NamedTuple):
    rounds: Rounds
    call: _Launched
    earlier_seconds: float


class Runner:
    """`prefill` and `decode` return while the device works, and `wait` gives what came of them."""

    def __init__(self, models: Models, limits: Limits):
        self.limits = limits
        self._launcher = Launcher(models.verifier.kernels.platform)
        self._state: State | None = None  # Only the launcher's calls touch it.
        self.allocated = False
        self._sizes = self._sizes_for(limits.first_pages)
        self._pending: list[_Prefilling | _Decoding] = []
        # It notes when each call ends, which the engine's thread may be too busy to see.
        self._fetcher = ThreadPoolExecutor(1, "jspec-fetch")
        self._idle_since = 0.0
        self.use(models)
        self._programs = Executables(self._model, self._weights)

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
        sizes = self._sizes = self._sizes_for(pages)

        def make() -> None:
            self._state = None  # Ctrl-C may have left a call running that `free` never saw.
            with self._on_device():
                empty = self._programs.bound(
                    Call(programs.empty, sizes, static=4), (), self._weights
                )()
                self._state = jax.block_until_ready(empty)

        self._launcher.run(make)
        self.allocated = True
        return self.state

    def read_ahead(self, calls: Iterable[Call], pages: int) -> list[Future[Any]]:
        """Start reading the kept programs for a cache of this size, while the host goes on."""

        def find() -> list[Future[Any]]:
            with self._on_device():
                return [self._programs.find(call, self._sizes_for(pages)) for call in calls]

        return self._launcher.run(find)

    def _sizes_for(self, pages: int) -> tuple[int, int, int, int]:
        limits = self.limits
        return limits.slots, limits.max_model_len, pages, limits.window_pages_beside(pages)

    def encode_image(self, tile: Tile) -> Float[np.ndarray, "T H"]:
        """The host waits for this."""
        with self._on_device(), announcing_compilation("the vision tower"):
            return self._verifier.encode_image(tile)

    def give_way(self) -> None:
        self._launcher.give_way()

    def wait(self) -> list[Prefilled | Decoded]:
        self._launcher.wait()
        results = [
            self._prefilled(*x) if isinstance(x, _Prefilling) else self._decoded(*x)
            for x in self._pending
        ]
        self._pending = []
        return results

    def admit(self, row: Row, entry: Entry = NO_ENTRY) -> None:
        job = row.job
        limits = self.limits
        tokens = np.zeros((1, limits.max_model_len), np.int32)
        tokens[0, : len(row.tokens)] = row.tokens
        output = tokens[0, len(job.prompt) : len(row.tokens)]
        fields: dict[str, Any] = {
            "settings": Settings.of_row(job.vocab_size, **job.sampling),
            "tokens": tokens,
            "length": np.array([len(row.tokens)], np.int32),
            "shift": np.array([visual.position_shift(job.pictures)], np.int32),
            "counts": np.bincount(output, minlength=job.vocab_size)[None].astype(np.int32),
        }
        if not job.seeded:  # Each process drew entropy of its own.
            seed = broadcast(fields["settings"].seed, self._model.mesh)
            fields["settings"] = fields["settings"]._replace(seed=seed)
        call = Call(programs.admit, (packing.arrival(row, entry, limits), fields), static=0)

        def write() -> None:
            with self._on_device():
                self._state = self._programs.bound(call, self._sizes, self._weights, self._state)()

        self._launcher.submit(write)

    def prefill(self, spans: list[Span], shape: ChunkShape, images: Mapping[Row, Images]) -> None:
        scored = any(span.row.scores_prompt for span in spans)

        def wanted(scores: Logprobs) -> Logprobs | Array:
            return scores if scored else scores.logprob  # Some result must show when it is done.

        calls = [
            (chunk, self._start("prefill", self.prefill_call(chunk, shape, images), wanted))
            for chunk in packing.chunks(spans, shape, self.limits)
        ]
        self._pending.append(_Prefilling(spans, calls))

    def _prefilled(
        self, spans: list[Span], calls: list[tuple[packing.Chunk, _Launched]]
    ) -> Prefilled:
        scores: dict[Row, list[Logprobs]] = {}
        total = 0.0
        for chunk, call in calls:
            value, seconds = call.result().result()
            total += seconds
            for place, (row, start, end) in packing.places(chunk):
                if row.scores_prompt:
                    scores.setdefault(row, []).append(_of_row(value, place, end - start))
        return Prefilled(spans, scores, total)

    def catch_up(self, rounds: Rounds, plan: Plan) -> None:
        """Show the drafter the backlog of these rounds' rows."""
        self._start_rounds(rounds._replace(plan=plan, most=0, predicts=False), None)

    def draft(self, rounds: Rounds, opening: Opening) -> tuple[Tree, Array | None, float]:
        """Wait for a draft. Also return its probabilities, still on the device, and its time."""
        probs = None

        def wanted(results: tuple[Tree, Array | None]) -> Tree:
            nonlocal probs
            tree, probs = results
            return tree

        call = self._start("drafting under a grammar", self.draft_call(rounds, opening), wanted)
        tree, seconds = call.result().result()
        return tree, probs, seconds

    def decode(self, rounds: Rounds, checked: Checked | None = None, seconds: float = 0.0) -> None:
        """A `checked` draft has taken these `seconds` already."""
        self._pending.append(_Decoding(rounds, self._start_rounds(rounds, checked), seconds))

    def _start_rounds(self, rounds: Rounds, checked: Checked | None) -> _Launched:
        scored = any(row.job.sampling["logprobs"] for row in rounds.rows)

        def wanted(results: tuple[Progress, Array]) -> tuple[Progress, Array]:
            progress, done = results
            emitted: Any = progress.emitted
            emitted = emitted if scored else emitted._replace(scores=None)
            return progress._replace(emitted=emitted), done

        what = f"a round of {rounds.plan.shape.nodes} drafts"
        return self._start(what, self.rounds_call(rounds, checked), wanted)

    def _decoded(self, rounds: Rounds, call: _Launched, earlier_seconds: float) -> Decoded:
        (progress, done), seconds = call.result().result()
        by_row = {
            row: jax.tree.map(itemgetter(place), progress)._replace(
                emitted=_of_row(progress.emitted, place, progress.added[place])
            )
            for place, row in packing.places(packing.rows_by_shard(rounds.rows, self.limits))
        }
        # Every process must go on to choose the same plan.
        total = broadcast(np.array(earlier_seconds + seconds, np.float32), self._model.mesh)
        return Decoded(rounds, [by_row[row] for row in rounds.rows], int(done.max()), float(total))

    def drafter_pages(self, row: Row) -> np.ndarray:
        """Return the entries of a row, if the drafter's state is a cache of one layer."""
        table = packing.batch([[row]], 1, self.limits).page_tables[0, 0]
        return np.concatenate(np.asarray(self.state.drafter.pages[table]))[: len(row.tokens) - 1]

    def compile(self, calls: Sequence[Call]) -> None:
        """Compile the programs side by side. JAX keeps them for their first calls."""

        def trace(call: Call) -> Traced:
            with self._on_device():
                return self._programs.trace(call, self._sizes, self._weights, self._state)

        def finish(traced: Traced) -> None:
            with self._on_device():
                self._programs.compile(traced)

        found = self.read_ahead(calls, self._sizes[2])
        # The processes of one mesh must compile in the same order.
        pool = ThreadPoolExecutor(THREADS if jax.process_count() == 1 else 1)
        try:
            new = [x for x, kept in zip(calls, found, strict=True) if not kept.result()]
            begun = [pool.submit(finish, self._launcher.run(partial(trace, x))) for x in new]
            for future in tqdm(begun, "Compiling", **BAR):
                future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _batch(self, rounds: Rounds) -> programs.Batch:
        by_shard = packing.rows_by_shard(rounds.rows, self.limits)
        return packing.batch(by_shard, rounds.size, self.limits)

    def rounds_call(self, rounds: Rounds, checked: Checked | None = None) -> Call:
        limits = self.limits
        batch = self._batch(rounds)._replace(checked=checked)
        if checked is None:  # The host has pruned a checked tree, and added the predictions.
            price: Any = np.full(limits.shards, rounds.price, np.float32)
            predicted = packing.predicted(rounds, limits) if rounds.predicts else None
            batch = batch._replace(hints=Hints(price if rounds.plan.prunes else None, predicted))
        counts = np.full(limits.shards, rounds.most, np.int32)
        return Call(programs.rounds, (batch, counts, rounds.plan))

    def draft_call(self, rounds: Rounds, opening: Opening) -> Call:
        return Call(programs.draft, (self._batch(rounds), opening, rounds.plan))

    def prefill_call(
        self, chunk: packing.Chunk, shape: ChunkShape, images: Mapping[Row, Images]
    ) -> Call:
        width = self._verifier.image_width
        inputs = packing.prefill_inputs(chunk, shape, self.limits, width, images)
        return Call(programs.prefill, (*inputs, shape.size))

    def _start(self, what: str, call: Call, wanted: Callable[[Any], Any]) -> _Launched:
        return self._launcher.submit(partial(self._dispatch, what, call, wanted))

    def _dispatch(self, what: str, call: Call, wanted: Callable[[Any], Any]) -> Future[_Fetched]:
        """Call a program, and have the `wanted` results copied to the host once it is done."""
        with self._on_device(), announcing_compilation(what):
            program = self._programs.bound(call, self._sizes, self._weights, self._state)
            with (watch := Stopwatch()).running():
                self._state, results = program()
        arrays = wanted(results)
        started = time.perf_counter() - watch.seconds

        def fetch() -> _Fetched:
            value = jax.device_get(arrays)
            since = max(started, self._idle_since)
            self._idle_since = time.perf_counter()
            return _Fetched(value, self._idle_since - since)

        return self._fetcher.submit(fetch)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with use_mesh(self._model.mesh), self._verifier.kernels.in_use():
            yield


def _of_row(tree: Any, place: tuple[int, int], count: Any) -> Any:
    """Return the first `count` tokens of one row of `[D, R, T, ...]` arrays."""
    return jax.tree.map(lambda x: x[place][:count], tree)

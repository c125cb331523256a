"""The engine: one set of models, one cache and one queue, which every front end shares."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jspec.api.collapse import CollapseWatch
from jspec.api.forks import refuse_fork
from jspec.api.job import Job, Owner, completion
from jspec.api.outputs import Chunk, Completion
from jspec.api.params import SamplingParams
from jspec.api.requests import Request, RequestBuilder, default_params
from jspec.checkpoints.builder import Locations
from jspec.decoding.round import ACCEPTED
from jspec.decoding.state import Models, Plan
from jspec.drafters.tree import Shape
from jspec.engine.cache_memory import CacheMemory, NoMemory, unless_out_of_memory
from jspec.engine.costs import Costs
from jspec.engine.draft_sizer import Pacer
from jspec.engine.runner import Runner
from jspec.engine.scheduler import Scheduler
from jspec.engine.warmup import warm_up
from jspec.engine.work import Decoded, Prefilled, Row, Span, busiest_shard
from jspec.errors import JspecError, first_line
from jspec.families.checkpoint import Checkpoint
from jspec.layers.decoder import Decoder
from jspec.loading.drafter_choice import Chosen, no_drafter
from jspec.loading.limits import Limits
from jspec.loading.updates import (
    Arrays,
    given_tensors,
    take_located,
    take_mtp,
    updated,
    with_drafter,
)
from jspec.ops.meshes import use_mesh
from jspec.text.prompts import PromptReader

Uncollected = deque[tuple[Job, Callable[[], None]]]  # Each call gives its job a result.


@dataclass(eq=False)
class Setup:
    """All that an engine is made from. New weights replace `verifier` and `chosen`."""

    checkpoint: Checkpoint
    reader: PromptReader
    verifier: Decoder
    chosen: Chosen
    plans: Sequence[Plan]  # from small to large
    limits: Limits
    prefix_caching: bool
    locations: Locations  # of the verifier's tensors, for new weights
    description: str = ""
    suggestion: str | None = None  # of a faster drafter


class Engine:
    """Any thread may call any method. One of them steps at a time."""

    def __init__(self, setup: Setup):
        self.setup, limits = setup, setup.limits
        costs = Costs.of(self.models) if len(setup.plans) > 1 else None
        self.pacer = Pacer(setup.plans, costs, limits.draft_shapes)
        self.runner = Runner(self.models, limits)
        self._uncollected: Uncollected = deque()
        prepare = partial(_encode_images, self.runner, self._uncollected)
        block_size = setup.chosen.drafter.block_size
        self.scheduler = Scheduler(limits, self.pacer, setup.prefix_caching, prepare, block_size)
        vocab = setup.verifier.config.vocab_size
        defaults = default_params(setup.checkpoint)
        self.requests = RequestBuilder(setup.reader, vocab, limits.max_model_len, defaults)
        # The n-gram drafter has no wiring to get wrong.
        self.watch = CollapseWatch(watching=setup.chosen.checkpoint is not None)
        self._lock, self._next_in_line = threading.Lock(), threading.Lock()
        self._memory, self._warm = CacheMemory(self.runner, self.scheduler, limits), False
        self._arrived: deque[Job] = deque()

    @property
    def models(self) -> Models:
        return Models(self.setup.verifier, self.setup.chosen.drafter)

    @property
    def plan(self) -> Plan:
        """The one with the largest draft."""
        return self.setup.plans[-1]

    @property
    def busy(self) -> bool:
        return bool(self._arrived) or self.scheduler.busy or self.runner.busy

    def variant(self, **changes: Any) -> "Engine":
        """Return an engine on the same weights, with other fields of `Setup` and its own cache."""
        return Engine(replace(self.setup, **changes))

    def without_drafter(self) -> "Engine":
        plain = replace(self.plan, shape=Shape.chain(0), prunes=False)
        return self.variant(chosen=no_drafter(self.setup.verifier.config.vocab_size), plans=[plain])

    def report(self, say: Callable[[str], None]) -> None:
        say(f"Loaded {self.setup.description}.")
        if self.setup.suggestion:
            say(self.setup.suggestion)

    def job(self, request: Request, streaming: bool) -> Job:
        return Job(request, self.setup.reader.tokenizer, self.plan.shape.depth, streaming)

    def submit(self, jobs: Sequence[Job]) -> None:
        self._arrived.extend(jobs)

    def step(self) -> None:
        with self._turn():
            self._admit_arrivals()
            self._step()

    def run(self, jobs: Sequence[Job]) -> Generator[tuple[int, Chunk], None, None]:
        """Yield (index into `jobs`, chunk). Whichever caller needs a chunk advances every job."""
        ready: deque[tuple[int, Chunk]] = deque()
        owner = Owner(call=object())
        for index, job in enumerate(jobs):
            job.owner = owner
            job.deliver = partial(lambda index, chunk: ready.append((index, chunk)), index)
        try:
            # The longest go first, so that none is left to run alone at the end.
            self.submit(sorted(jobs, key=lambda job: -job.request.limit))
            unfinished = len(jobs)
            while unfinished:
                if ready:
                    index, chunk = ready.popleft()
                    unfinished -= chunk.finish_reason is not None
                    self.watch.note(jobs[index], chunk)
                    yield index, jobs[index].with_prompt_logprobs(chunk)
                    continue
                with self._turn():
                    if not ready:
                        self._admit_arrivals()
                        self._step()
        finally:
            for job in jobs:
                job.cancel()

    def complete(
        self, requests: Sequence[Request]
    ) -> Generator[tuple[int, Completion], None, None]:
        """Yield (index into `requests`, completion) as each ends."""
        unfinished: dict[int, list[Chunk]] = {}
        with closing(self.run([self.job(x, streaming=False) for x in requests])) as chunks:
            for index, chunk in chunks:
                unfinished.setdefault(index, []).append(chunk)
                if chunk.finish_reason:
                    yield index, completion(requests[index], unfinished.pop(index))

    def warmup(self, grammars: bool = False) -> None:
        """Take the whole pool, and compile and time the programs, with `grammars` theirs too."""
        with self._turn():
            if not self._warm:
                self._drain()
                self._memory.take_all()
                try:
                    limits = self.setup.limits
                    guided = grammars and self.requests.prepare_grammars()
                    warm_up(self.runner, self.pacer, limits, self.models, self._dummy_row, guided)
                except BaseException:  # The device may have consumed the state.
                    self.runner.free()
                    raise
                self._warm = self.scheduler.shrinks = True

    def update_weights(self, arrays: Arrays) -> None:
        """Requests that were submitted before this finish first, on the weights they began with."""
        with self._turn():
            setup = self.setup
            given = given_tensors(arrays, setup.verifier, setup.locations)
            mtp = take_mtp(given, setup.chosen)
            tensors = take_located(given, given, setup.locations)
            self._drain()

            def new_models() -> tuple[Decoder, Chosen]:
                with use_mesh(mesh := setup.verifier.mesh):
                    verifier = updated(setup.verifier, setup.locations, tensors, mesh)
                    verifier, chosen = with_drafter(setup.verifier, verifier, setup.chosen, mtp)
                jax.block_until_ready((verifier, chosen.drafter))
                return verifier, chosen

            # The cache is kept if there is room, since a hole of its size may not be found again.
            if (models := unless_out_of_memory(new_models)) is None:
                self.runner.free()
                models = new_models()
            self.scheduler.reset(self.scheduler.pool_size)
            self.runner.use(Models(models[0], models[1].drafter))
            setup.verifier, setup.chosen = models

    def _step(self) -> None:
        """Schedule, run, collect. The last step is collected while the device runs this one."""
        try:
            self._wait()
            self._memory.provide()
            work = self.scheduler.schedule()
            self.runner.launch(work)
            _collect(self._uncollected)
        except BaseException as error:  # The device may have consumed the state.
            rows = [*self.scheduler.running, *self.scheduler.waiting]
            affected = rows if isinstance(error, NoMemory) else self.scheduler.running
            jobs = [row.job for row in affected] + [job for job, _ in self._uncollected]
            self._uncollected.clear()
            self._memory.free()
            for job in jobs:
                job.fail(f"Generation was cut short ({first_line(error)}).")
            self.scheduler.drop_ended()
            raise

    def _wait(self) -> None:
        """Wait for the device, and tell the scheduler what it needs to choose the next step."""
        for result in self.runner.wait():
            if isinstance(result, Prefilled):
                self._note_prefill(result)
            else:
                self._note_rounds(result)
        self.scheduler.drop_ended()

    def _note_prefill(self, result: Prefilled) -> None:
        for row, _, _ in result.spans:
            row.job.prefill_seconds += result.seconds
            row.prompt_scores += result.scores.get(row, [])
            if row.decoding and not row.started:
                parts, row.prompt_scores, row.started = row.prompt_scores, [], True
                scores = jax.tree.map(lambda *x: np.concatenate(x), *parts) if parts else None
                self._uncollected.append((row.job, partial(row.job.begin, scores)))
                if row.job.request.params.max_tokens == 0:
                    self.scheduler.release(row)

    def _note_rounds(self, result: Decoded) -> None:
        (rows, size, plan, *_), progress, count, seconds = result
        accepted = np.mean([(own.emitted.origins == ACCEPTED).sum() for own in progress])
        length, busy = max(len(x.tokens) for x in rows), busiest_shard(rows)
        if not result.rounds.guided:  # Such a round says little about the others.
            self.pacer.note_time(plan, size, length, count, seconds, busy)
            self.pacer.note_acceptance(plan, count, float(accepted))
        for row, own in zip(rows, progress, strict=True):
            self.scheduler.advance(row, own.emitted.tokens.tolist(), int(own.backlog))
            self._uncollected.append((row.job, partial(row.job.read, own, plan.shape, seconds)))
            if not own.active:
                if row.job.keeps_drafter_entries:
                    row.job.drafter_entries = self.runner.drafter_pages(row)
                self.scheduler.release(row)

    def _admit_arrivals(self) -> None:
        self.scheduler.add(self._arrived.popleft() for _ in range(len(self._arrived)))

    def _drain(self) -> None:
        self._admit_arrivals()
        while self.scheduler.busy or self.runner.busy:
            self._step()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Take the lock. A thread that has just let it go cannot get ahead of one that waits."""
        refuse_fork()
        with self._next_in_line:
            self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()

    def _dummy_row(self, params: SamplingParams) -> Row:
        return Row(self.job(self.requests.build([0], params), streaming=False), [0], pages=[1])


def _collect(uncollected: Uncollected) -> None:
    """Turn the new tokens into chunks, and deliver them."""
    while uncollected:
        job, read = uncollected[0]
        if not job.over:
            read()
        uncollected.popleft()


def _encode_images(runner: Runner, uncollected: Uncollected, span: Span) -> bool:
    """Return whether the span can run. Its image may have changed since it was checked."""
    if span.row.job.request.pictures:  # The host waits for the vision tower.
        _collect(uncollected)
    try:
        runner.encode_images(span)
    except JspecError as error:
        uncollected.append((span.row.job, partial(span.row.job.fail, str(error))))
        return False
    return True

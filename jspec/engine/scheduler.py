"""Continuous batching: requests wait in a queue, and take slots as these come free."""

import threading
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from functools import partial

import numpy as np

from jspec.decoding.batch import Batch, bucket
from jspec.decoding.logits import Logprobs
from jspec.decoding.round import ACCEPTED
from jspec.decoding.state import Models
from jspec.engine.compilation import Stopwatch, announcing_compilation
from jspec.engine.job import Job
from jspec.engine.outputs import Chunk
from jspec.engine.pacer import Pacer
from jspec.errors import JspecError, first_line
from jspec.meshes import agreed

CHUNKS_PER_STEP = 2  # of prompts, so that a long one does not hold up the streams beside it
FEW_ROWS = 4  # cost little more than one. The batch sizes that are compiled double from here.


class Scheduler:
    def __init__(self, models: Models, pacer: Pacer, slots: int, capacity: int, shrinks: bool):
        """If it `shrinks`, a round runs only the slots in use, which takes more programs."""
        self.pacer = pacer
        self._new_batch = partial(Batch, models, slots, capacity)
        self._batch: Batch | None = None
        self._mesh, self._shrinks = models.verifier.mesh, shrinks
        self._lock = threading.Lock()
        self._arrived: deque[Job] = deque()
        self._waiting: deque[Job] = deque()
        self._entering: tuple[Job, Iterator[None]] | None = None  # with its prompt partly read
        self.running: dict[int, Job] = {}

    @property
    def batch(self) -> Batch:
        self._batch = self._batch or self._new_batch()
        return self._batch

    @property
    def busy(self) -> bool:
        return bool(self._arrived or self._waiting or self._entering or self.running)

    def rows_for(self, slots: int) -> int:
        """Return the size of the round that covers the first `slots`."""
        shards = self.batch.shards
        rows = shards if slots <= shards else bucket(slots, FEW_ROWS * shards)
        return min(rows, self.batch.slots) if self._shrinks else self.batch.slots

    def submit(self, jobs: Sequence[Job]) -> None:
        """Any thread may call this."""
        self._arrived.extend(jobs)

    def run(self, jobs: Sequence[Job]) -> Generator[tuple[int, Chunk], None, None]:
        """Yield (index into `jobs`, chunk). Whichever caller needs a chunk advances every job."""
        ready: deque[tuple[int, Chunk]] = deque()
        for index, job in enumerate(jobs):
            job.deliver = partial(lambda index, chunk: ready.append((index, chunk)), index)
        try:
            # The longest go first, so that none is left to run alone at the end.
            self.submit(sorted(jobs, key=lambda job: -job.request.limit))
            unfinished = len(jobs)
            while unfinished:
                if ready:
                    unfinished -= ready[0][1].finish_reason is not None
                    yield ready.popleft()
                    continue
                with self._lock:
                    if not ready:
                        self.step()
        finally:
            for job in jobs:
                job.cancel()

    def step(self) -> None:
        """Drop what was cancelled, read some prompts, and run a round or a few."""
        try:
            self._sweep()
            for _ in range(CHUNKS_PER_STEP):
                if self._can_admit:
                    self._admit_some()
            # Unless someone is watching, a full batch comes first.
            watched = any(job.streaming for job in self.running.values())
            if self.running and (watched or not self._can_admit):
                self._decode()
        except BaseException as error:  # The device may have consumed the state.
            started = [*self.running.values(), *(self._entering or ())[:1]]
            self._batch, self._entering, self.running = None, None, {}
            for job in started:
                job.fail(f"Generation was cut short ({first_line(error)}).")
            raise

    def _sweep(self) -> None:
        while self._arrived:
            self._waiting.append(self._arrived.popleft())
        self._waiting = deque(job for job in self._waiting if not job.over)
        self.running = {slot: job for slot, job in self.running.items() if not job.over}
        if self._entering and self._entering[0].over:
            self._entering = None

    @property
    def _can_admit(self) -> bool:
        # This must not allocate the batch: if that fails, there has to be a job to fail.
        free = not self.running or len(self.running) < self.batch.slots
        return bool(self._entering or (self._waiting and free))

    def _admit_some(self) -> None:
        if self._entering is None:
            self._entering = (self._waiting[0], self._admit(self._waiting[0]))
            self._waiting.popleft()
        job, chunks = self._entering
        try:
            with job.prefill.running(), announcing_compilation("prefill"):
                try:
                    return next(chunks)
                except StopIteration as end:
                    scores = end.value
            job.begin(scores)
            self._entering = None
        except JspecError as error:  # Its image is no longer what it was.
            self._entering = None
            job.fail(str(error))

    def _admit(self, job: Job) -> Generator[None, None, Logprobs | None]:
        request = job.request
        scores = yield from self.batch.prefill(request.prompt, request.settings, request.pictures)
        if request.params.max_tokens != 0:
            slot = min(set(range(self.batch.slots)) - self.running.keys())
            self.batch.insert(slot)
            self.running[slot] = job
        return scores

    def _compact(self) -> None:
        """Move rows to free slots below them, if that makes the round smaller."""
        rows, shards = self.rows_for(len(self.running)), self.batch.shards
        for source in [slot for slot in self.running if slot >= rows]:
            if free := set(range(source % shards, rows, shards)) - self.running.keys():
                self.batch.move(source, min(free))
                self.running[min(free)] = self.running.pop(source)

    def _decode(self) -> None:
        if not self._can_admit:
            self._compact()
        jobs, pacer, watch = self.running.values(), self.pacer, Stopwatch()
        rows, length = self.rows_for(max(self.running) + 1), max(job.length for job in jobs)
        plan = pacer.choose(rows, length, any(job.request.params.seed is not None for job in jobs))
        # Only the host can see a stop string.
        watched = any(job.streaming or job.request.params.stop for job in jobs)
        rounds = 1 if watched else pacer.rounds_per_call(plan, rows, length)
        with watch.running(), announcing_compilation(f"a round of {plan.shape.nodes} drafts"):
            progress, rounds = self.batch.advance(plan, rounds, self.running, rows)
        # Every process must go on to choose the same plan.
        seconds = float(agreed(np.array(watch.seconds, np.float32), self._mesh))
        accepted = [(progress[slot].emitted.origins == ACCEPTED).sum() for slot in self.running]
        pacer.note_time(plan, rows, length, rounds, seconds)
        pacer.note_acceptance(plan, rounds, float(np.mean(accepted)))
        for slot, job in list(self.running.items()):
            job.read(progress[slot], plan.shape, watch.seconds)
            if job.over:
                del self.running[slot]

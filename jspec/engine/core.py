"""The engine's step: wait for the device, schedule, and launch."""

from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from jspec.decoding.round import ACCEPTED
from jspec.decoding.state import Models, Plan, scopes_for
from jspec.decoding.visual import Images
from jspec.engine import packing
from jspec.engine.cache_memory import CacheMemory, NoMemory
from jspec.engine.draft_sizer import Choice, DraftSizer, FirstGuess
from jspec.engine.guidance import launch_guided
from jspec.engine.measurements import Measurements
from jspec.engine.runner import Runner
from jspec.engine.scheduler import Scheduler
from jspec.engine.scopes import Scopes
from jspec.engine.warmup import warm_up
from jspec.engine.work import (
    Decoded,
    Output,
    Prefilled,
    Rounds,
    Row,
    Span,
    Submission,
    Work,
    busiest_shard,
)
from jspec.errors import JspecError, first_line
from jspec.layers.vision import Tower
from jspec.loading.compilation import Stopwatch
from jspec.loading.limits import Limits
from jspec.loading.notes import Note

# Of decoding, before measurements are saved. The time doubles with each save.
FIRST_SAVE_SECONDS = 0.25
LONGEST_SAVE_SECONDS = 30.0


class EngineCore:
    """Any thread may `submit`. All else is for one thread at a time."""

    def __init__(
        self,
        models: Models,
        plans: Sequence[Plan],
        limits: Limits,
        prefix_caching: bool,
        note: Note | None = None,
    ):
        """`note` keeps the sizer's measurements between runs."""
        drafter = models.drafter
        copies = jax.eval_shape(lambda: drafter.empty_memory(1)) is not None
        self._note = note if len(plans) > 1 else None
        self._unsaved_seconds = 0.0
        self._save_after = FIRST_SAVE_SECONDS
        self.sizer = DraftSizer(plans, limits, FirstGuess.of(models), copies, _read(self._note))
        self.runner = Runner(models, limits)
        self.scheduler = Scheduler(
            limits, self.sizer, prefix_caching, drafter.block_size, drafter.follows_text
        )
        self._scopes = [Scopes(scopes_for(limits.slots) * copies) for _ in range(limits.shards)]
        self.memory = CacheMemory(self.runner, self.scheduler, limits)
        self.outputs: deque[Output] = deque()  # for the front end to take
        self._arrived: deque[Submission] = deque()
        # Of the last step that read pictures, by salt and digest. A picture may span several steps.
        self._embeddings: dict[tuple[str | None, bytes], np.ndarray] = {}

    @property
    def busy(self) -> bool:
        return bool(self._arrived) or self.running

    @property
    def running(self) -> bool:
        """Whether any request that has been admitted is unfinished."""
        return self.scheduler.busy or self.runner.busy

    def submit(self, jobs: Iterable[Submission]) -> None:
        self._arrived.extend(jobs)

    def admit_arrivals(self) -> None:
        self.scheduler.add(self._arrived.popleft() for _ in range(len(self._arrived)))

    def schedule(self) -> Work:
        """Wait for the last step, put its results in `outputs`, and choose the next."""
        for result in self.runner.wait():
            if isinstance(result, Prefilled):
                self._note_prefill(result)
            else:
                self._note_rounds(result)
        for row in self.scheduler.running:
            if row.job.over:
                self._learn_answer(row)
        self.scheduler.drop_ended()
        if not self.scheduler.busy:
            self._embeddings = {}
        if self.scheduler.busy and not self.runner.allocated:
            self._read_ahead()
        self.memory.provide()
        return self.scheduler.schedule()

    def launch(self, work: Work) -> None:
        """Return while the device works, though only after any pictures have been encoded."""
        runner = self.runner
        if (images := self._encode_images(work.spans)) is None:
            # The scheduler has offered pages for reuse that now will not be written.
            return self.scheduler.reset(self.scheduler.pool_size)
        for row in work.admitted:
            row.prompt_scores = []
            salts = {x.job.cache_salt for x in self.scheduler.running if x.shard == row.shard}
            runner.admit(row, self._scopes[row.shard].enter(row.job.cache_salt, salts))
        if work.spans:
            runner.prefill(work.spans, packing.chunk_shape(work.spans, runner.limits), images)
        if rounds := work.rounds:
            if rounds.catch_up:
                runner.catch_up(rounds, rounds.catch_up)
            if rounds.guided:
                launch_guided(runner, rounds)
            else:
                runner.decode(rounds)
        runner.give_way()

    def abort(self, error: BaseException) -> None:
        """Fail the requests of a step that raised. The device may have consumed the state."""
        scheduler = self.scheduler
        rows = [*scheduler.running, *(scheduler.waiting if isinstance(error, NoMemory) else ())]
        failed = [Output(*x[:3]) for x in self.outputs] + list(map(Output.of, rows))
        message = f"Generation was cut short ({first_line(error)})."
        self.outputs = deque(output._replace(error=message) for output in failed)
        self.memory.free()

    def warm_up(
        self, job: Submission, tower: Tower | None, grammars: bool, predictions: bool
    ) -> None:
        """Take the whole pool, and compile the programs. No request may be running."""
        try:
            warm_up(self.runner, self.memory, self.sizer, tower, job, grammars, predictions)
        except BaseException:  # The device may have consumed the state.
            self.runner.free()
            raise
        self.scheduler.shrinks = True

    def use(self, models: Models) -> None:
        """Take new weights, and forget all but the learned drafts of the old ones."""
        self._embeddings = {}
        self.scheduler.reset(self.scheduler.pool_size)
        self.runner.use(models)

    def _read_ahead(self) -> None:
        """A lone request's round is the largest program, so it loads while the cache is made."""
        plan, _ = self.sizer.usual(1)
        call = self.runner.rounds_call(Rounds([], 1, plan, 1))
        self.runner.read_ahead([call], self.scheduler.pool_size)

    def _encode_images(self, spans: Sequence[Span]) -> dict[Row, Images] | None:
        """Return `None` if an image has changed since it was checked. That fails its request."""
        held = {}
        images = {}
        for row, start, end in (span for span in spans if span.row.job.pictures):
            embeddings = {}
            for picture in (x for x in row.job.pictures if x.start < end and start < x.end):
                key = (row.job.cache_salt, picture.digest)
                if key not in self._embeddings:
                    try:
                        with (watch := Stopwatch()).running():
                            self._embeddings[key] = self.runner.encode_image(picture.tile())
                    except JspecError as error:
                        self.outputs.append(Output.of(row, error=str(error)))
                        return None
                    row.prefill_seconds += watch.seconds
                embeddings[picture] = held[key] = self._embeddings[key]
            images[row] = Images(row.job.pictures, embeddings)
        self._embeddings = held or self._embeddings
        return images

    def _note_prefill(self, result: Prefilled) -> None:
        for row, _, _ in result.spans:
            row.prefill_seconds += result.seconds
            row.prompt_scores += result.scores.get(row, [])
            if row.decoding and not row.started:
                parts = row.prompt_scores
                scores = jax.tree.map(lambda *x: np.concatenate(x), *parts) if parts else None
                self.outputs.append(Output.of(row, prompt_scores=scores))
                row.prompt_scores = []
                row.started = True
                if not row.job.generates:
                    self.scheduler.release(row)

    def _note_rounds(self, result: Decoded) -> None:
        (rows, _, plan, *_), progress, _, seconds = result
        self._measure(result)
        for row, new in zip(rows, progress, strict=True):
            self.scheduler.advance(row, new.emitted.tokens.tolist(), int(new.backlog))
            keeps = row.job.keeps_drafter_entries and not new.active
            output = Output.of(
                row,
                progress=new,
                draft_size=plan.shape.nodes,
                decode_seconds=seconds,
                error=row.guide.error if row.guide else None,
                drafter_entries=self.runner.drafter_pages(row) if keeps else None,
            )
            self.outputs.append(output)
            if not new.active:
                row.guide = None
                self._learn_answer(row)
                self.scheduler.release(row)

    def _learn_answer(self, row: Row) -> None:
        self._scopes[row.shard].add_answer(row.job.cache_salt, row.tokens, len(row.job.prompt))

    def _measure(self, result: Decoded) -> None:
        rounds, progress, count, seconds = result
        if rounds.load is None:  # A grammar or a prediction says little about other rounds.
            return
        choice = Choice(rounds.plan, rounds.price)
        self.sizer.note_time(rounds.load, busiest_shard(rounds.rows), choice, count, seconds)
        for drafted in {row.drafted for row in rounds.rows if rounds.plan.shape.nodes}:
            pairs = zip(rounds.rows, progress, strict=True)
            own: list[Any] = [x.emitted for row, x in pairs if row.drafted == drafted]
            accepted = [[y[x.origins == ACCEPTED] for y in x.sources] for x in own]
            ranks, chances = map(np.concatenate, zip(*accepted, strict=True))
            self.sizer.note_acceptance(choice, drafted, count, len(own), ranks, chances)
        self._unsaved_seconds += seconds
        ended = not all(x.active for x in progress)
        if self._note and self._unsaved_seconds >= (
            self._save_after if ended else LONGEST_SAVE_SECONDS
        ):
            self._note.write(self.sizer.measured.as_json())
            self._unsaved_seconds = 0.0
            self._save_after = min(2 * self._save_after, LONGEST_SAVE_SECONDS)


def _read(note: Note | None) -> Measurements | None:
    with suppress(KeyError, TypeError, ValueError):  # A note that makes no sense holds nothing.
        if note and (content := note.read()):
            return Measurements.from_json(content)
    return None

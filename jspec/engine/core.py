"""The engine's step: wait for the device, schedule, and launch."""

from collections import deque
from collections.abc import Iterable, Sequence

import jax
import numpy as np

from jspec.decoding.round import ACCEPTED
from jspec.decoding.state import Models, Plan
from jspec.decoding.visual import Images
from jspec.engine import packing
from jspec.engine.cache_memory import CacheMemory, NoMemory
from jspec.engine.costs import Costs
from jspec.engine.draft_sizer import DraftSizer
from jspec.engine.guidance import launch_guided
from jspec.engine.runner import Runner
from jspec.engine.scheduler import Scheduler
from jspec.engine.warmup import warm_up
from jspec.engine.work import Decoded, Output, Prefilled, Row, Span, Submission, Work, busiest_shard
from jspec.errors import JspecError, first_line
from jspec.layers.vision import Tower
from jspec.loading.compilation import Stopwatch
from jspec.loading.limits import Limits


class EngineCore:
    """Any thread may `submit`. All else is for one thread at a time."""

    def __init__(self, models: Models, plans: Sequence[Plan], limits: Limits, prefix_caching: bool):
        costs = Costs.of(models) if len(plans) > 1 else None
        self.sizer = DraftSizer(plans, costs, limits.draft_shapes)
        self.runner = Runner(models, limits)
        self.scheduler = Scheduler(limits, self.sizer, prefix_caching, models.drafter.block_size)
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
        self.scheduler.drop_ended()
        if not self.scheduler.busy:
            self._embeddings = {}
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
            runner.admit(row)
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

    def warm_up(self, job: Submission, tower: Tower | None, grammars: bool) -> None:
        """Take the whole pool, and compile and time the programs. No request may be running."""
        self.memory.take_all()
        try:
            warm_up(self.runner, self.sizer, tower, job, grammars)
        except BaseException:  # The device may have consumed the state.
            self.runner.free()
            raise
        self.scheduler.shrinks = True

    def use(self, models: Models) -> None:
        """Take new weights, and forget all that the old ones computed."""
        self._embeddings = {}
        self.scheduler.reset(self.scheduler.pool_size)
        self.runner.use(models)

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
        (rows, size, plan, *_), progress, count, seconds = result
        if not result.rounds.guided:  # Such a round says little about the others.
            accepted = np.mean([(x.emitted.origins == ACCEPTED).sum() for x in progress])
            length = max(len(row.tokens) for row in rows)
            self.sizer.note_time(plan, size, length, count, seconds, busiest_shard(rows))
            self.sizer.note_acceptance(plan, count, float(accepted))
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
                self.scheduler.release(row)

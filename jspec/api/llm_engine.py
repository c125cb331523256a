"""What every front end shares: it hands requests to the core, and makes chunks of its output."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import jax
import numpy as np

from jspec.api.collapse import CollapseWatch
from jspec.api.forks import refuse_fork
from jspec.api.job import Job, completion
from jspec.api.outputs import Chunk, Completion
from jspec.api.params import SamplingParams
from jspec.api.requests import Request, RequestBuilder, default_params
from jspec.decoding.programs import ModelDef
from jspec.decoding.state import Models, Plan
from jspec.drafters.tree import Shape
from jspec.engine.core import EngineCore
from jspec.engine.work import Owner
from jspec.errors import JspecError
from jspec.loading.drafter_choice import no_drafter
from jspec.loading.limits import unless_out_of_memory
from jspec.loading.placement import is_traced
from jspec.loading.saving import save_model
from jspec.loading.setup import Setup
from jspec.loading.updates import Arrays, NewWeights

if TYPE_CHECKING:
    from jspec.distillation.following import DrafterTraining, Follower


class LLMEngine:
    """Any thread may call any method. One of them steps at a time."""

    def __init__(self, setup: Setup):
        self.setup = setup
        self.core = EngineCore(
            self.models, setup.plans, setup.limits, setup.prefix_caching, setup.note
        )
        vocab = setup.verifier.config.vocab_size
        defaults = default_params(setup.checkpoint)
        drafts = self.plan.verification == "coupled" or self.plan.shape.nodes > 0
        length = setup.limits.max_model_len
        self.requests = RequestBuilder(setup.reader, vocab, length, defaults, drafts)
        self.watch = CollapseWatch(setup.chosen, self.core.sizer)
        self._lock = threading.Lock()
        self._next_in_line = threading.Lock()
        self._warm = False
        self._follower: Follower | None = None

    @property
    def models(self) -> Models:
        return Models(self.setup.verifier, self.setup.chosen.drafter)

    @property
    def plan(self) -> Plan:
        """The one with the largest draft."""
        return self.setup.plans[-1]

    @property
    def busy(self) -> bool:
        return self.core.busy

    def variant(self, **changes: Any) -> "LLMEngine":
        """Return an engine on the same weights, with other fields of `Setup` and its own cache.

        It measures and learns afresh.
        """
        return LLMEngine(replace(self.setup, note=None, **changes))

    def without_drafter(self) -> "LLMEngine":
        plain = replace(self.plan, shape=Shape.chain(0), prunes=False)
        return self.variant(chosen=no_drafter(self.setup.verifier.config.vocab_size), plans=[plain])

    def report(self, say: Callable[[str], None]) -> None:
        say(f"Loaded {self.setup.description}.")
        if self.setup.suggestion:
            say(self.setup.suggestion)

    def job(self, request: Request, streaming: bool) -> Job:
        return Job(request, self.setup.reader.tokenizer, self.plan.shape.depth, streaming)

    def submit(self, jobs: Sequence[Job]) -> None:
        self.core.submit(jobs)

    def step(self) -> None:
        with self._turn():
            self.core.admit_arrivals()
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
                        self.core.admit_arrivals()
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

    def warmup(self, serving: bool = False) -> None:
        """Take the whole pool and compile, if `serving` also for grammars and predictions."""
        with self._turn():
            if not self._warm:
                self._drain()
                # A key as the seed also compiles what turns one into a request's seed.
                zeros = jax.device_put(np.zeros(2, np.uint32))
                key = jax.random.wrap_key_data(zeros, impl="threefry2x32")
                request = self.requests.build([0], SamplingParams(temperature=0, seed=key))
                guided = serving and self.requests.prepare_grammars()
                tower = self.setup.verifier.vision
                self.core.warm_up(self.job(request, False), tower, guided, serving)
                self._warm = True

    def update_weights(self, arrays: Arrays) -> None:
        """Requests that were submitted before this finish first, on the weights they began with."""
        with self._turn():
            model, _ = ModelDef.of(self.models)
            update = partial(
                NewWeights(self.setup, arrays, _untraced).applied_to, model, self.models
            )
            self._drain()
            # The cache is kept if there is room, since a hole of its size may not be found again.
            if (models := unless_out_of_memory(update)) is None:
                self.core.runner.free()
                models = update()
            self._use(models)

    def train_drafter(self, texts: Sequence[Any], steps: int) -> "DrafterTraining":
        from jspec.distillation.following import Follower  # Only this needs optax.

        with self._turn():
            self._follower = self._follower or Follower(self.setup)
            self._drain()
            drafter, report = self._follower.train(texts, steps)
            if report.kept:
                self._use(Models(self.setup.verifier, drafter))
                self.setup.head_follows = True
            return report

    def save(self, folder: object, overwrite: bool) -> None:
        with self._turn():
            save_model(self.setup, folder, overwrite)

    def _use(self, models: Models) -> None:
        self.core.use(models)
        self.setup.verifier = models.verifier
        self.setup.chosen = self.setup.chosen._replace(drafter=models.drafter)

    def _step(self) -> None:
        """The last step's output is collected while the device runs this one."""
        try:
            work = self.core.schedule()
            if any(span.row.job.pictures for span in work.spans):  # Then `launch` takes long.
                self._collect()
            self.core.launch(work)
            self._collect()
        except BaseException as error:
            self.core.abort(error)
            self._collect()
            self.core.scheduler.drop_ended()
            raise

    def _collect(self) -> None:
        outputs = self.core.outputs
        while outputs:
            cast(Job, outputs[0].job).take(outputs[0])
            outputs.popleft()  # Only now, so that Ctrl-C cannot lose it.

    def _drain(self) -> None:
        self.core.admit_arrivals()
        while self.core.running:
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


def _untraced(arrays: Sequence[Any]) -> None:
    if is_traced(arrays):
        raise JspecError("Inside jit or grad, use functional.update_weights.")

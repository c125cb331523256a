"""The thread that steps the engine, and the delivery of its output to the event loop."""

import asyncio
import logging
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import partial

from jspec.api.llm_engine import LLMEngine
from jspec.api.outputs import Chunk
from jspec.api.requests import Request
from jspec.engine.work import Owner
from jspec.errors import first_line
from jspec.server.errors import Refusal
from jspec.server.metrics import Metrics

logger = logging.getLogger("jspec")

MAX_HELD = 2**22  # tokens and logprobs of one reply that have not been sent


class Worker:
    """Owns the engine thread. Everything here but `_work` runs on the event loop."""

    def __init__(self, engine: LLMEngine, max_queue: int):
        engine.warmup(serving=True)
        self.engine = engine
        self.room = engine.setup.limits.max_num_seqs + max_queue
        self.orders: set[Order] = set()
        self.metrics = Metrics(engine.plan.shape.depth)
        self.metrics.running.set_function(lambda: len(engine.core.scheduler.running))
        self.metrics.waiting.set_function(
            lambda: max(self._unfinished - len(engine.core.scheduler.running), 0)
        )
        self._wake = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._work, name="jspec", daemon=True)
        self._thread.start()

    @property
    def _unfinished(self) -> int:
        return sum(len(order.unfinished) for order in list(self.orders))

    def check_health(self) -> None:
        if self._stopping or not self._thread.is_alive():
            raise Refusal(503, "The server is shutting down.")

    def check_room(self, client: str, choices: int) -> None:
        """No other request counts for more than this one, and no other client than this one's."""
        self.check_health()
        if choices > self.room:
            raise Refusal(400, f"A request may ask for {self.room} choices, not {choices}.", "n")
        demand = choices
        others = Counter[str]()
        for order in self.orders:
            if order.client == client:
                demand += min(len(order.unfinished), choices)
            else:
                others[order.client] += len(order.unfinished)
        if demand + sum(min(count, demand) for count in others.values()) > self.room:
            raise Refusal(429, "The queue is full; try again shortly.", code="queue_full")

    def submit(self, client: str, requests: Sequence[Request], streamed: bool) -> "Order":
        self.check_room(client, len(requests))
        top = requests[0].params.prompt_logprobs
        if top is not None and sum(len(x.prompt) for x in requests) * (top + 1) > MAX_HELD:
            message = f"An echo may hold {MAX_HELD:,} logprobs; ask for fewer in each request."
            raise Refusal(400, message, "logprobs")
        order = Order(self, client, requests, streamed)
        self.orders.add(order)
        self.engine.submit(order.jobs)
        self._wake.set()
        return order

    def stop(self) -> None:
        """End every reply with an error, so that no reader is left waiting."""
        self._stopping = True
        self._wake.set()
        for order in list(self.orders):
            order.close(Refusal(503, "The server is shutting down."))

    def join(self) -> None:
        self.stop()
        self._thread.join()

    def _work(self) -> None:
        while not self._stopping:
            if not self.engine.busy:
                self._wake.wait()
                self._wake.clear()
                continue
            try:
                self.engine.step()
            except Exception as error:  # The engine has failed the running requests, and can go on.
                logger.warning("A round failed: %s", first_line(error))


class Order:
    """The choices of one HTTP request."""

    def __init__(self, worker: Worker, client: str, requests: Sequence[Request], streamed: bool):
        self.client = client
        self._worker = worker
        self._streamed = streamed
        self._held = 0
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[tuple[int, Chunk] | Refusal] = asyncio.Queue()
        self._started = time.perf_counter()
        # Mark every job as streaming, so that the engine returns to the host after each round, and
        # notices a new or cancelled request within one round.
        self.jobs = [worker.engine.job(request, streaming=True) for request in requests]
        self.unfinished = set(range(len(requests)))
        self._unheard = set(self.unfinished)
        owner = Owner(client, object())
        for index, job in enumerate(self.jobs):
            job.owner = owner
            job.deliver = partial(self._deliver, index)

    async def chunks(self) -> AsyncIterator[tuple[int, Chunk]]:
        """Yield (choice, chunk) until all have finished, or raise a `Refusal`."""
        while self.unfinished or not self._queue.empty():
            if isinstance(item := await self._queue.get(), Refusal):
                raise item
            if self._streamed:
                self._held -= _size(item[1])
            yield item

    def close(self, reason: Refusal) -> None:
        """Free the slots, and wake the reader."""
        self._worker.orders.discard(self)
        for job in self.jobs:
            job.cancel()
        if self.unfinished:
            self._worker.metrics.requests.labels("cancelled").inc(len(self.unfinished))
            self.unfinished.clear()
            self._queue.put_nowait(reason)

    def _deliver(self, index: int, chunk: Chunk) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._receive, index, chunk)

    def _receive(self, index: int, chunk: Chunk) -> None:
        if index not in self.unfinished:
            return
        metrics = self._worker.metrics
        metrics.generation_tokens.inc(len(chunk.token_ids))
        if index in self._unheard:
            self._unheard.remove(index)
            metrics.first_token.observe(time.perf_counter() - self._started)
            metrics.prompt_tokens.inc(len(self.jobs[index].request.prompt))
        if chunk.stats:
            self.unfinished.remove(index)
            metrics.requests.labels(chunk.finish_reason).inc()
            metrics.note(chunk.stats)
        self._worker.engine.watch.note(self.jobs[index], chunk)
        self._queue.put_nowait(Refusal(500, chunk.error) if chunk.error else (index, chunk))
        if chunk.error:
            self.close(Refusal(500, chunk.error))
        self._held += _size(chunk)
        if self._held > MAX_HELD:
            message = f"Over {MAX_HELD:,} tokens and logprobs are unsent; read them as a stream."
            self.close(Refusal(400, message, "stream"))


def _size(chunk: Chunk) -> int:
    return len(chunk.token_ids) + sum(len(record.top) for record in chunk.logprobs or ())

"""Reading a request's body within limits of time and memory, which one client cannot use up."""

import asyncio
import json
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from fastapi import Request
from starlette.requests import ClientDisconnect

from jspec.errors import first_line
from jspec.server.errors import Refusal, client_left

MAX_BODY_BYTES = 16 * 2**20
SMALL_BODY_BYTES = 2**16
# Parsed, each of these takes far more memory than its text.
MAX_VALUES = 2**21
MAX_STRINGS_AND_CONTAINERS = 2**18 + 2**10  # enough for a logit_bias on the largest vocabularies
PATIENCE = 10.0  # seconds without a byte of the request
SLOWEST_UPLOAD = 2**14  # bytes a second
TURNS = 2  # that one client has at a time
TURN_SECONDS = 60.0  # that a request waits for one


class Turns:
    """Lets each client do only a little costly work at a time, and no one wait for another's."""

    def __init__(self, most_waiting: int):
        self._most_waiting = most_waiting
        self._semaphores: dict[str, asyncio.Semaphore] = {}
        self._requests = Counter[str]()

    @asynccontextmanager
    async def take(self, client: str) -> AsyncIterator[None]:
        busy = Refusal(
            429, "Too many large requests at once; try again shortly.", code="queue_full"
        )
        if self._requests[client] >= self._most_waiting + TURNS:
            raise busy
        semaphore = self._semaphores.setdefault(client, asyncio.Semaphore(TURNS))
        self._requests[client] += 1
        try:
            try:
                async with asyncio.timeout(TURN_SECONDS):
                    await semaphore.acquire()
            except TimeoutError:
                raise busy from None
            try:
                yield
            finally:
                semaphore.release()
        finally:
            self._requests[client] -= 1
            if not self._requests[client]:
                del self._requests[client], self._semaphores[client]


async def read_body(request: Request, client: str, turns: Turns, held: AsyncExitStack) -> bytearray:
    """A large body is read in one of its client's `turns`, which lasts as long as `held`."""
    too_large = Refusal(413, f"The body is over {MAX_BODY_BYTES:,} bytes.", code="body_too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    now = asyncio.get_running_loop().time
    try:
        async with asyncio.timeout(PATIENCE) as timeout:
            async for part in request.stream():
                deadline = (timeout.when() or 0) + len(part) / SLOWEST_UPLOAD
                if len(data) <= SMALL_BODY_BYTES < len(data) + len(part):
                    timeout.reschedule(None)
                    await held.enter_async_context(turns.take(client))
                    deadline = now() + PATIENCE
                timeout.reschedule(min(deadline, now() + PATIENCE))
                data += part
                if len(data) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise Refusal(408, "The body did not arrive in time.", code="body_timeout") from None
    except ClientDisconnect:
        raise client_left() from None
    return data


def parse_json(data: bytearray) -> dict[str, Any]:
    """Empty `data`, and return the object that it held."""
    _check_counts(data)
    try:
        text = data.decode("utf-8-sig")
        data.clear()
        given = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"The body is not JSON: {first_line(error)}.") from None
    if not isinstance(given, dict):
        raise Refusal(400, "The body must be a JSON object.")
    return given


def _check_counts(data: bytearray) -> None:
    """Count without parsing. Once escapes are gone, every other quote starts a string."""
    plain = bytes(data).replace(b"\\\\", b"").replace(b'\\"', b"")
    objects = plain.count(b'"') // 2
    values = 0
    if objects <= MAX_STRINGS_AND_CONTAINERS:
        outside = b"".join(plain.split(b'"')[::2])
        objects += outside.count(b"[") + outside.count(b"{")
        values = outside.count(b",")
    if objects > MAX_STRINGS_AND_CONTAINERS or values > MAX_VALUES:
        raise Refusal(
            413,
            f"The body has over {MAX_STRINGS_AND_CONTAINERS:,} keys, strings, lists and objects, "
            f"or over {MAX_VALUES:,} values.",
            code="body_too_large",
        )

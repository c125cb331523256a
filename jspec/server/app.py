"""The routes."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from jspec.engine.outputs import Chunk
from jspec.engine.params import SamplingParams
from jspec.server.bodies import ChatBody, TextBody
from jspec.server.errors import Refusal
from jspec.server.prompts import prepare
from jspec.server.replies import Reply
from jspec.server.wire import DONE, event, json_response
from jspec.server.worker import Order, Worker
from jspec.text.templates import ChatOptions

MAX_BODY_BYTES = 16 * 2**20
GONE = 499  # nginx's "client closed request" status; the client never sees it


def create_app(
    worker: Worker, name: str, defaults: SamplingParams, chat: ChatOptions, api_key: str | None
) -> FastAPI:
    """Serve the model as `name`. `defaults` and `chat` hold for what a request leaves out."""
    app = FastAPI(openapi_url=None)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "jspec"}
    card["max_model_len"] = worker.engine.setup.limits.max_model_len
    watchers: set[asyncio.Task[None]] = set()

    async def authorise(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
        if api_key and not (
            scheme.lower() == b"bearer" and secrets.compare_digest(key.strip(), api_key.encode())
        ):
            raise Refusal(401, "The API key is missing or wrong.", code="invalid_api_key")

    def check_model(asked: str | None) -> None:
        if asked not in (None, name):
            raise Refusal(
                404, f"This server has only the model {name}.", "model", "model_not_found"
            )

    async def complete(request: Request, kind: type[ChatBody | TextBody]) -> Response:
        body = await run_in_threadpool(kind.parse, await _read(request))
        check_model(body.model)
        params = body.params(defaults)
        worker.check_room(params.n * (len(body.prompts()) if isinstance(body, TextBody) else 1))
        reply = await run_in_threadpool(prepare, worker.engine, name, body, params, chat)
        order = worker.submit(reply.requests)
        watchers.add(watcher := asyncio.create_task(_close_when_over(request, order)))
        watcher.add_done_callback(watchers.discard)
        if body.stream:
            usage = bool(body.stream_options and body.stream_options.include_usage)
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(
                _events(order, reply, usage), 200, headers, "text/event-stream"
            )
        chunks: list[list[Chunk]] = [[] for _ in reply.requests]
        async for index, chunk in order.chunks():
            chunks[index].append(chunk)
        return await run_in_threadpool(lambda: json_response(reply.whole(chunks)))

    v1 = APIRouter(prefix="/v1", dependencies=[Depends(authorise)])

    @v1.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await complete(request, ChatBody)

    @v1.post("/completions")
    async def completions(request: Request) -> Response:
        return await complete(request, TextBody)

    @v1.get("/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @v1.get("/models/{asked:path}")
    async def model(asked: str) -> Response:
        check_model(asked)
        return json_response(card)

    @app.get("/health")
    async def health() -> Response:
        worker.check_room(0)
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(worker.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    app.include_router(v1)
    for kind in (Refusal, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    return app


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}.")
    return (error if isinstance(error, Refusal) else Refusal(500, "Internal error.")).response()


async def _read(request: Request) -> bytes:
    too_large = Refusal(413, f"The body is over {MAX_BODY_BYTES:,} bytes.", code="body_too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async for part in request.stream():
            data += part
            if len(data) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise Refusal(GONE, "The client left.") from None
    return bytes(data)


async def _close_when_over(request: Request, order: Order) -> None:
    """Close the order on `http.disconnect`, sent when the client leaves or the reply is done."""
    try:
        while (await request.receive())["type"] != "http.disconnect":
            pass
    finally:
        order.close(Refusal(GONE, "The client left."))


async def _events(order: Order, reply: Reply, usage: bool) -> AsyncIterator[str]:
    try:
        async for index, chunk in order.chunks():
            yield event(reply.streamed(index, chunk) | ({"usage": None} if usage else {}))
        if usage:
            yield event(reply.usage_piece())
    except Refusal as refusal:
        yield event(refusal.body)
    yield DONE

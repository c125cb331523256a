"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from jspec.api.outputs import Chunk
from jspec.api.params import SamplingParams
from jspec.server.access import Access
from jspec.server.bodies import Body, ChatBody, TextBody
from jspec.server.errors import Refusal, client_left
from jspec.server.intake import Turns, parse_json, read_body
from jspec.server.prompts import prepare
from jspec.server.replies import Reply
from jspec.server.wire import DONE, event, json_response
from jspec.server.worker import Order, Worker
from jspec.text.templates import ChatOptions


def create_app(
    worker: Worker, name: str, defaults: SamplingParams, chat: ChatOptions, access: Access
) -> FastAPI:
    """Serve the model as `name`. `defaults` and `chat` hold for what a request leaves out."""

    async def check_browser(request: Request) -> None:
        access.check_browser(request)

    async def authorise(request: Request) -> None:
        request.state.client = access.client(request)

    app = FastAPI(openapi_url=None, dependencies=[Depends(check_browser)])
    if access.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
        )
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "jspec"}
    card["max_model_len"] = worker.engine.setup.limits.max_model_len
    watchers: set[asyncio.Task[None]] = set()
    uploads = Turns(worker.room)
    preparations = Turns(worker.room)

    def check_model(asked: str | None) -> None:
        if asked not in (None, name):
            raise Refusal(
                404, f"This server has only the model {name}.", "model", "model_not_found"
            )

    async def accept(request: Request, kind: type[ChatBody | TextBody]) -> tuple[Body, Reply]:
        client = request.state.client
        async with AsyncExitStack() as held:
            data = await read_body(request, client, uploads, held)
            body = await run_in_threadpool(lambda: kind.parse(parse_json(data)))
            check_model(body.model)
            params = await run_in_threadpool(
                body.params, defaults, access.salt(request, client, body)
            )
            prompts = len(body.prompts()) if isinstance(body, TextBody) else 1
            worker.check_room(client, params.n * prompts)
            if body.is_slow_to_prepare:
                await held.enter_async_context(preparations.take(client))
            if await request.is_disconnected():
                raise client_left()
            return body, await run_in_threadpool(prepare, worker.engine, name, body, params, chat)

    async def complete(request: Request, kind: type[ChatBody | TextBody]) -> Response:
        body, reply = await accept(request, kind)
        order = worker.submit(request.state.client, reply.requests, body.stream)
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
        # Each choice's records are made and dropped in turn.
        pairs = zip(order.jobs, chunks, strict=True)
        choices = (list(map(job.with_prompt_logprobs, parts)) for job, parts in pairs)
        return await run_in_threadpool(lambda: json_response(reply.whole(choices)))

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
        worker.check_health()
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


async def _close_when_over(request: Request, order: Order) -> None:
    """Close the order on `http.disconnect`, sent when the client leaves or the reply is done."""
    try:
        while (await request.receive())["type"] != "http.disconnect":
            pass
    finally:
        order.close(client_left())


async def _events(order: Order, reply: Reply, usage: bool) -> AsyncIterator[str]:
    def piece(index: int, chunk: Chunk) -> str:
        chunk = order.jobs[index].with_prompt_logprobs(chunk)
        return event(reply.streamed(index, chunk) | ({"usage": None} if usage else {}))

    try:
        async for index, chunk in order.chunks():
            if chunk._prompt_scores is None:
                yield piece(index, chunk)
            else:
                yield await run_in_threadpool(piece, index, chunk)
        if usage:
            yield event(reply.usage_piece())
    except Refusal as refusal:
        yield event(refusal.body)
    yield DONE

"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import Response, StreamingResponse
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from jspec.api.outputs import Chunk
from jspec.api.params import SamplingParams
from jspec.server import messages, responses, tokens
from jspec.server.access import Access
from jspec.server.bodies import Body, ChatBody, TextBody
from jspec.server.errors import Refusal, client_left
from jspec.server.intake import Turns, parse_json, read_body
from jspec.server.prompts import prepare
from jspec.server.replies import Json, Reply
from jspec.server.wire import json_response
from jspec.server.worker import Order, Worker
from jspec.text.templates import ChatOptions

Parse = Callable[[Json], Body]


def create_app(
    worker: Worker,
    names: Sequence[str],
    defaults: SamplingParams,
    chat: ChatOptions,
    access: Access,
) -> FastAPI:
    """`defaults` and `chat` hold for what a request leaves out. Replies carry the first name."""
    engine = worker.engine
    name = names[0]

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
        if asked not in (None, *names):
            message = f"This server has only the model {' or '.join(names)}."
            raise Refusal(404, message, "model", "model_not_found")

    async def accept(request: Request, parse: Parse) -> tuple[Body, Reply]:
        client = request.state.client
        async with AsyncExitStack() as held:
            data = await read_body(request, client, uploads, held)
            body = await run_in_threadpool(lambda: parse(parse_json(data)))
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

    async def complete(request: Request, parse: Parse) -> Response:
        body, reply = await accept(request, parse)
        order = worker.submit(request.state.client, reply.requests, body.stream)
        watchers.add(watcher := asyncio.create_task(_close_when_over(request, order)))
        watcher.add_done_callback(watchers.discard)
        if body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(_events(order, reply), 200, headers, "text/event-stream")
        chunks: list[list[Chunk]] = [[] for _ in reply.requests]
        async for index, chunk in order.chunks():
            chunks[index].append(chunk)
        # Each choice's records are made and dropped in turn.
        pairs = zip(order.jobs, chunks, strict=True)
        choices = (list(map(job.with_prompt_logprobs, parts)) for job, parts in pairs)
        return await run_in_threadpool(lambda: json_response(reply.whole(choices)))

    async def count(request: Request, parse: Callable[[Json], Any], answer: Any) -> Response:
        """Answer with the tokenizer alone. A body that is parsed so has a `model`."""
        client = request.state.client
        async with AsyncExitStack() as held:
            data = await read_body(request, client, uploads, held)
            body = await run_in_threadpool(lambda: parse(parse_json(data)))
            check_model(body.model)
            await held.enter_async_context(preparations.take(client))
            return await run_in_threadpool(lambda: json_response(answer(engine, body, chat)))

    keyed = APIRouter(dependencies=[Depends(authorise)])

    def post(path: str, handle: Callable[..., Awaitable[Response]], *arguments: Any) -> None:
        async def endpoint(request: Request) -> Response:
            return await handle(request, *arguments)

        keyed.post(path)(endpoint)

    post("/v1/chat/completions", complete, ChatBody.parse)
    post("/v1/completions", complete, TextBody.parse)
    post("/v1/responses", complete, responses.as_chat)
    post("/v1/messages", complete, messages.as_chat)
    post("/v1/messages/count_tokens", count, messages.as_chat, tokens.count_tokens)
    post("/tokenize", count, tokens.parse_tokenize, tokens.tokenize)
    post("/detokenize", count, tokens.DetokenizeBody.parse, tokens.detokenize)

    @keyed.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card | {"id": x} for x in names]})

    @keyed.get("/v1/models/{asked:path}")
    async def model(asked: str) -> Response:
        check_model(asked)
        return json_response(card | {"id": asked})

    @app.get("/health")
    async def health() -> Response:
        worker.check_health()
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(worker.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    routes = ", ".join(
        f"{min(x.methods or ())} {x.path_format}"
        for x in (*keyed.routes, *app.routes)
        if isinstance(x, APIRoute)
    )

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = Refusal(error.status_code, f"{error.detail}. The routes are {routes}.")
        refusal = error if isinstance(error, Refusal) else Refusal(500, "Internal error.")
        if request.url.path == "/v1/responses":
            refusal.param = responses.OWN_NAMES.get(refusal.param or "", refusal.param)
        return refusal.response(request.url.path)

    app.include_router(keyed)
    for kind in (Refusal, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    return app


async def _close_when_over(request: Request, order: Order) -> None:
    """Close the order on `http.disconnect`, sent when the client leaves or the reply is done."""
    try:
        while (await request.receive())["type"] != "http.disconnect":
            pass
    finally:
        order.close(client_left())


async def _events(order: Order, reply: Reply) -> AsyncIterator[str]:
    def piece(index: int, chunk: Chunk) -> str:
        return reply.events(index, order.jobs[index].with_prompt_logprobs(chunk))

    try:
        yield reply.opening()
        async for index, chunk in order.chunks():
            if chunk._prompt_scores is None:
                yield piece(index, chunk)
            else:
                yield await run_in_threadpool(piece, index, chunk)
        yield reply.closing()
    except Refusal as refusal:
        yield reply.failure(refusal)

"""OpenAI's Responses API, as a translation to a chat and from its chunks. It stores nothing."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, takewhile
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from jspec.api.requests import Request
from jspec.server.blocks import Block, BlockReply
from jspec.server.bodies import ChatBody, Effort, Label, Strict
from jspec.server.errors import Refusal
from jspec.server.replies import Json
from jspec.text.conversations import joined
from jspec.text.openai_fields import REQUEST_LABELS
from jspec.text.tokenizer import Tokenizer

STORED = ("previous_response_id", "conversation", "prompt", "background")
SAME = ["model", "stream", "temperature", "top_p", "top_k", "seed", "parallel_tool_calls"]
SAME += ["user", "safety_identifier", "cache_salt", "chat_template_kwargs"]
OWN_NAMES = {"messages": "input", "response_format": "text.format"}  # for a refusal's `param`


class Text(Strict):
    labels: ClassVar = ("annotations", "logprobs", "parsed")
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str

    def as_chat(self) -> Json:
        return {"type": "text", "text": self.text}


class Image(Strict):
    labels: ClassVar = ("detail",)
    type: Literal["input_image"]
    image_url: str

    def as_chat(self) -> Json:
        return {"type": "image_url", "image_url": {"url": self.image_url}}


Content = Annotated[
    list[Annotated[Text | Image, Field(discriminator="type")]], Field(fail_fast=True)
]


def _content(content: Content | str) -> Any:
    return content if isinstance(content, str) else [part.as_chat() for part in content]


class Item(Strict):
    labels: ClassVar = ("id", "status", "phase", "parsed_arguments")


class Message(Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content | str


class Reasoning(Item):
    type: Literal["reasoning"]
    summary: list[Text] = Field([], fail_fast=True)
    content: list[Text] = Field([], fail_fast=True)


class FunctionCall(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class FunctionOutput(Item):
    type: Literal["function_call_output"]
    call_id: str
    output: Content | str


Input = Annotated[
    Message | Reasoning | FunctionCall | FunctionOutput,
    Field(discriminator="type"),
    BeforeValidator(lambda x: {"type": "message"} | x if isinstance(x, dict) else x),
]


class Function(Strict):
    idle_values: ClassVar = {"defer_loading": [False]}
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class TextOptions(Strict):
    idle_values: ClassVar = {"verbosity": ["medium"]}
    format: dict[str, Any] = Field(default={"type": "text"})


class ReasoningOptions(Strict):
    labels: ClassVar = ("summary", "generate_summary")  # The reasoning always comes whole.
    effort: Effort | None = None


class ResponsesBody(Strict):
    labels: ClassVar = REQUEST_LABELS
    idle_values: ClassVar = {
        "background": [False],
        "truncation": ["disabled"],
        "top_logprobs": [0],
        "include": [[], ["reasoning.encrypted_content"]],
        "stream_options": [{}, {"include_obfuscation": False}],
    }
    model: str | None = None
    input: Annotated[list[Input], Field(fail_fast=True, min_length=1)] | str
    instructions: str | None = None
    stream: bool = False
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    tools: list[Function] = Field([], fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: dict[str, Any] | None = None
    user: Label | None = None
    safety_identifier: Label | None = None
    cache_salt: Label | None = None

    def reply(self, model: str, requests: Sequence[Request], tokenizer: Tokenizer) -> BlockReply:
        return ResponsesReply(model, requests, self, tokenizer)


def as_chat(given: Json) -> ChatBody:
    for name in filter(given.get, STORED):
        message = f"This server stores nothing, so it takes no {name}; send the whole input."
        raise Refusal(400, message, name, "unsupported_parameter")
    for tool in given["tools"] if isinstance(given.get("tools"), list) else ():
        if isinstance(tool, dict) and (kind := tool.get("type", "function")) != "function":
            message = f"This server hosts no tools, so it takes only functions, not {kind!r:.40}."
            raise Refusal(400, message, "tools", "unsupported_parameter")
    body = ResponsesBody.parse(given)
    for name in ("tools", "tool_choice", "text"):  # The reply repeats them.
        try:
            json.dumps(given.get(name), allow_nan=False)
        except ValueError:
            raise Refusal(400, f"{name} holds a number that is not finite.", name) from None
    functions = (tool.model_dump(exclude={"type"}, exclude_none=True) for tool in body.tools)
    wanted = dict(body.text.format)
    kind = wanted.pop("type", None)
    fields = {
        "messages": _messages(body),
        "max_completion_tokens": body.max_output_tokens,
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": body.tool_choice,
        "response_format": {"type": kind, "json_schema": wanted or None},
        "reasoning_effort": body.reasoning.effort,
    }
    return ChatBody.translating(body, fields | {name: getattr(body, name) for name in SAME})


def _messages(body: ResponsesBody) -> list[Json]:
    """The reasoning, text and calls of one answer are items in a row, and one message."""
    messages: list[Json] = []

    def answer(*lacking: str) -> Json:
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & lacking:
            messages.append({"role": "assistant"})
        return messages[-1]

    if body.instructions:
        messages.append({"role": "system", "content": body.instructions})
    if isinstance(body.input, str):
        return [*messages, {"role": "user", "content": body.input}]
    for item in body.input:
        if isinstance(item, Reasoning):
            text = "\n\n".join(part.text for part in item.content or item.summary)
            answer("reasoning", "content", "tool_calls")["reasoning"] = text
        elif isinstance(item, FunctionCall):
            call = {"id": item.call_id, "function": item.model_dump(include={"name", "arguments"})}
            answer().setdefault("tool_calls", []).append(call)
        elif isinstance(item, FunctionOutput):
            content = _content(item.output)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
        elif item.role == "assistant":
            answer("content")["content"] = _content(item.content)
        else:
            messages.append({"role": item.role, "content": _content(item.content)})
    # Most templates take one system message, and only at the start.
    first = list(takewhile(lambda x: x["role"] in ("system", "developer"), messages))
    if len(first) < 2:
        return messages
    contents = (x["content"] for x in first)
    each = ([{"type": "text", "text": x}] if isinstance(x, str) else x for x in contents)
    system = joined({"role": "system", "content": [x for y in each for x in y]})
    return [system, *messages[len(first) :]]


class ResponsesReply(BlockReply):
    def __init__(
        self, model: str, requests: Sequence[Request], body: ResponsesBody, tokenizer: Tokenizer
    ):
        super().__init__(model, requests)
        self._body = body
        self._tokenizer = tokenizer
        self._created = int(time.time())
        self._numbers = count()

    def sent(self, events: Iterable[Json]) -> str:
        return super().sent(x | {"sequence_number": next(self._numbers)} for x in events)

    def opening(self) -> str:
        kinds = ("response.created", "response.in_progress")
        return self.sent({"type": kind, "response": self.response()} for kind in kinds)

    def closing(self) -> str:
        response = self.response()
        return self.sent([{"type": f"response.{response['status']}", "response": response}])

    def failure(self, refusal: Refusal) -> str:
        error = {"code": "server_error", "message": str(refusal)}
        response = self.response() | {"status": "failed", "error": error}
        return self.sent([{"type": "response.failed", "response": response}])

    def started(self, block: Block) -> Iterator[Json]:
        item = self._item(block) | {"status": "in_progress"}
        item |= {} if block.call else {"content": []}
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if not block.call:
            yield self._about(block, "content_part.added", part=_part(block))

    def grew(self, block: Block, piece: str) -> Json:
        return self._about(block, f"{_STREAMS[block.kind]}.delta", delta=piece)

    def ended(self, block: Block) -> Iterator[Json]:
        done = f"{_STREAMS[block.kind]}.done"
        if block.call:
            yield self._about(block, done, **block.call["function"])
        else:
            yield self._about(block, done, text=block.text)
            yield self._about(block, "content_part.done", part=_part(block))
        item = self._item(block)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def response(self) -> Json:
        body = self._body
        params = self.requests[0].params
        cut = self.last is not None and self.last.finish_reason == "length"
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self._created,
            "model": self.model,
            "status": "in_progress" if self.last is None else "incomplete" if cut else "completed",
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": list(map(self._item, self.blocks)),
            "instructions": body.instructions,
            "max_output_tokens": params.max_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "tools": [tool.model_dump() for tool in body.tools],
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "text": {"format": body.text.format},
            "store": False,
            "usage": self._usage(),
        }

    def _usage(self) -> Json | None:
        if self.last is None or (stats := self.last.stats) is None:
            return None
        prompt = len(self.requests[0].prompt)
        thought = "".join(block.text for block in self.blocks if block.kind == "reasoning")
        of_thought = len(self._tokenizer.encode(thought, special_tokens=False))
        output = stats.num_output_tokens
        return {
            "input_tokens": prompt,
            "input_tokens_details": {
                "cached_tokens": stats.num_cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": min(of_thought, output)},
            "total_tokens": prompt + output,
        }

    def _about(self, block: Block, kind: str, **fields: Any) -> Json:
        place: Json = {"item_id": _id(block), "output_index": block.index}
        place |= {} if block.call else {"content_index": 0}
        place |= {"logprobs": []} if kind.startswith("output_text") else {}
        return {"type": f"response.{kind}", **place, **fields}

    def _item(self, block: Block) -> Json:
        cut = block is self.blocks[-1] and self.last and self.last.finish_reason == "length"
        item = {"id": _id(block), "status": "incomplete" if cut and not block.call else "completed"}
        if block.call:
            call = {"call_id": block.call["id"], "name": block.call["function"]["name"]}
            return item | {"type": "function_call", **call, "arguments": block.text}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}


_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


def _id(block: Block) -> str:
    return f"{_PREFIXES[block.kind]}_{block.id}"


def _part(block: Block) -> Json:
    more: Json = {"annotations": [], "logprobs": []} if block.kind == "text" else {}
    return {"type": _STREAMS[block.kind], "text": block.text, **more}

"""Anthropic's Messages API, as a translation to a chat and from its chunks."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from jspec.api.requests import Request
from jspec.server.blocks import Block, BlockReply
from jspec.server.bodies import ChatBody, Effort, Label, Strict
from jspec.server.errors import Refusal
from jspec.server.replies import Json
from jspec.text.conversations import joined
from jspec.text.templates import WithoutReasoning
from jspec.text.tokenizer import Tokenizer

SAME = ("model", "stream", "max_tokens", "temperature", "top_p", "top_k", "cache_salt")
CHOICES = {"auto": "auto", "any": "required", "none": "none"}
REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
EFFORTS = {2048: "low", 8192: "medium"}  # for a budget of up to so many tokens; else "high"


class Text(Strict):
    idle_values: ClassVar = {"citations": [[]]}
    labels: ClassVar = ("cache_control", "parsed_output")
    type: Literal["text"]
    text: str

    def as_chat(self) -> Json:
        return {"type": "text", "text": self.text}


class Source(Strict):
    type: Literal["base64"]  # jspec fetches no URL.
    media_type: str
    data: str


class Image(Strict):
    type: Literal["image"]
    source: Source

    def as_chat(self) -> Json:
        url = f"data:{self.source.media_type};base64,{self.source.data}"
        return {"type": "image_url", "image_url": {"url": url}}


class Thought(Strict):
    labels: ClassVar = ("signature",)
    type: Literal["thinking"]
    thinking: str


class ToolUse(Strict):
    labels: ClassVar = ("cache_control", "caller")
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResult(Strict):
    type: Literal["tool_result"]
    tool_use_id: str
    content: (
        Annotated[list[Annotated[Text | Image, Field(discriminator="type")]], Field(fail_fast=True)]
        | str
    ) = ""
    is_error: bool = False

    def as_chat(self) -> Json:
        parts = (
            _parts(self.content) if not self.is_error else _parts("Error:") + _parts(self.content)
        )
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": parts}


AnyBlock = Annotated[Text | Image | Thought | ToolUse | ToolResult, Field(discriminator="type")]


def _parts(content: Sequence[Any] | str) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [block.as_chat() for block in content if isinstance(block, Text | Image)]


class Message(Strict):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[AnyBlock], Field(fail_fast=True)] | str

    def as_chat(self) -> Iterator[Json]:
        """Each result of a tool is a message of its own, before the rest."""
        blocks = [] if isinstance(self.content, str) else self.content
        results = [block.as_chat() for block in blocks if isinstance(block, ToolResult)]
        thought = "\n\n".join(block.thinking for block in blocks if isinstance(block, Thought))
        calls = [
            {"id": x.id, "function": {"name": x.name, "arguments": x.input}}
            for x in blocks
            if isinstance(x, ToolUse)
        ]
        if self.role != "assistant" and (calls or thought):
            raise Refusal(400, "Only the assistant's turn holds tool_use and thinking.", "messages")
        yield from results
        if (parts := _parts(self.content)) or calls or thought or not results:
            own = {"tool_calls": calls, "reasoning": thought or None}
            yield {"role": self.role, "content": parts or "", **own}


class Tool(Strict):
    idle_values: ClassVar = {"type": ["custom"], "defer_loading": [False]}
    labels: ClassVar = ("cache_control", "eager_input_streaming")
    name: str
    description: str | None = None
    parameters: dict[str, Any] = Field(alias="input_schema")
    strict: bool | None = None


class ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Strict):
    idle_values: ClassVar = {"display": ["summarized"]}
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None

    @property
    def effort(self) -> str:
        if self.type == "disabled":
            return "none"
        budget = self.budget_tokens or max(EFFORTS)
        return next((effort for most, effort in EFFORTS.items() if budget <= most), "high")


class Format(Strict):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Strict):
    format: Format | None = None
    effort: Effort | None = None


class Metadata(Strict):
    user_id: Label | None = None


class MessagesBody(Strict):
    labels: ClassVar = ("cache_control", "service_tier")
    model: str | None = None
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    system: Annotated[list[Text], Field(fail_fast=True)] | str | None = None
    stream: bool = False
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: list[str] | None = Field(None, fail_fast=True)
    tools: list[Tool] = Field([], fail_fast=True)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    metadata: Metadata = Metadata()
    cache_salt: Label | None = None

    def reply(self, model: str, requests: Sequence[Request], tokenizer: Tokenizer) -> BlockReply:
        return MessagesReply(model, requests)


def as_chat(given: Json) -> ChatBody:
    if given.get("thread"):  # On this code, the SDK's tool runner goes on without a thread.
        message = "This server stores nothing, so it has no threads; send all messages."
        raise Refusal(400, message, "thread", "thread_unsupported_request")
    body = MessagesBody.parse(given)
    system = [joined({"role": "system", "content": _parts(body.system)})] if body.system else []
    functions = (tool.model_dump(exclude_none=True) for tool in body.tools)
    choice = body.tool_choice
    thinking = body.thinking and body.thinking.effort
    schema = body.output_config.format
    fields = {
        "messages": system + [x for message in body.messages for x in message.as_chat()],
        "continue_final_message": body.messages[-1].role == "assistant",
        "stop": body.stop_sequences,
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": CHOICES.get(choice.type, {"function": {"name": choice.name}}),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "structured_outputs": schema and {"json": schema.schema_},
        "reasoning_effort": "none" if thinking == "none" else body.output_config.effort or thinking,
        "user": body.metadata.user_id,
    }
    fields |= {name: getattr(body, name) for name in SAME}
    return ChatBody.translating(body, fields, WithoutReasoning)


class MessagesReply(BlockReply):
    def opening(self) -> str:
        return self.sent([{"type": "message_start", "message": self.response()}])

    def closing(self) -> str:
        message = self.response()
        delta = {key: message[key] for key in ("stop_reason", "stop_sequence")}
        last = {"type": "message_delta", "delta": delta, "usage": message["usage"]}
        return self.sent([last, {"type": "message_stop"}])

    def failure(self, refusal: Refusal) -> str:
        return self.sent([refusal.anthropic_body])

    def started(self, block: Block) -> list[Json]:
        return [
            {"type": "content_block_start", "index": block.index, "content_block": _whole(block)}
        ]

    def grew(self, block: Block, piece: str) -> Json:
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: piece}
        return {"type": "content_block_delta", "index": block.index, "delta": delta}

    def ended(self, block: Block) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def response(self) -> Json:
        stats = self.last and self.last.stats
        cached = stats.num_cached_tokens if stats else 0
        reason = self.last and REASONS[str(self.last.finish_reason)]
        stop = self.last._stop if self.last and reason == "end_turn" else None
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": list(map(_whole, self.blocks)),
            "stop_reason": "stop_sequence" if stop else reason,
            "stop_sequence": stop,
            "usage": {
                "input_tokens": len(self.requests[0].prompt) - cached,
                "cache_read_input_tokens": cached,
                "output_tokens": stats.num_output_tokens if stats else 0,
            },
        }


_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _whole(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    # A number too large for a float stays text, since JSON has no infinity.
    arguments = json.loads(block.text or "{}", parse_float=_finite, parse_constant=str)
    name = block.call["function"]["name"]
    return {"type": "tool_use", "id": block.call["id"], "name": name, "input": arguments}


def _finite(text: str) -> float | str:
    return number if abs(number := float(text)) < float("inf") else text

"""The request schemas. A field that is not listed here is refused, never ignored."""

import re
from collections.abc import Iterable
from dataclasses import fields, replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from jspec.api.params import SamplingParams
from jspec.decoding.state import MAX_TOP_LOGPROBS
from jspec.errors import JspecError, PromptTooLong
from jspec.server.errors import Refusal
from jspec.text.openai_fields import REQUEST_LABELS, UNLIMITED
from jspec.text.templates import EFFORT, SWITCH, ChatOptions

MAX_STOPS = 16
MAX_STOP_LENGTH = 256
MAX_STOP_TOKENS = 256
MAX_BIAS = 100
COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions

Label = Annotated[str, Field(max_length=2**16)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Alternatives = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    # Unsupported fields, with the no-op values that are accepted because clients send them anyway.
    idle_values: ClassVar[dict[str, list[Any]]] = {}
    # Labels and hints that cannot change the answer
    labels: ClassVar[tuple[str, ...]] = ("cache_control",)

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _refusal(error) from None

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = {field.alias or name for name, field in cls.model_fields.items()}
        kept = {}
        for key, value in given.items():
            if key not in cls.labels and value not in [None, *cls.idle_values.get(key, ())]:
                kept[key] = value
                if key not in known:  # pydantic would build an error for each further one.
                    break
        return kept


class StreamOptions(Strict):
    idle_values: ClassVar = {"include_obfuscation": [False]}
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Strict):
    schema_: dict[str, Any] = Field(alias="schema")
    # A schema is always enforced, and is not shown to the model, so these change nothing.
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def structured_outputs(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            message = "response_format needs json_schema if its type is that, and only then."
            raise Refusal(400, message, "response_format")
        if self.json_schema:
            return {"json": self.json_schema.schema_}
        return {"json_object": True} if self.type == "json_object" else None


class TextPart(Strict):
    type: Literal["text"]
    text: str


class Prediction(Strict):
    type: Literal["content"]
    content: Annotated[list[TextPart], Field(fail_fast=True)] | str

    @property
    def text(self) -> str:
        parts = self.content
        return parts if isinstance(parts, str) else "".join(part.text for part in parts)


class Body(Strict):
    """Sampling fields are named as in `SamplingParams`, which checks their ranges."""

    labels: ClassVar = REQUEST_LABELS
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    # Requests share cached prefixes and learned drafts only if these three are equal.
    user: Label | None = None
    safety_identifier: Label | None = None
    cache_salt: Label | None = None
    n: int | None = None
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Any, Any] | None = None
    min_tokens: int | None = None
    max_tokens: int | None = None
    stop: (
        Annotated[
            list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], Field(max_length=MAX_STOPS)
        ]
        | None
    ) = None
    stop_token_ids: Annotated[list[int], Field(max_length=MAX_STOP_TOKENS)] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    structured_outputs: dict[str, Any] | None = None
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None
    return_token_ids: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        stops = [stop] if isinstance(stop, str) else stop
        return [x for x in stops if x != ""] if isinstance(stops, list) else stops

    @field_validator("logit_bias")
    @classmethod
    def _by_token_id(cls, bias: dict[str, Any]) -> dict[int, float]:
        """Unlike pydantic's check of a mapping, this stops at the first error."""
        for key, value in bias.items():
            if not key.isdecimal() or type(value) not in (int, float) or not abs(value) <= MAX_BIAS:
                raise ValueError(f"it must map token ids to numbers from -{MAX_BIAS} to {MAX_BIAS}")
        return {int(key): value for key, value in bias.items()}

    @property
    def is_slow_to_prepare(self) -> bool:
        """Whether it may hold a grammar or an image, which cost far more than their size says."""
        return bool(self.structured_outputs or self.response_format)

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Self:
        body = super().parse(given)
        if body.stream_options and not body.stream:
            raise Refusal(400, "stream_options needs stream to be true.", "stream_options")
        return body

    def params(self, defaults: SamplingParams, salt: str) -> SamplingParams:
        names = {field.name for field in fields(SamplingParams)} & self.model_fields_set
        given = {name: getattr(self, name) for name in names} | self._own_params(defaults)
        given["cache_salt"] = salt
        if given.get("max_tokens") == UNLIMITED:
            given["max_tokens"] = None
        given["prediction"] = self.prediction and self.prediction.text
        if formatted := self.response_format and self.response_format.structured_outputs():
            if self.structured_outputs is not None:
                message = "Give response_format or structured_outputs, not both."
                raise Refusal(400, message, "response_format")
            given["structured_outputs"] = formatted
        try:
            return replace(defaults, **given)
        except JspecError as error:
            raise self.refusal(error, names, None) from None

    def refusal(self, error: JspecError, names: Iterable[str], otherwise: str | None) -> Refusal:
        """The response's `param` is the first of `names` that the message mentions."""
        message = str(error)
        given = set(names) & self.model_fields_set
        if self.response_format and self.structured_outputs is None:
            message = message.replace("structured_outputs", "response_format")
            given.add("response_format")
        named = (word for word in re.findall(r"\w+", message) if word in given)
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
        return Refusal(400, message, next(named, otherwise), code)

    def _own_params(self, defaults: SamplingParams) -> dict[str, Any]:
        raise NotImplementedError


def _refusal(error: ValidationError) -> Refusal:
    errors = error.errors(include_input=False)
    # What follows an unknown field was cut off, and so may seem to be missing.
    first = next((x for x in errors if x["type"] == "extra_forbidden"), errors[0])
    # Within a union, pydantic also names the type that it tried.
    steps = (x for x in first["loc"] if not str(x).startswith(("list[", "dict[")) and x != "str")
    path = "".join(f"[{x}]" if isinstance(x, int) else f".{x:.80}" for x in steps)[1:]
    if first["type"] == "extra_forbidden":
        advice = "; start the server with --chat-template" if path == "chat_template" else ""
        return Refusal(400, f"{path} is not supported{advice}.", path, "unsupported_parameter")
    return Refusal(400, f"{path}: {first['msg']:.200}.", path)


class ImageUrl(Strict):
    labels: ClassVar = ("detail",)
    url: str  # `check_conversation` takes only a data URL here.


class ImagePart(Strict):
    type: Literal["image_url"]
    image_url: ImageUrl


Parts = Annotated[
    list[Annotated[TextPart | ImagePart, Field(discriminator="type")]], Field(fail_fast=True)
]


class CalledFunction(Strict):
    name: str
    arguments: str | dict[str, Any]
    parsed_arguments: Any = Field(None, exclude=True)  # The openai client's `parse` adds it.


class ToolCall(Strict):
    id: str | None = None
    index: int | None = None  # Clients that assemble a call from stream chunks leave this in.
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Strict):
    idle_values: ClassVar = {"tool_calls": [[]], "annotations": [[]]}
    labels: ClassVar = ("cache_control", "provider_specific_fields")  # The second is litellm's.
    role: Literal["system", "developer", "user", "assistant", "tool"]
    tool_calls: list[ToolCall] | None = Field(None, fail_fast=True)
    content: Parts | str | None = Field(None, validate_default=True)
    # These are for the chat template.
    name: str | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    parsed: Any = Field(None, exclude=True)  # The openai client's `parse` adds it.

    @field_validator("content")
    @classmethod
    def _present(cls, content: Any, info: ValidationInfo) -> Any:
        if content is None and info.data.get("role") != "assistant":
            raise ValueError("only an assistant's message may have no content")
        return "" if content is None else content


class ChatBody(Body):
    idle_values: ClassVar = {"tools": [[]], "modalities": [["text"]]}
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives | None = None
    tools: list[dict[str, Any]] | None = Field(None, fail_fast=True)
    tool_choice: Any = "auto"  # `ChatOptions` checks it.
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # vLLM's clients turn it off to continue a message.
    _source: Any = None
    _options_type: type[ChatOptions] = ChatOptions

    @classmethod
    def translating(
        cls, source: Strict, fields: dict[str, Any], options_type: type[ChatOptions] = ChatOptions
    ) -> "ChatBody":
        body = cls.parse(fields)
        body._source = source
        body._options_type = options_type
        return body

    @property
    def source(self) -> Any:
        """The body of another API that this was made from, which then makes the reply."""
        return self._source

    @property
    def parts(self) -> list[TextPart | ImagePart]:
        return [part for x in self.messages if isinstance(x.content, list) for part in x.content]

    @property
    def is_slow_to_prepare(self) -> bool:
        images = any(isinstance(part, ImagePart) for part in self.parts)
        return super().is_slow_to_prepare or images or bool(self.tools)

    def chat_options(self, defaults: ChatOptions) -> ChatOptions:
        if self.add_generation_prompt == self.continue_final_message:
            message = "add_generation_prompt must be the opposite of continue_final_message."
            raise Refusal(400, message, "add_generation_prompt")
        variables = dict(defaults.chat_template_kwargs or {})
        if self.reasoning_effort:
            variables.pop(SWITCH, None)
            variables[EFFORT] = self.reasoning_effort
        tools = [
            {k: x for k, x in tool.items() if k not in Strict.labels} for tool in self.tools or ()
        ]
        return self._options_type(
            defaults.chat_template,
            variables | (self.chat_template_kwargs or {}),
            tools or None,
            self.continue_final_message,
            self.tool_choice,
            self.parallel_tool_calls,
        )

    def _own_params(self, defaults: SamplingParams) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        fields: dict[str, Any] = {"logprobs": self.top_logprobs or 0 if self.logprobs else None}
        if self.max_completion_tokens is None:
            return fields
        if self.max_tokens not in (None, UNLIMITED, self.max_completion_tokens):
            raise Refusal(400, "Give max_completion_tokens or max_tokens, not both.", "max_tokens")
        return fields | {"max_tokens": self.max_completion_tokens}


class TextBody(Body):
    idle_values: ClassVar = {"best_of": [1], "suffix": [""]}
    prompt: Any
    echo: bool = False
    logprobs: Alternatives | None = None

    def prompts(self) -> list[str | list[int]]:
        given = self.prompt
        several = isinstance(given, list) and given and isinstance(given[0], str | list)
        prompts = given if several else [given]
        if not all(isinstance(prompt, str | list) for prompt in prompts):
            raise Refusal(400, "prompt must be a string, token ids, or a list of either.", "prompt")
        return prompts

    def _own_params(self, defaults: SamplingParams) -> dict[str, Any]:
        fields = {"prompt_logprobs": self.logprobs if self.echo else None}
        if self.max_tokens is None:
            fields["max_tokens"] = defaults.max_tokens or max(
                COMPLETION_TOKENS, self.min_tokens or defaults.min_tokens
            )
        elif self.echo and self.max_tokens == 0:
            fields |= {"prompt_logprobs": self.logprobs or 0, "min_tokens": 0}
        return fields

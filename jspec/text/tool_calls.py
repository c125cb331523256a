"""How each family of models writes a tool call, and which calls a request asks for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jspec.errors import JspecError, first_line
from pallas_kernels.backends import warn_once

Tools = Sequence[Any]  # JSON schemas, or functions with type hints and a docstring
ToolChoice = str | Mapping[str, Any]  # one of `MODES`, a tool's name, or OpenAI's form of a name
MODES = ("auto", "none", "required")
MOST_TOOLS = 512
UNKNOWN_FORMAT = "jspec does not know this chat template's format for tool calls"


@dataclass(frozen=True)
class CallFormat:
    """A call is `{"name": ..., KEY: {...}}`. A run of calls is written as the fields are listed."""

    opener: str  # empty if a call is bare JSON, which must then be the whole answer
    first: str = ""
    between: tuple[str, ...] | None = None  # `None` if an answer holds one call at most
    last: str = ""
    closer: str = ""
    key: str = "arguments"
    optional_opener: str = ""

    @property
    def markers(self) -> list[str]:
        return [x for x in (self.opener, self.optional_opener, self.closer) if x]

    def ending_in(self, text: str) -> int:
        """Return how much of the text's start ends a run of calls, or is an empty run."""
        opener, last, closer = (re.escape(x.strip()) for x in (self.opener, self.last, self.closer))
        empty = rf"(\s*{opener}\s*\[\s*])?" if opener else ""
        return len(text) - len(re.sub(rf"^{empty}\s*({last})?\s*({closer})?\s*", "", text))


OPEN = "<tool_call>"
CLOSE = "</tool_call>"
# The first format whose signs are all in the chat template is the model's.
FORMATS: dict[tuple[str, ...], CallFormat | None] = {
    (f"{OPEN}[",): CallFormat(OPEN, "[", (", ",), "]", CLOSE),  # SmolLM2
    ("<function=",): None,  # Qwen3-Coder writes XML between Qwen's markers.
    ("[ARGS]",): None,  # Later Mistral models write the name outside the JSON.
    (OPEN, "arguments"): CallFormat(OPEN, "\n", ("\n", CLOSE, "\n", OPEN, "\n"), "\n", CLOSE),
    ("[TOOL_CALLS]",): CallFormat("[TOOL_CALLS]", "[", (", ",), "]"),  # Mistral
    ("ipython", '"parameters"'): CallFormat("", key="parameters", optional_opener="<|python_tag|>"),
}


class Tool(NamedTuple):
    name: str
    parameters: Any  # a schema, which is checked only if a grammar needs it
    strict: bool


class Calls(NamedTuple):
    """The calls that an answer may hold."""

    format: CallFormat
    tools: tuple[Tool, ...]
    required: bool
    single: bool  # whether a tool was named, which is then called once


def format_of(template: str) -> CallFormat | None:
    return next((x for signs, x in FORMATS.items() if all(y in template for y in signs)), None)


def as_schemas(tools: Tools) -> list[dict[str, Any]]:
    from transformers.utils import get_json_schema

    try:
        return [get_json_schema(tool) if callable(tool) else tool for tool in tools]
    except Exception as error:  # transformers raises its own.
        raise JspecError(f"A function in tools has no schema: {first_line(error)}") from None


def chosen_name(choice: object) -> str | None:
    """Return the tool that `tool_choice` names, if it names one."""
    if isinstance(choice, Mapping) and isinstance(function := choice.get("function"), Mapping):
        choice = function.get("name")
    elif choice in MODES:
        return None
    if not isinstance(choice, str) or not choice:
        raise JspecError(
            'tool_choice must be "auto", "none", "required", the name of a tool, or '
            '{"type": "function", "function": {"name": ...}}.'
        )
    return choice


def calls_for(
    written: CallFormat | None, schemas: Sequence[Any], choice: ToolChoice
) -> Calls | None:
    """Return `None` if the format is unknown, and the request promises nothing about calls."""
    tools = [_tool(index, schema) for index, schema in enumerate(schemas)]
    if written is None:
        if choice != "auto" or any(tool.strict for tool in tools):
            raise JspecError(f"tool_choice and strict tools cannot be enforced: {UNKNOWN_FORMAT}.")
        warn_once(f"Calls stay in the text, since {UNKNOWN_FORMAT}.")
        return None
    names = [tool.name for tool in tools]
    named = chosen_name(choice)
    if twice := [name for name in names if names.count(name) > 1]:
        raise JspecError(f"Two of the tools are named {twice[0]!r:.80}.")
    if named is not None and named not in names:
        raise JspecError(f"tool_choice names {named!r:.80}, which is none of {names!r:.200}.")
    offered = tuple(tool for tool in tools if named in (None, tool.name))
    return Calls(written, offered, required=choice != "auto", single=named is not None)


def _tool(index: int, schema: Mapping[str, Any]) -> Tool:
    function = schema.get("function", schema)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise JspecError(
            f'tools[{index}] must look like {{"type": "function", "function": {{"name": ...}}}}.'
        )
    nothing = {"type": "object", "additionalProperties": False}
    return Tool(
        function["name"], function.get("parameters") or nothing, bool(function.get("strict"))
    )

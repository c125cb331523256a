"""A request's tools, and which calls it asks for."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jspec.errors import JspecError, first_line
from jspec.text.call_formats import CallFormat

Tools = Sequence[Any]  # JSON schemas, or functions with type hints and a docstring
ToolChoice = str | Mapping[str, Any]  # one of `MODES`, a tool's name, or one of OpenAI's objects
MODES = ("auto", "none", "required")
MOST_TOOLS = 512


class Tool(NamedTuple):
    name: str
    parameters: Any  # a schema, which is checked only if a grammar needs it
    strict: bool


class Choice(NamedTuple):
    mode: str
    names: tuple[str, ...] | None = None  # of the tools that may be called, unless all may
    single: bool = False


class Calls(NamedTuple):
    """The calls that an answer may hold."""

    format: CallFormat
    tools: tuple[Tool, ...]
    required: bool
    single: bool
    limited: bool = False  # whether the prompt shows tools that may not be called

    @property
    def need_a_grammar(self) -> bool:
        one_of_many = self.single and self.format.between is not None
        return self.required or self.limited or one_of_many or any(x.strict for x in self.tools)


def as_schemas(tools: Tools) -> list[dict[str, Any]]:
    from transformers.utils import get_json_schema

    try:
        return [get_json_schema(tool) if callable(tool) else tool for tool in tools]
    except Exception as error:  # transformers raises its own.
        raise JspecError(f"A function in tools has no schema: {first_line(error)}") from None


def read_choice(choice: object) -> Choice:
    if choice in MODES:
        return Choice(str(choice))
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        allowed = choice.get("allowed_tools", choice)
        tools = allowed.get("tools") if isinstance(allowed, Mapping) else None
        if isinstance(tools, list) and tools and allowed.get("mode") in ("auto", "required"):
            return Choice(allowed["mode"], tuple(map(_named, tools)))
        raise JspecError(
            'In tool_choice, allowed_tools needs tools, and "auto" or "required" as mode.'
        )
    return Choice("required", (_named(choice),), single=True)


def _named(tool: object) -> str:
    if isinstance(tool, Mapping):
        function = tool.get("function", tool)
        tool = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(tool, str) or not tool:
        raise JspecError(
            'tool_choice must be "auto", "none", "required", the name of a tool, or '
            '{"type": "function", "function": {"name": ...}}.'
        )
    return tool


def calls_for(
    written: CallFormat, schemas: Sequence[Any], choice: ToolChoice, parallel: bool = True
) -> Calls:
    tools = [_tool(index, schema) for index, schema in enumerate(schemas)]
    names = [tool.name for tool in tools]
    mode, allowed, single = read_choice(choice)
    if twice := [name for name in names if names.count(name) > 1]:
        raise JspecError(f"Two of the tools are named {twice[0]!r:.80}.")
    if unknown := [name for name in allowed or () if name not in names]:
        raise JspecError(f"tool_choice names {unknown[0]!r:.80}, which is none of {names!r:.200}.")
    offered = tuple(tool for tool in tools if tool.name in (allowed or names))
    limited = len(offered) < len(tools)
    return Calls(written, offered, mode == "required", single or not parallel, limited)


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

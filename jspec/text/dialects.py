"""Telling from a chat template how its model writes reasoning and tool calls."""

import functools
import json
import re
from typing import Any, NamedTuple

from jspec.text.answers import AnswerForm, Splitter
from jspec.text.call_formats import (
    FORMATS,
    HARMONY,
    HERMES,
    THINKING,
    CallFormat,
    Thinking,
)
from jspec.text.conversations import Messages, joined
from jspec.text.rendering import REASONING_KEYS, Rendering, with_parsed_arguments, with_reasoning
from jspec.text.tool_calls import calls_for

ARGUMENTS = {"city": "Tromso", "n": 2}
PARAMETERS = {"city": {"type": "string"}, "n": {"type": "integer"}}
FUNCTION = {
    "name": "probe",
    "description": "A probe.",
    "parameters": {
        "type": "object",
        "properties": {key: x | {"description": key} for key, x in PARAMETERS.items()},
        "required": list(PARAMETERS),
    },
}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "probe", "arguments": ARGUMENTS},
}
PROBE: Messages = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "Rain", "tool_call_id": CALL["id"], "name": "probe"},
]
VARIABLES = {"bos_token": "", "eos_token": ""}


class Dialect(NamedTuple):
    thinking: Thinking | None
    calls: CallFormat | None
    drops_calls: bool = False  # whether the template shows only the text of a past turn

    def fitted(self, messages: Messages) -> Messages:
        """Put past turns with calls in a form that the template renders."""
        asked = max((i for i, x in enumerate(messages) if x["role"] == "user"), default=-1)
        return [
            self._with_calls(x, current=i > asked) if "tool_calls" in x else x
            for i, x in enumerate(messages)
        ]

    def fitted_tools(self, tools: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
        """Harmony's template fails on a tool that has no description."""
        if self.calls is not HARMONY or not tools:
            return tools
        return [
            x | {"function": {"description": ""} | x["function"]} if "function" in x else x
            for x in tools
        ]

    def _with_calls(self, message: dict[str, Any], current: bool) -> dict[str, Any]:
        """Harmony takes text or reasoning, not both. Text would close Gemma's `current` turn."""
        if self.drops_calls:
            return _with_calls_in_text(joined(with_parsed_arguments(message)))
        message = with_reasoning(message)
        thought = message.get("thinking")
        moves = thought if self.calls is HARMONY else current and self.calls is FORMATS["Gemma 4"]
        if not (moves and isinstance(text := joined(message)["content"], str) and text):
            return message
        both = f"{thought}\n\n{text}" if thought else text
        return message | dict.fromkeys(REASONING_KEYS, both) | {"content": ""}


@functools.lru_cache(32)
def dialect_of(template: str) -> Dialect:
    """A format must show its signs, and read back a call that the template has written."""
    thinking = next((x for x in THINKING if _mentions(template, x)), None)
    signed = [x for x in FORMATS.values() if all(sign in template for sign in x.signs)]
    if not signed:
        return Dialect(thinking, None)
    try:
        text = Rendering(template, PROBE, TOOLS, False, VARIABLES).text()
    except Exception:  # It needs variables of its own, so its signs have to do.
        return Dialect(thinking, None if "<arg_key>" in template else signed[0])
    if ARGUMENTS["city"] not in text:  # type: ignore[operator]
        shows_json = re.search(rf'{HERMES.opener}\s*\{{\s*"name"', text)
        return Dialect(thinking, HERMES if shows_json else None, bool(shows_json))
    return Dialect(thinking, next((x for x in signed if _reads_back(x, thinking, text)), None))


def _mentions(template: str, thinking: Thinking) -> bool:
    opener = thinking.opener.strip() in template
    return opener or (thinking.closer in template and thinking.closer != "<|end|>")


def _reads_back(written: CallFormat, thinking: Thinking | None, text: str) -> bool:
    form = AnswerForm(calls=calls_for(written, TOOLS, "auto"))
    if written is HARMONY:
        form = form._replace(reasoning="optional", thinking=thinking or form.thinking)
    for found in re.finditer(re.escape(written.opener or "{"), text):
        pieces = Splitter(form, structured=False).push(text[found.start() :], last=True)
        if pieces[0].call and json.loads(pieces[0].call["function"]["arguments"]) == ARGUMENTS:
            return True
    return False


def _with_calls_in_text(message: dict[str, Any]) -> dict[str, Any]:
    functions = (call.get("function", call) for call in message["tool_calls"])
    bodies = (
        json.dumps({"name": x.get("name"), "arguments": x.get("arguments", {})}, ensure_ascii=False)
        for x in functions
    )
    calls = f"{HERMES.opener}{HERMES.first}{str(HERMES.between).join(bodies)}{HERMES.last}"
    content = message["content"]
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    parts = [x for x in parts if x.get("text") != ""]
    parts.append({"type": "text", "text": calls + HERMES.closer})
    return joined({k: x for k, x in message.items() if k != "tool_calls"} | {"content": parts})

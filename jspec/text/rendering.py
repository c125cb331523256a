"""Rendering a chat template with transformers, and checking that it loses nothing."""

import functools
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from jspec.text.conversations import Messages, has_text_parts, joined

PROBE = "jspec-probe"  # marker text, rendered to test how a template handles content parts
TRACER = "90817263{:08}"  # It is all digits, which no change of case or escaping alters.
MAX_DEPTH = 128
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class Rendering(NamedTuple):
    """Everything that determines a prompt's text, as plain data."""

    template: str
    messages: Messages
    tools: list[dict[str, Any]] | None
    continue_final_message: bool
    variables: dict[str, Any]

    def fitted(self, check_length: Callable[[int], None]) -> tuple["Rendering", str]:
        """Return this with its messages in the form that the template takes, and its text.

        A template is arbitrary Jinja code, so this can raise any exception.
        """
        unparsed = self._replace(messages=list(map(with_reasoning, self.messages)))
        _check_size(self[1:], check_length)
        parsed = unparsed._replace(messages=list(map(with_parsed_arguments, unparsed.messages)))
        _check_size([x.get("tool_calls") for x in parsed.messages], check_length)
        try:
            return parsed._fitted()
        except TypeError:  # DeepSeek's templates concatenate `arguments`, so they need a string.
            return unparsed._fitted()

    def text(self) -> str:
        return _blank_tokenizer().apply_chat_template(
            self.messages,
            tools=self.tools,
            chat_template=self.template,
            tokenize=False,
            add_generation_prompt=not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            **self.variables,
        )

    def _fitted(self) -> tuple["Rendering", str]:
        roles = {x["role"] for x in self.messages if has_text_parts(x)}
        with_parts = {role for role in roles if self._renders_parts(role)}
        ready = self._replace(
            messages=[x if x["role"] in with_parts else joined(x) for x in self.messages]
        )
        text = ready.text()
        dropped = "the tools" if self.tools and ready._ignores_tools(text) else ready._dropped()
        if dropped:
            raise ValueError(
                f"it would drop {dropped}; put that into a message that it renders, or give "
                "another chat_template"
            )
        return ready, text

    def _renders_parts(self, role: str) -> bool:
        """Return whether the template renders a list of content parts for `role`.

        A template that does not will raise an error, drop the list, or print it as raw data.
        """
        parts = [{"type": "text", "text": PROBE}]
        messages = [
            x | {"content": parts} if x["role"] == role and has_text_parts(x) else joined(x)
            for x in self.messages
        ]
        try:
            text = self._replace(messages=messages, continue_final_message=False).text()
        except Exception:
            return False
        dumped = re.search(f"""text['"]: ?['"]{PROBE}""", text)
        return PROBE in text.lower() and not dumped

    def _ignores_tools(self, text: str) -> bool:
        try:
            return self._replace(tools=None).text() == text
        except Exception:  # The template fails without tools, so it does use them.
            return False

    def _dropped(self) -> str | None:
        """Mark the end of each text and each call's name, and name the first that is not rendered.

        Makers' templates leave out past reasoning, and the text beside a call, on purpose.
        """
        traced: dict[str, str] = {}

        def trace(what: str, text: str) -> str:
            if not text.strip():
                return text
            traced[tracer := TRACER.format(len(traced))] = what
            return text + tracer

        def marked(number: int, message: dict[str, Any]) -> dict[str, Any]:
            where = f"message {number} (role {message['role']!r:.40})"
            if "tool_calls" in message:
                mark = functools.partial(trace, f"a tool call in {where}")
                return _with_calls(message, lambda x: x | {"name": mark(str(x.get("name", "")))})
            what = where if isinstance(message["content"], str) else f"a part of {where}"
            return with_texts(message, functools.partial(trace, what))

        messages = [marked(*pair) for pair in enumerate(self.messages, 1)]
        try:
            text = self._replace(messages=messages).text()
        except Exception:  # The template parses what it is given, so it does read it.
            return None
        found = set(re.findall(TRACER.replace("{:08}", r"0\d{7}"), text))
        return next((what for tracer, what in traced.items() if tracer not in found), None)


def _check_size(data: object, check_length: Callable[[int], None]) -> None:
    """Count about as many characters as indented JSON has. Rendering copies them several times."""
    size = 0
    waiting = [(data, 0)]
    while waiting:
        value, depth = waiting.pop()
        if depth > MAX_DEPTH:
            raise ValueError(f"its messages, tools or variables are over {MAX_DEPTH} levels deep")
        if isinstance(value, str):
            check_length(size := size + len(value))
        elif isinstance(value, dict | list | tuple):
            check_length(size := size + len(value) * (4 * depth + 1))
            inner = [*value, *value.values()] if isinstance(value, dict) else value
            waiting += [(x, depth + 1) for x in inner if isinstance(x, str | dict | list | tuple)]


def with_texts(message: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    if isinstance(content := message["content"], str):
        return message | {"content": change(content)}
    parts = [x | {"text": change(x["text"])} if x["type"] == "text" else x for x in content]
    return message | {"content": parts}


def with_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    """Templates read `reasoning_content`, or `thinking`. Only later transformers fill those in."""
    given = [message[key] for key in REASONING_KEYS if message.get(key) is not None]
    return {"thinking": given[0], **message, "reasoning_content": given[0]} if given else message


def _with_calls(
    message: dict[str, Any], change: Callable[[dict[str, Any]], dict[str, Any]]
) -> dict[str, Any]:
    def changed(call: dict[str, Any]) -> dict[str, Any]:
        return (
            call | {"function": changed(call["function"])} if "function" in call else change(call)
        )

    if "tool_calls" not in message:
        return message
    return message | {"tool_calls": list(map(changed, message["tool_calls"]))}


def with_parsed_arguments(message: dict[str, Any]) -> dict[str, Any]:
    """OpenAI sends a tool call's arguments as a JSON string, but templates expect a mapping."""

    def parsed(function: dict[str, Any]) -> dict[str, Any]:
        if isinstance(text := function.get("arguments"), str):
            with suppress(ValueError, RecursionError):  # The model's output may not be valid JSON.
                if isinstance(arguments := json.loads(text.strip() or "{}"), dict):
                    return function | {"arguments": arguments}
        return function

    return _with_calls(message, parsed)


@functools.cache
def _blank_tokenizer() -> Any:
    """Return an empty tokenizer: `apply_chat_template` is its method, but needs no vocabulary."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()))

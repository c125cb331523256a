"""Rendering a chat template with transformers.

This file imports nothing from jspec, because it also runs as a script in a subprocess with time and
memory limits.
"""

import functools
import json
import re
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any, NamedTuple

MAX_SECONDS, MAX_MEMORY, MAX_CHARACTERS = 10, 2**31, 2**25  # for a template that is not trusted
PROBE = "jspec-probe"  # marker text, rendered to test how a template handles content parts

Messages = list[dict[str, Any]]
_one_at_a_time = threading.Lock()


class Rendering(NamedTuple):
    """Everything that determines a prompt's text, as plain data."""

    template: str
    messages: Messages
    tools: list[dict[str, Any]] | None
    continue_final_message: bool
    variables: dict[str, Any]

    def text(self) -> str:
        """Render the template. It is arbitrary Jinja code, so this can raise any exception."""
        parsed = list(map(_with_parsed_arguments, self.messages))
        try:
            return self._replace(messages=parsed)._text()
        except TypeError:  # DeepSeek's templates concatenate `arguments`, so they need a string.
            return self._text()

    def _text(self) -> str:
        roles = {x["role"] for x in self.messages if _has_text_parts(x)}
        own = {role for role in roles if self._renders_parts(role)}
        ready = self._replace(
            messages=[x if x["role"] in own else joined(x) for x in self.messages]
        )
        text = ready._apply()
        if self.tools and ready._ignores_tools(text):
            raise ValueError("it would drop the tools; give a chat_template that renders them")
        return text

    def text_within_limits(self) -> str:
        """Render in a subprocess, because Jinja's sandbox limits neither time nor memory."""
        command = [sys.executable, "-P", __file__]
        try:
            with _one_at_a_time:
                done = subprocess.run(
                    command,
                    input=json.dumps(self),
                    capture_output=True,
                    text=True,
                    timeout=MAX_SECONDS,
                )
        except subprocess.TimeoutExpired:
            raise ValueError(f"it ran for over {MAX_SECONDS} seconds") from None
        result = {"error": "its process crashed"} if done.returncode else json.loads(done.stdout)
        if "error" in result:
            raise ValueError(result["error"])
        return result["text"]

    def _apply(self) -> str:
        return _blank_tokenizer().apply_chat_template(
            self.messages,
            tools=self.tools,
            chat_template=self.template,
            tokenize=False,
            add_generation_prompt=not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            **self.variables,
        )

    def _renders_parts(self, role: str) -> bool:
        """Return whether the template renders a list of content parts for `role`.

        A template that does not will raise an error, drop the list, or print it as raw data.
        """
        parts = [{"type": "text", "text": PROBE}]
        messages = [
            x | {"content": parts} if x["role"] == role and _has_text_parts(x) else joined(x)
            for x in self.messages
        ]
        try:
            text = self._replace(messages=messages, continue_final_message=False)._apply()
        except Exception:
            return False
        dumped = re.search(f"""text['"]: ?['"]{PROBE}""", text)
        return PROBE in text.lower() and not dumped

    def _ignores_tools(self, text: str) -> bool:
        try:
            return self._replace(tools=None)._apply() == text
        except Exception:  # The template fails without tools, so it does use them.
            return False


def _with_parsed_arguments(message: dict[str, Any]) -> dict[str, Any]:
    """OpenAI sends a tool call's arguments as a JSON string, but templates expect a mapping."""

    def parsed(call: dict[str, Any]) -> dict[str, Any]:
        if "function" in call:
            return call | {"function": parsed(call["function"])}
        if isinstance(text := call.get("arguments"), str):
            with suppress(ValueError, RecursionError):  # The model's output may not be valid JSON.
                if isinstance(arguments := json.loads(text.strip() or "{}"), dict):
                    return call | {"arguments": arguments}
        return call

    return (
        message | {"tool_calls": list(map(parsed, message["tool_calls"]))}
        if "tool_calls" in message
        else message
    )


def _has_text_parts(message: dict[str, Any]) -> bool:
    parts = message["content"]
    return isinstance(parts, list) and all(part["type"] == "text" for part in parts)


def joined(message: dict[str, Any]) -> dict[str, Any]:
    """Turn content that has only text parts into a string, with a line for each, as vLLM does."""
    if not _has_text_parts(message):
        return message
    return message | {"content": "\n".join(part["text"] for part in message["content"])}


@functools.cache
def _blank_tokenizer() -> Any:
    """Return an empty tokenizer: `apply_chat_template` is its method, but needs no vocabulary."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()))


def _main() -> None:
    rendering = Rendering(*json.load(sys.stdin))
    _blank_tokenizer()
    if sys.platform == "linux":
        import resource

        with open("/proc/self/statm") as sizes:
            most = int(sizes.read().split()[0]) * resource.getpagesize() + MAX_MEMORY
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
        resource.setrlimit(resource.RLIMIT_CPU, (2 * MAX_SECONDS,) * 2)  # if the parent is killed
    try:
        if len(text := rendering.text()) > MAX_CHARACTERS:
            raise ValueError(f"it wrote over {MAX_CHARACTERS:,} characters")
        json.dump({"text": text}, sys.stdout)
    except Exception as error:
        json.dump({"error": str(error)[:1000] or type(error).__name__}, sys.stdout)


if __name__ == "__main__":
    _main()

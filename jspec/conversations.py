"""OpenAI-style conversations."""

from collections.abc import Mapping, Sequence
from typing import Any

from jspec.errors import JspecError

Conversation = Sequence[Mapping[str, Any]]
EMPTY_PROMPT = "The prompt is empty; give some text."


def user_turn(text: str) -> Conversation:
    return [{"role": "user", "content": text}]


def check_conversation(messages: object) -> list[dict[str, Any]]:
    """Return the messages with lower-case roles and plain-text content, or raise."""
    if not isinstance(messages, list | tuple):
        raise JspecError(f"A conversation must be a list of messages, not {_kind(messages)}.")
    checked = [_check_message(message) for message in messages]
    if not any(message["content"].strip() for message in checked):
        raise JspecError(EMPTY_PROMPT)
    return checked


def _check_message(message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise JspecError('Each message must look like {"role": "user", "content": "..."}.')
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
        if not all(isinstance(text, str) for text in texts):
            raise JspecError('Each content part must look like {"type": "text", "text": "..."}.')
        content = "\n".join(map(str, texts))
    if not isinstance(content, str):
        raise JspecError(f"A message's content must be text, not {_kind(content)}.")
    return {**message, "role": message["role"].lower(), "content": content}


def _kind(value: object) -> str:
    return "nothing" if value is None else type(value).__name__

"""OpenAI-style conversations."""

from collections.abc import Mapping, Sequence
from typing import Any

from jspec.errors import JspecError
from jspec.text.images import ImageSource, image_source
from jspec.text.rendering import joined

Conversation = Sequence[Mapping[str, Any]]
EMPTY_PROMPT = "The prompt is empty; give some text."


def user_turn(text: str, images: Sequence[object] = ()) -> Conversation:
    parts = [*({"type": "image", "image": x} for x in images), {"type": "text", "text": text}]
    return [{"role": "user", "content": parts if images else text}]


def images_of(checked: Conversation) -> list[ImageSource]:
    lists = (x["content"] for x in checked if isinstance(x["content"], list))
    return [part["image"] for parts in lists for part in parts if part["type"] == "image"]


def check_conversation(messages: object) -> list[dict[str, Any]]:
    """Return the messages as templates expect them, with lower-case roles, or raise."""
    if not isinstance(messages, list | tuple):
        raise JspecError(f"A conversation must be a list of messages, not {_kind(messages)}.")
    checked = [_check_message(message) for message in messages]
    if not images_of(checked) and not any(joined(x)["content"].strip() for x in checked):
        raise JspecError(EMPTY_PROMPT)
    return checked


def is_message(value: object) -> bool:
    """The openai client returns its messages as pydantic models."""
    return isinstance(value, Mapping) or hasattr(value, "model_dump")


def _check_message(message: Any) -> dict[str, Any]:
    if hasattr(message, "model_dump"):
        message = message.model_dump(exclude_none=True)
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise JspecError('Each message must look like {"role": "user", "content": "..."}.')
    checked, content = {**message, "role": message["role"].lower()}, message.get("content")
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise JspecError(f"tool_calls must be a list, not {_kind(calls)}.")
        checked["tool_calls"] = [_check_call(call) for call in calls]
        content = "" if content is None else content
    else:  # Templates treat the key's presence as a tool call, even if its value is empty.
        checked.pop("tool_calls", None)
    if isinstance(content, list):
        content = [_check_part(part) for part in content]
    elif not isinstance(content, str):
        raise JspecError(f"A message's content must be text, not {_kind(content)}.")
    return checked | {"content": content}


def _check_call(call: Any) -> dict[str, Any]:
    if hasattr(call, "model_dump"):
        call = call.model_dump(exclude_none=True)
    if not isinstance(call, Mapping):
        raise JspecError(
            'A tool call must look like {"function": {"name": ..., "arguments": ...}}.'
        )
    return {**call, "function": _check_call(call["function"])} if "function" in call else dict(call)


def _check_part(part: object) -> dict[str, Any]:
    given = {str(key).lower(): x for key, x in part.items()} if isinstance(part, Mapping) else {}
    if isinstance(given.get("text"), str):
        return {"type": "text", "text": given["text"]}
    if given.get("image") is not None:
        return {"type": "image", "image": image_source(given["image"])}
    if url := given.get("image_url"):
        url = url.get("url") if isinstance(url, Mapping) else url
        if not isinstance(url, str) or url[:5].lower() != "data:":
            raise JspecError("An image_url must be a data URL, since jspec fetches nothing.")
        return {"type": "image", "image": image_source(url)}
    raise JspecError(
        'Each content part must look like {"type": "text", "text": "..."} or '
        '{"type": "image", "image": "photo.jpg"}.'
    )


def _kind(value: object) -> str:
    return "nothing" if value is None else type(value).__name__

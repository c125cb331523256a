"""OpenAI-style conversations. Those of every front end are checked and normalised here."""

from collections.abc import Mapping, Sequence
from typing import Any

from jspec.errors import JspecError
from jspec.text.images import ImageSource, image_source

Conversation = Sequence[Mapping[str, Any]]
Messages = list[dict[str, Any]]  # a conversation that has been checked
EMPTY_PROMPT = "The prompt is empty; give some text."
SAME_ROLES = {"developer": "system"}
# Other APIs put these beside a message's content, where no template would see them.
MISPLACED = {
    **dict.fromkeys(("image", "images"), "give each image as a part of its content"),
    "function_call": "use tool_calls",
    "audio": "jspec reads no audio",
}


def user_turn(text: str, images: Sequence[object] = ()) -> Conversation:
    parts = [*({"type": "image", "image": x} for x in images), {"type": "text", "text": text}]
    return [{"role": "user", "content": parts if images else text}]


def system_turn(text: str | None) -> Conversation:
    return [] if text is None else [{"role": "system", "content": text}]


def images_of(checked: Conversation) -> list[ImageSource]:
    lists = (x["content"] for x in checked if isinstance(x["content"], list))
    return [part["image"] for parts in lists for part in parts if part["type"] == "image"]


def has_text_parts(message: Mapping[str, Any]) -> bool:
    parts = message["content"]
    return isinstance(parts, list) and all(part["type"] == "text" for part in parts)


def joined(message: dict[str, Any]) -> dict[str, Any]:
    """Turn content that has only text parts into a string, with a line for each, as vLLM does."""
    if not has_text_parts(message):
        return message
    return message | {"content": "\n".join(part["text"] for part in message["content"])}


def check_conversation(messages: object) -> Messages:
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
    role = message["role"].lower()
    checked = {**message, "role": SAME_ROLES.get(role, role)}
    content = message.get("content")
    for key, advice in MISPLACED.items():
        if message.get(key):
            raise JspecError(f'A message cannot have "{key}"; {advice}.')
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise JspecError(f"tool_calls must be a list, not {_kind(calls)}.")
        checked["tool_calls"] = [_check_call(call) for call in calls]
    else:  # Templates treat the key's presence as a tool call, even if its value is empty.
        checked.pop("tool_calls", None)
    if content is None and (calls or role == "assistant"):
        content = ""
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
    shows_image = given.get("image") is not None or given.get("image_url")
    if given.get("text") and shows_image:
        raise JspecError("A content part has both text and an image; give each a part of its own.")
    if isinstance(given.get("text"), str) and not shows_image:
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

"""Turning OpenAI, MT-Bench, Alpaca and ShareGPT records of a prompts file into conversations."""

import json
from collections.abc import Mapping
from typing import Any

from jspec.errors import JspecError
from jspec.text.conversations import check_conversation, user_turn
from jspec.text.rendering import Messages

# The first of these that a record has holds its prompt.
KEYS = ("messages", "prompt", "turns", "conversations", "conversation", "instruction", "question")
NAMED_KEYS = ", ".join(f'"{key}"' for key in KEYS[:-1]) + f' or "{KEYS[-1]}"'
ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"
    ),
    **dict.fromkeys(("tool", "observation", "function_response"), "tool"),
    "system": "system",
}


def lower_keys(record: Any) -> Any:
    return {key.lower(): v for key, v in record.items()} if isinstance(record, dict) else record


def is_record(value: object) -> bool:
    return isinstance(value, dict) and not lower_keys(value).keys().isdisjoint(KEYS)


def is_conversation(value: object) -> bool:
    def is_message(item: object) -> bool:
        keys = lower_keys(item).keys() if isinstance(item, dict) else set()
        return keys >= {"from", "value"} or ("role" in keys and not is_record(item))

    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def read_record(record: Any) -> tuple[Messages, list[Any] | None]:
    """Return a record's checked messages, and its tools."""
    fields = lower_keys(record) if isinstance(record, dict) else {"prompt": record}
    prompt = _prompt(fields)
    if not isinstance(prompt, str | list):
        raise JspecError("A prompt must be a string or a list of messages.")
    turns = user_turn(prompt) if isinstance(prompt, str) else prompt
    messages = check_conversation([_message(lower_keys(turn)) for turn in turns])
    tools = fields.get("tools")
    if isinstance(tools, str) and tools.lstrip().startswith("["):
        tools = parsed("tools", tools)
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        tools = None  # Some datasets use the key for a label.
    return check_conversation(_with_system(_with_images(messages, fields), fields)), tools or None


def parsed(key: str, value: Any) -> Any:
    """Tables, and some datasets, keep a list or an object as a string of JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise JspecError(f'"{key}" must hold JSON, not {value!r:.80}.') from None


def _prompt(fields: Mapping[str, Any]) -> Any:
    present = [key for key in KEYS if fields.get(key) is not None]
    if not present:
        raise JspecError(f"A record needs {NAMED_KEYS}.")
    key = next((key for key in present if fields[key] != ""), present[0])
    if key == "turns":
        turns = fields[key]
        if not isinstance(turns, list) or not turns or not isinstance(turns[0], str):
            raise JspecError('"turns" must be a list of one or more strings.')
        return turns[0]
    if key not in ("prompt", "instruction", "question") or not isinstance(fields[key], str):
        return fields[key]
    texts = [*_history(fields, strict=key != "prompt"), _question(fields, key)]
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]


def _question(fields: Mapping[str, Any], key: str) -> str:
    """Join Alpaca's fields into one message. A "prompt" often contains its "input" already."""
    parts = (
        ["input"] if key == "prompt" else [x for x in ("question", "input", "context") if x != key]
    )
    extras = [x for x in map(fields.get, parts) if isinstance(x, str) and x.strip()]
    new = [extra for extra in extras if key != "prompt" or extra not in fields[key]]
    return "\n\n".join(filter(None, [fields[key], *new]))


def _history(fields: Mapping[str, Any], strict: bool) -> list[Any]:
    """Flatten Alpaca's "history" pairs. Unless `strict`, a "history" of another form is ignored."""
    history = fields.get("history") or []
    if isinstance(history, list) and all(isinstance(x, list) and len(x) == 2 for x in history):
        return [text for pair in history for text in pair]
    if strict:
        raise JspecError('"history" must be a list of [question, answer] pairs.')
    return []


def _message(turn: Any) -> Any:
    if not isinstance(turn, dict):
        return turn
    if "role" not in turn and "from" in turn:  # ShareGPT
        if (speaker := str(turn["from"]).strip().lower()) not in ROLES:
            raise JspecError(f'"from" must be one of {", ".join(ROLES)}, not {turn["from"]!r}.')
        turn = {"role": speaker, "content": turn.get("value")}
    role = str(turn.get("role")).lower()
    if role == "function_call":
        calls = parsed(role, turn.get("content"))
        calls = calls if isinstance(calls, list) else [calls]
        turn = {"tool_calls": [{"type": "function", "function": call} for call in calls]}
    return turn | {"role": ROLES[role]} if role in ROLES else turn


def _with_system(messages: Messages, fields: Mapping[str, Any]) -> Messages:
    content = fields.get("system") or fields.get("system_prompt") or ""
    if not isinstance(content, str | list):
        raise JspecError('"system" must be a string, or a list of text parts.')
    system = {"role": "system", "content": content}
    if not str(content).strip() or messages[0] == system:
        return messages
    if messages[0]["role"] == "system":
        raise JspecError('"system" differs from the first message, which is also a system message.')
    return [system, *messages]


def _with_images(messages: Messages, fields: Mapping[str, Any]) -> Messages:
    """Put a record's images where `<image>` marks them, as LLaVA's data does, or else in front."""
    given = fields.get("images") or fields.get("image") or []
    images = given if isinstance(given, list) else [given]
    # `datasets` saves an image as an object with a path.
    images = [x.get("path") if isinstance(x, dict) else x for x in images]
    turns = [x for x in messages if x["role"] == "user" and isinstance(x["content"], str)]
    if not images or not turns:
        return messages
    marked = sum(turn["content"].count("<image>") for turn in turns)
    if marked not in (0, len(images)):
        raise JspecError(f"The record has {len(images)} image(s), but {marked} <image> mark(s).")
    turns[0]["content"] = "<image>" * (len(images) - marked) + turns[0]["content"]
    waiting = iter(images)
    for turn in (turn for turn in turns if "<image>" in turn["content"]):
        first, *rest = turn["content"].split("<image>")
        parts = [
            {"text": first},
            *(x for y in rest for x in ({"image": next(waiting)}, {"text": y})),
        ]
        turn["content"] = [part for part in parts if part != {"text": ""}]
    return messages

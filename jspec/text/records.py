"""Turning OpenAI, MT-Bench, Alpaca and ShareGPT records of a prompts file into conversations."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from jspec.errors import JspecError
from jspec.text.conversations import Messages, check_conversation, user_turn
from jspec.text.openai_fields import UNLIMITED, from_batch_line, is_batch_line

# The first of these that a record has holds its prompt.
KEYS = ("messages", "prompt", "turns", "conversations", "conversation", "instruction", "question")
NAMED_KEYS = ", ".join(f'"{key}"' for key in KEYS[:-1]) + f' or "{KEYS[-1]}"'
ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"
    ),
    **dict.fromkeys(("tool", "observation", "function_response"), "tool"),
    **dict.fromkeys(("system", "developer"), "system"),
}
OPTIONS = {name: name for name in ("tool_choice", "parallel_tool_calls", "chat_template_kwargs")}
# What a record cannot set: the value that asks for nothing, and what to do instead.
REFUSED = {
    "n": (1, "repeat the record"),
    "response_format": ({"type": "text"}, 'use "structured_outputs"'),
    "top_logprobs": (0, 'give their number as "logprobs"'),
    "sampling_params": ({}, "give each setting as a key of the record"),
}
# A record's key -> the field of `SamplingParams` that it sets
SETTINGS = dict.fromkeys(("max_completion_tokens", "max_new_tokens"), "max_tokens") | {
    name: name
    for name in (
        *("temperature", "top_k", "top_p", "min_p", "seed", "logit_bias", "structured_outputs"),
        *("repetition_penalty", "presence_penalty", "frequency_penalty", "min_tokens"),
        *("max_tokens", "stop", "stop_token_ids", "ignore_eos", "include_stop_str_in_output"),
        *("skip_special_tokens", "logprobs", "logprobs_mode", "prompt_logprobs", "cache_salt"),
        *REFUSED,
    )
}
TEXT_SETTINGS = ("stop", "logprobs_mode", "cache_salt", "tool_choice")
KNOWN_KEYS = {
    *(*KEYS, *OPTIONS, *SETTINGS, "input", "context", "history", "tools"),
    *("system", "system_prompt", "image", "images"),
}


def lower_keys(record: Any) -> Any:
    return {key.lower(): v for key, v in record.items()} if isinstance(record, dict) else record


def is_record(value: object) -> bool:
    return isinstance(value, dict) and (
        is_batch_line(value) or not lower_keys(value).keys().isdisjoint(KEYS)
    )


def is_conversation(value: object) -> bool:
    def is_message(item: object) -> bool:
        keys = lower_keys(item).keys() if isinstance(item, dict) else set()
        return keys >= {"from", "value"} or ("role" in keys and not is_record(item))

    return isinstance(value, list) and bool(value) and all(map(is_message, value))


class Record(NamedTuple):
    messages: Messages
    options: dict[str, Any]  # of the chat template
    settings: dict[str, Any]  # of sampling
    columns: dict[str, Any]  # all that is left, under the names that the file has
    raw: bool = False  # whether it asks for a completion, with no chat template


def read_record(record: Any) -> Record:
    """Each step removes the fields that it uses, so that none can be lost."""
    if is_batch_line(record):
        plain, columns, raw = from_batch_line(record, {*SETTINGS, *OPTIONS, "tools"})
        read = read_record(plain)
        unlimited = {"max_tokens": None} if read.settings.get("max_tokens") == UNLIMITED else {}
        return read._replace(settings=read.settings | unlimited, columns=columns, raw=raw)
    fields = lower_keys(record) if isinstance(record, dict) else {"prompt": record}
    if isinstance(record, dict):
        names = [key.lower() for key in record]
        if twice := [key for key in KNOWN_KEYS & fields.keys() if names.count(key) > 1]:
            raise JspecError(f'Two keys are named "{min(twice)}", in different letter case.')
    prompt = _prompt(fields)
    if not isinstance(prompt, str | list):
        raise JspecError("A prompt must be a string or a list of messages.")
    turns = user_turn(prompt) if isinstance(prompt, str) else prompt
    messages = check_conversation([_message(lower_keys(turn)) for turn in turns])
    messages = check_conversation(_with_system(_with_images(messages, fields), fields))
    options = _tools(fields) | _settings(fields, OPTIONS)
    settings = _settings(fields, SETTINGS)
    if isinstance(predicted := fields.get("prediction"), str) and predicted.strip():
        settings["prediction"] = predicted  # It stays a column too, since many data sets have one.
    given = record.items() if isinstance(record, dict) else ()
    return Record(messages, options, settings, {k: x for k, x in given if k.lower() in fields})


def parsed(key: str, value: Any) -> Any:
    """Tables, and some datasets, keep a list or an object as a string of JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise JspecError(f'"{key}" must hold JSON, not {value!r:.80}.') from None


def _is_blank(value: object) -> bool:
    """A table's empty cell is "", and pandas writes NaN."""
    blank_text = isinstance(value, str) and not value.strip()
    return blank_text or value is None or (isinstance(value, float) and math.isnan(value))


def _prompt(fields: dict[str, Any]) -> Any:
    present = [key for key in KEYS if fields.get(key) is not None]
    if not present:
        raise JspecError(f"A record needs {NAMED_KEYS}.")
    key = next((key for key in present if fields[key] != ""), present[0])
    prompt = fields.pop(key)
    if key == "turns":
        if not isinstance(prompt, list) or not prompt or not isinstance(prompt[0], str):
            raise JspecError('"turns" must be a list of one or more strings.')
        return prompt[0]
    if key not in ("prompt", "instruction", "question") or not isinstance(prompt, str):
        return prompt
    texts = [*_history(fields, strict=key != "prompt"), _question(prompt, fields, key)]
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]


def _question(prompt: str, fields: dict[str, Any], key: str) -> str:
    """Join Alpaca's fields into one message. A "prompt" often contains its "input" already."""
    texts = [prompt]
    for name in ("input", "context") if key == "prompt" else ("question", "input", "context"):
        value = fields.get(name)
        if _is_blank(value) or value in ([], {}):
            fields.pop(name, None)
        elif not (key == "prompt" and isinstance(value, str) and _quotes(prompt, value)):
            texts.append(_as_text(name, fields.pop(name)))
    return "\n\n".join(filter(None, texts))


def _quotes(prompt: str, text: str) -> bool:
    return text in prompt and bool(re.search(rf"(?<!\w){re.escape(text)}(?!\w)", prompt))


def _as_text(name: str, value: Any) -> str:
    if name == "context" and isinstance(value, list) and all(isinstance(x, str) for x in value):
        return "\n\n".join(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _history(fields: dict[str, Any], strict: bool) -> list[Any]:
    """Flatten Alpaca's "history" pairs. Unless `strict`, one of another form is a column."""
    history = fields.get("history") or []
    if isinstance(history, list) and all(isinstance(x, list) and len(x) == 2 for x in history):
        fields.pop("history", None)
        return [text for pair in history for text in pair]
    if strict:
        raise JspecError('"history" must be a list of [question, answer] pairs.')
    return []


def _tools(fields: dict[str, Any]) -> dict[str, Any]:
    """Some datasets use the key for labels, which stay a column."""

    def is_label(value: object) -> bool:
        return isinstance(value, str) and not value.lstrip().startswith(("[", "{"))

    given = fields.get("tools")
    if _is_blank(given) or is_label(given):
        return {}
    tools = parsed("tools", given)
    tools = tools if isinstance(tools, list) else [tools]
    if all(map(is_label, tools)):
        return {}
    tools = [tool if is_label(tool) else parsed("tools", tool) for tool in tools]
    if not all(isinstance(tool, dict) for tool in tools):
        raise JspecError('"tools" must be a JSON schema, or a list of them.')
    del fields["tools"]
    return {"tools": tools}


def _settings(fields: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key in [key for key in fields if key in names]:
        if _is_blank(value := fields.pop(key)) and not (key == "stop" and value):
            continue
        value = _setting(key, value)
        if key in REFUSED and value != REFUSED[key][0]:
            raise JspecError(f'A record cannot set "{key}"; {REFUSED[key][1]}, or rename the key.')
        if key not in REFUSED and settings.setdefault(names[key], value) != value:
            raise JspecError(f'"{key}" contradicts another key for {names[key]}.')
    return settings


def _setting(key: str, value: Any) -> Any:
    """A table has only text, and a column with gaps has only floats."""
    if isinstance(value, str) and (key not in TEXT_SETTINGS or re.match(r'\[\s*"|\{\s*"', value)):
        value = parsed(key, value.lower() if value.isalpha() else value)
    if key == "logit_bias" and isinstance(value, dict):
        return {int(token) if token.isdecimal() else token: x for token, x in value.items()}
    return int(value) if isinstance(value, float) and value.is_integer() else value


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


def _with_system(messages: Messages, fields: dict[str, Any]) -> Messages:
    content = fields.pop("system", None) or fields.pop("system_prompt", None) or ""
    if not isinstance(content, str | list):
        raise JspecError('"system" must be a string, or a list of text parts.')
    system = {"role": "system", "content": content}
    if not str(content).strip() or messages[0] == system:
        return messages
    if messages[0]["role"] == "system":
        raise JspecError('"system" differs from the first message, which is also a system message.')
    return [system, *messages]


def _with_images(messages: Messages, fields: dict[str, Any]) -> Messages:
    """Put a record's images where `<image>` marks them, as LLaVA's data does, or else in front."""
    given = fields.pop("images", None) or fields.pop("image", None) or []
    images = given if isinstance(given, list) else [given]
    # `datasets` saves an image as an object with a path.
    images = [x.get("path") if isinstance(x, dict) else x for x in images]
    turns = [x for x in messages if x["role"] == "user" and isinstance(x["content"], str)]
    if not images:
        return messages
    if not turns:
        raise JspecError("The record has images, but no user message of plain text to put them in.")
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

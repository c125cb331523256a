"""Reading one tool call from an answer that may not be whole yet."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import regex

from jspec.errors import JspecError
from jspec.text.alternatives import EVERY_TYPE, Alternative, alternatives
from jspec.text.call_formats import BareKeys, JsonCall, NamedJson, XmlCall
from jspec.text.schemas import TYPES
from jspec.text.tool_calls import Calls, Tool

PYTHONS = {"True": "true", "False": "false", "None": "null"}
JSON_STRING = r'"(?:[^"\\\n]|\\.)*+"'
NOT_JSON = (ValueError, RecursionError)


class Read(NamedTuple):
    """A stretch of text. Without `arguments` it only looked like a call."""

    end: int
    name: Any = None
    arguments: str | None = None  # in JSON, with numbers as the model wrote them


class Unfinished(Exception):
    """More text may make this a call."""


def read_call(text: str, start: int, calls: Calls) -> Read | None:
    """Return `None` if no call begins at `start`."""
    match calls.format.body:
        case JsonCall():
            return _json_call(text, start, bool(calls.format.opener))
        case NamedJson(marker, id_marker):
            of_id = rf"(?:{regex.escape(id_marker)}\w*)?" if id_marker else ""
            head = _match(rf"({_names(calls.tools)}){of_id}{regex.escape(marker)}\s*", text, start)
            return head and json_arguments(text, head.end(), head[1])
        case XmlCall() as body:
            return _xml_call(text, start, body, calls.tools)
        case BareKeys(prefix, quote):
            head = _match(rf"{regex.escape(prefix)}({_names(calls.tools)})(?=\{{)", text, start)
            return head and _bare_keys(text, head.end(), head[1], quote)


def _match(pattern: str, text: str, start: int) -> Any:
    found = regex.compile(pattern, regex.DOTALL).match(text, start, partial=True)
    if found and found.partial:
        raise Unfinished
    return found


def _names(tools: Sequence[Tool]) -> str:
    return "|".join(regex.escape(tool.name) for tool in tools)


def _object(text: str, start: int) -> tuple[dict[str, Any], int] | None:
    if not _match(r"\{", text, start):
        return None
    try:
        return json.JSONDecoder().raw_decode(text, start)
    except NOT_JSON:
        raise Unfinished from None


def json_arguments(text: str, start: int, name: str) -> Read | None:
    start = len(text) - len(text[start:].lstrip())
    found = _object(text, start)
    return found and Read(found[1], name, text[start : found[1]])


def _json_call(text: str, start: int, fenced: bool) -> Read | None:
    if not (found := _object(text, start)):
        return None
    value, end = found
    keys = [key for key in ("arguments", "parameters") if key in value]
    arguments = value[keys[0]] if keys else {}
    if not (keys or fenced) or not isinstance(arguments, dict):
        return Read(end)
    for key in re.compile(rf'(?<!\\)"{keys[0]}"\s*:\s*').finditer(text, start, end) if keys else ():
        inner, after = json.JSONDecoder().raw_decode(text, key.end())
        if inner == arguments:
            return Read(end, value.get("name"), text[key.end() : after])
    return Read(end, value.get("name"), json.dumps(arguments))


def _xml_call(text: str, start: int, body: XmlCall, tools: Sequence[Tool]) -> Read | None:
    def tag(form: str, inner: str) -> str:
        return f"({inner})".join(map(regex.escape, form.split("{}")))

    key = tag(body.parameter, r"[^>\n]*?")
    end = regex.escape(body.end_parameter)
    nested = rf'\s*[\[{{](?:{JSON_STRING}|(?!{end})[^"])*+'  # Its strings may hold the closer.
    parameter = rf"(?>{key}({nested}|.*?){end}\s*)"
    pattern = (
        rf"{tag(body.function, _names(tools))}\s*{parameter}*{regex.escape(body.end_function)}"
    )
    if not (found := _match(pattern, text, start)):
        return None
    schema = next(tool.parameters for tool in tools if tool.name == found[1])
    values = (x.removeprefix(body.pad).removesuffix(body.pad) for x in found.captures(3))
    pairs = dict(zip(found.captures(2), values, strict=True)).items()
    members = (f"{_quoted(key)}: {_typed(x, _allowed(schema, key))}" for key, x in pairs)
    return Read(found.end(), found[1], f"{{{', '.join(members)}}}")


def _allowed(root: Any, key: str) -> list[Alternative]:
    """Return nothing if the parameter's type is unknown."""
    with suppress(JspecError, TypeError, AttributeError):  # No one has checked this schema.
        schemas = [y for x in alternatives(root, root) for y in x.schemas]
        declared = [x["properties"][key] for x in schemas if key in x.get("properties", {})]
        others = [x["additionalProperties"] for x in schemas if "additionalProperties" in x]
        found = alternatives(root, {"anyOf": declared or others})
        return found if len({x.type for x in found}) < len(EVERY_TYPE) else []
    return []


def _typed(text: str, allowed: Sequence[Alternative]) -> str:
    """Return a value as JSON. Where a string may stand, only null, a list or an object is none."""
    if not allowed:
        return _quoted(text)
    strings = any(x.type == "string" and text in (x.values or [text]) for x in allowed)
    written = text if strings else text.strip()
    written = re.sub(
        rf"{JSON_STRING}|{'|'.join(PYTHONS)}", lambda x: PYTHONS.get(x[0], x[0]), written
    )
    with suppress(*NOT_JSON):
        kind = TYPES[type(json.loads(written, parse_constant=int))]  # `int` refuses NaN.
        instead = {x.type for x in allowed} & {"null", "array", "object"}
        if not strings or (kind in instead and written == written.lstrip()):
            return written
    return _quoted(text)


def _bare_keys(text: str, start: int, name: str, quote: str) -> Read:
    mark = regex.escape(quote)
    string = rf"(?>{mark}(.*?){mark})"
    whole = _match(rf"(\{{(?:{string}|(?!{mark})[^{{}}]|(?1))*+\}})", text, start)
    if not whole:
        raise Unfinished

    def as_json(found: Any) -> str:
        if found[1] is not None or found[2]:
            return _quoted(found[1] if found[1] is not None else found[2].strip())
        return PYTHONS[found[0]]

    key = rf"(?<=[{{,]\s*)((?:(?!{mark})[^{{}}\[\],:\"])+)(?=:)"
    written = regex.sub(rf"(?s){string}|{key}|{'|'.join(PYTHONS)}", as_json, whole[0])
    try:
        json.loads(written, parse_constant=int)
    except NOT_JSON:
        return Read(whole.end())
    return Read(whole.end(), name, written)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)

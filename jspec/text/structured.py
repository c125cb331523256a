"""Checking what `structured_outputs` asks for. This needs no model, and no llguidance."""

import json
from collections.abc import Mapping
from typing import Any

from jspec.errors import JspecError, check_object, first_line

KINDS = ("json", "json_object", "regex", "choice", "grammar")
MAX_CHARACTERS = 100_000
MAX_DEPTH = 64
# Their values are data, where "$ref" is a key like any other.
DATA = ("const", "enum", "default", "examples")
BY_NAME = ("properties", "patternProperties", "$defs", "definitions")


def check_structured(given: object) -> dict[str, Any]:
    """Return a copy with one key, whose value is plain data."""
    asked = {k: x for k, x in check_object("structured_outputs", given).items() if x is not None}
    if len(asked) != 1 or not asked.keys() <= set(KINDS):
        raise JspecError(
            f"structured_outputs takes exactly one of {', '.join(KINDS)}, not {list(asked)!r:.80}."
        )
    ((kind, value),) = asked.items()
    name = f"The {kind} of structured_outputs"
    if kind == "json":
        return {kind: check_schema("The schema of structured_outputs", value)}
    if kind == "json_object":
        wanted = "true" if value is not True else None
    elif kind == "choice":
        value = list(value) if isinstance(value, tuple) else value
        fits = isinstance(value, list) and value and all(isinstance(x, str) for x in value)
        wanted = None if fits else "a list of one or more strings"
    else:
        wanted = None if isinstance(value, str) and value else "text that is not empty"
    if wanted:
        raise JspecError(f"{name} must be {wanted}, not {value!r:.80}.")
    return {kind: _copy(name, value)}


def check_schema(name: str, given: Any) -> dict[str, Any]:
    """Take a JSON schema, its text, or a pydantic model."""
    try:
        if hasattr(given, "model_json_schema"):
            given = given.model_json_schema()
        given = json.loads(given) if isinstance(given, str) else given
    except Exception as error:  # pydantic raises its own.
        raise JspecError(f"{name} is not JSON: {first_line(error)}.") from None
    if not isinstance(given, Mapping):
        raise JspecError(f"{name} must be an object or a pydantic model, not {given!r:.80}.")
    _check_parts(name, copied := _copy(name, dict(given)), [], "schema")
    return copied


def _check_parts(name: str, part: Any, path: list[str], role: str) -> None:
    """`role` is "schema", "names" for an object of schemas, or "data"."""
    if len(path) > MAX_DEPTH:
        raise JspecError(f"{name} is nested over {MAX_DEPTH} levels deep, in #/{path[0]:.80}.")
    if isinstance(part, Mapping):
        if role == "schema" and not str(target := part.get("$ref", "#")).startswith("#"):
            raise JspecError(
                f"{name} refers to {target!r:.80} at #/{'/'.join(path):.200}. jspec fetches "
                'nothing, so a $ref must start with "#".'
            )
        for key, value in part.items():
            inner = "data" if key in DATA else "names" if key in BY_NAME else "schema"
            inner = {"schema": inner, "names": "schema", "data": "data"}[role]
            _check_parts(name, value, [*path, str(key)], inner)
    elif isinstance(part, list):
        for index, value in enumerate(part):
            _check_parts(name, value, [*path, str(index)], role)


def _copy(name: str, value: Any) -> Any:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise JspecError(f"{name} is not JSON: {first_line(error)}.") from None
    if len(text) > MAX_CHARACTERS:
        raise JspecError(f"{name} has {len(text):,} characters, and may have {MAX_CHARACTERS:,}.")
    return json.loads(text)

"""Taking a JSON schema apart by type, for formats of tool calls that are not JSON."""

from collections.abc import Iterator
from itertools import count, product
from typing import Any, NamedTuple

from jspec.errors import JspecError
from jspec.text.schemas import TYPES, Schema, target

EVERY_TYPE = ("string", "null", "boolean", "number", "array", "object")
COMBINING = ("$ref", "anyOf", "oneOf", "allOf")
MOST_STEPS = 2000


class Alternative(NamedTuple):
    type: str  # "number" includes "integer"
    schemas: tuple[Schema, ...]  # that must all hold, with no keyword of `COMBINING`

    @property
    def values(self) -> list[Any] | None:
        """Those that are allowed, if any schema lists them."""
        lists = [x for x in map(_listed, self.schemas) if x is not None]
        if not lists:
            return None
        own = (x for x in lists[0] if TYPES.get(type(x)) == self.type)
        return [x for x in own if all(x in other for other in lists)]


def alternatives(root: Schema, schema: Any) -> list[Alternative]:
    """A value fits `schema` if it fits one of these. A `oneOf` is taken for an `anyOf`."""
    steps = count()

    def cases(part: Any, depth: int) -> Iterator[tuple[Schema, ...]]:
        if depth > 32:
            raise JspecError("it refers to itself with nothing in between.")
        if not isinstance(part, dict):
            yield from [] if part is False else [()]
            return
        all_of = [target(root, part["$ref"])] if "$ref" in part else []
        groups = [[x] for x in (*all_of, *_branches(part.get("allOf")))]
        groups += [_branches(part[key]) for key in ("anyOf", "oneOf") if key in part]
        own = {key: value for key, value in part.items() if key not in COMBINING}
        each = ([y for x in group for y in cases(x, depth + 1)] for group in groups)
        for chosen in product(*each):
            if next(steps) > MOST_STEPS:
                raise JspecError("it has too many alternatives.")
            yield sum(chosen, (own,))

    found = (
        Alternative(kind, case)
        for case in cases(schema, 0)
        for kind in EVERY_TYPE
        if all(kind in _types(x) for x in case)
    )
    return [x for x in found if x.values != []]


def _branches(given: Any) -> list[Any]:
    return given if isinstance(given, list) else []


def _listed(schema: Schema) -> list[Any] | None:
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) else None


def _types(schema: Schema) -> list[Any]:
    written = schema.get("type", list(EVERY_TYPE))
    names = written if isinstance(written, list) else [written]
    return ["number" if name == "integer" else name for name in names]

"""Lark rules for a tool's arguments, in the formats that are not JSON.

They may allow less than the tool's schema does, and never allow more.
"""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from jspec.errors import JspecError
from jspec.text.alternatives import EVERY_TYPE, Alternative, alternatives
from jspec.text.call_formats import BareKeys, XmlCall
from jspec.text.schemas import ANNOTATIONS, KEY_PATTERNS, OVERLAP, Schema, json_options, subschemas

ANY_TEXT = "/(?s:.*)/"
CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](Z|[+-](0[0-9]|1[0-3]):[0-5][0-9])"
HOST = r"[a-z0-9]{1,40}(\.[a-z0-9]{1,40}){1,4}"
FORMATS = KEY_PATTERNS | {
    "time": f"^{CLOCK}$",
    "date-time": f"{KEY_PATTERNS['date'][:-1]}T{CLOCK}$",
    "email": rf"^[A-Za-z0-9_+-]{{1,30}}(\.[A-Za-z0-9_+-]{{1,30}})?@{HOST}$",
    "uri": rf"^https?://{HOST}(/[A-Za-z0-9._~/?=&+-]*)?$",
}
ENFORCED = {
    "string": {"enum", "const", "minLength", "maxLength", "pattern", "format"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
NUMERIC = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
# These say nothing of a value, or nothing of a value of another type.
IDLE = {*ANNOTATIONS, *NUMERIC, "type", "$defs", "definitions", "$schema", "discriminator"}
IDLE |= {*ENFORCED["array"], *ENFORCED["object"], *ENFORCED["string"]} - {"enum", "const"}
NUMBER_START = re.compile(r"[-\d]")
ROOT = "#/$defs/root"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _Rules:
    def __init__(self, root: Schema, library: Any, literal: Callable[[str], str]):
        """`root` has been through `for_llguidance`. `literal` writes a marker's special tokens."""
        if any("oneOf" in part for part in subschemas(root)):
            raise JspecError(OVERLAP)
        self.root = root
        self.literal = literal
        self._regex = lambda pattern: f"/{library.regex_to_lark(pattern, 'dw')}/"
        self._lines: list[str] = []

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def add(self, expansion: str, kind: str = "rule") -> str:
        """Return the name of a new rule, or with the kind "TEXT", of a terminal."""
        self._lines.append(f"{(name := f'{kind}{len(self._lines)}')}: {expansion}")
        return name

    def either(self, options: Iterable[str]) -> str:
        if not (listed := list(dict.fromkeys(options))):
            raise JspecError("a part of it allows no value.")
        return f"({' | '.join(listed)})"

    def keywords(self, option: Alternative) -> list[Schema]:
        """Return the keywords of each schema that apply, or raise if one cannot be enforced."""
        own = ENFORCED[option.type]
        for key in (key for schema in option.schemas for key in schema):
            if key not in own | IDLE and not key.startswith("x-"):
                raise JspecError(f"{key!r:.40} cannot be enforced in this model's format of calls.")
        return [
            x for schema in option.schemas if (x := {k: schema[k] for k in own & schema.keys()})
        ]

    def merged(self, option: Alternative) -> Schema:
        first, *others = self.keywords(option) or [{}]
        if any(other != first for other in others):
            raise JspecError("two schemas for one list or object cannot be joined in this format.")
        return first

    def text(self, option: Alternative, closer: str) -> str:
        """Return a terminal's expansion for a string that is written raw."""
        patterns = []
        for schema in self.keywords(option):
            if schema.keys() & {"minLength", "maxLength"}:
                lengths = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
                patterns.append(f"^(?s:.{{{lengths}}})$")
            if "format" in schema and schema["format"] not in FORMATS:
                raise JspecError(f"the format {schema['format']!r:.40} cannot be enforced here.")
            patterns += filter(None, [schema.get("pattern"), FORMATS.get(schema.get("format", ""))])
        terms = [ANY_TEXT, *(self._regex(_whole(x)) for x in patterns)]
        terms.append(f"~({ANY_TEXT} {quoted(closer)} {ANY_TEXT})")
        if option.values is not None:
            terms.append(self.either(map(quoted, option.values)))
        return f"({' & '.join(terms)})"

    def json(self, option: Alternative) -> str:
        schema: Schema = {"type": option.type, "allOf": list(option.schemas)}
        if '"$ref"' in json.dumps(schema):
            schema = json.loads(json.dumps(schema | {"$defs": {"root": self.root}}))
            for part in subschemas(schema):
                if isinstance(part.get("$ref"), str):
                    part["$ref"] = ROOT + part["$ref"][1:]
        return self.add(f"%json {json.dumps(json_options(schema))}")

    def properties(self, option: Alternative) -> tuple[dict[str, tuple[Any, bool]], Any]:
        """Return each key's schema and whether it is required, and the schema of any other key.

        Other keys are allowed only where none is declared.
        """
        schema = self.merged(option)
        others = schema.get("additionalProperties", True)
        required = schema.get("required", [])
        declared = schema.get("properties", {})
        keys = {key: (declared.get(key, others), key in required) for key in (*declared, *required)}
        return keys, False if keys else others


def _whole(pattern: str) -> str:
    """A schema's pattern may match anywhere, and a terminal's must match all."""
    ends = bool(re.search(r"(?<!\\)(\\\\)*\$$", pattern))
    inner = pattern[pattern.startswith("^") : len(pattern) - ends]
    return f"{'(?s:.*)' * (not pattern.startswith('^'))}(?:{inner}){'(?s:.*)' * (not ends)}"


def _objects(root: Schema) -> list[Alternative]:
    return [x for x in alternatives(root, root) if x.type == "object"]


class XmlRules(_Rules):
    def arguments(self, body: XmlCall) -> str:
        """Return the grammar from the first parameter to the end of the function."""
        end = quoted(body.end_function)
        each = (f"{self._parameters(x, body)} {end}" for x in _objects(self.root))
        return self.grammar(self.either(each))

    def _parameters(self, option: Alternative, body: XmlCall) -> str:
        keys, others = self.properties(option)
        before, after = f"{body.parameter}{body.pad}".split("{}")
        if others is not False:
            key = self.add(rf"{quoted(before)} /[\w.-]+/ {quoted(after)}", "TEXT")
            return f"({key} {self._value(others, body)})*"
        return " ".join(
            f"({quoted(before + key + after)} {self._value(schema, body)}){'' if needed else '?'}"
            for key, (schema, needed) in keys.items()
        )

    def _value(self, schema: Any, body: XmlCall) -> str:
        """The lexer never goes back, so raw text and JSON must differ in their first character."""
        options = alternatives(self.root, schema)
        kinds = {x.type for x in options}
        end = quoted(f"{body.pad}{body.end_parameter}\n")
        raw = [self.text(x, body.end_parameter) for x in options if x.type == "string"]
        in_json = [x for x in options if x.type not in ("string", "null")]
        if len(kinds) == len(EVERY_TYPE):  # A value of unknown type is read as text.
            kinds = set()
            in_json = []
        elif raw:
            words = [x.values for x in options if x.type == "string"]
            if any(x is None or any(map(NUMBER_START.match, x)) for x in words):
                in_json = [x for x in in_json if x.type in ("array", "object", "boolean")]
            nested = (x for x in in_json if x.type in ("array", "object"))
            starts = [f"~({quoted('[{'[x.type == 'object'])} {ANY_TEXT})" for x in nested]
            raw = [f"({' & '.join([x, *dict.fromkeys(starts)])})" for x in raw]
        for option in [x for x in in_json if x.type == "boolean"]:  # Qwen writes Python's words.
            flags = option.values or [True, False]
            raw += [quoted(text) for x in flags for text in (str(x), json.dumps(x))]
            in_json.remove(option)
        raw += ['"null"', '"None"'] if "null" in kinds else []
        texts = [self.add(f"{self.either(raw)} {end}", "TEXT")] if raw else []
        return self.either([*texts, *(f"{self.json(x)} {end}" for x in in_json)])


class BareKeyRules(_Rules):
    def arguments(self, body: BareKeys) -> str:
        self._quote = body.quote
        self._named: dict[int, tuple[Any, str]] = {}  # The schema is kept, so that its id is.
        return self.grammar(self.either(map(self._object, _objects(self.root))))

    def _value(self, schema: Any) -> str:
        if id(schema) not in self._named:
            self._named[id(schema)] = (schema, name := f"value{len(self._named)}")
            options = self.either(map(self._option, alternatives(self.root, schema)))
            self._lines.append(f"{name}: {options}")
        return self._named[id(schema)][1]

    def _option(self, option: Alternative) -> str:
        if option.type == "object":
            return self._object(option)
        if option.type == "array":
            return self._array(option)
        if option.type != "string":
            return self.json(option)
        quote = self.literal(self._quote)
        text = self.text(option, self._quote)
        if quote == quoted(self._quote):  # It is no token, so the same lexeme must hold it.
            return self.add(f"{quote} {text} {quote}", "TEXT")
        return f"{quote} {self.add(text, 'TEXT')} {quote}"

    def _array(self, option: Alternative) -> str:
        schema = self.merged(option)
        least = schema.get("minItems", 0)
        most = schema.get("maxItems")
        if most == 0:
            return '"[" "]"'
        item = self._value(schema.get("items", True))
        more = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        items = item if most == 1 else f'{item} ("," {item}){more}'
        return f'"[" ({items}){"" if least else "?"} "]"'

    def _object(self, option: Alternative) -> str:
        keys, others = self.properties(option)
        if others is not False:
            pair = rf"/[\w.-]+:/ {self._value(others)}"
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        rest = '"}"'  # after a pair
        first = '"}"'
        for key in sorted(keys, key=str.lower, reverse=True):  # The template sorts them so.
            if re.search(r'[{}\[\],:"]|^\s|\s$|^$', key):
                raise JspecError(f"the key {key!r:.40} cannot be written in this model's format.")
            schema, needed = keys[key]
            pair = f"{quoted(key + ':')} {self._value(schema)}"
            first = self.add(f"{pair} {rest}" + ("" if needed else f" | {first}"))
            rest = self.add(f'("," {pair}){"" if needed else "?"} {rest}')
        return f'"{{" {first}'

"""Rewriting ordinary JSON schemas in the keywords that llguidance enforces.

A rewritten schema may allow less than the original, and never allows more.
"""

from collections.abc import Iterator
from itertools import permutations, product
from typing import Any, NamedTuple
from urllib.parse import unquote

from jspec.errors import JspecError
from jspec.text.structured import BY_NAME, DATA

Schema = dict[str, Any]

OVERLAP = (
    "it has a oneOf whose branches may overlap. Give each branch a property with a const of its "
    "own, or write anyOf."
)
# With one way to space it, JSON's punctuation and keys are forced text, and cannot run on for ever.
SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
NO_SHORTCUTS = {"lenient": False, "coerce_one_of": False}  # They would let invalid output through.
MOST_COMPARISONS = 200_000  # of two branches, in one schema
ANNOTATIONS = {"title", "description", "default", "examples", "$comment", "deprecated"}
# Any string is of these formats.
FREE_FORMATS = ("path", "file-path", "directory-path", "binary", "password")
NUMBER_FORMATS = ("int32", "int64", "float", "double")  # OpenAPI's
UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-VERSION[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
BASE64 = "^(DIGIT{4})*(DIGIT{2}==|DIGIT{3}=)?$"
PATTERNS = {
    **{f"uuid{version}": UUID.replace("VERSION", version) for version in "1345678"},
    **dict.fromkeys(("base64", "byte"), BASE64.replace("DIGIT", "[A-Za-z0-9+/]")),
    "base64url": BASE64.replace("DIGIT", "[A-Za-z0-9_-]"),
}
DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
KEY_PATTERNS = PATTERNS | {
    "uuid": UUID.replace("VERSION", "[1-8]"),
    "date": f"^[1-9][0-9]{{3}}-{DAY}$",  # all but February 29
}
TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


class Case(NamedTuple):
    """One alternative of a schema. It allows no other types and values, and may allow fewer."""

    schema: Schema
    types: frozenset[str]
    values: frozenset[Any] | None


def for_llguidance(schema: Schema) -> Schema:
    """Rewrite `schema` in place. What is left, llguidance enforces or refuses."""
    parts = list(subschemas(schema))
    # An inner $id changes what references point to.
    if not any("$id" in part for part in parts[1:]):
        _rewrite_unions(schema, parts)
        for part in parts:
            _rewrite_names(schema, part)
    for part in parts:
        _rewrite_format(part)
    return schema


def json_options(schema: Schema) -> Schema:
    given = schema.get("x-guidance", {})
    options = SPACING | given | NO_SHORTCUTS if isinstance(given, dict) else given
    return schema | {"x-guidance": options}


def subschemas(part: Any) -> Iterator[Schema]:
    if isinstance(part, list):
        for item in part:
            yield from subschemas(item)
    elif isinstance(part, dict):
        yield part
        for key, value in part.items():
            if key not in (*DATA, "discriminator"):
                named = key in BY_NAME and isinstance(value, dict)
                yield from subschemas(list(value.values()) if named else value)


def target(root: Schema, reference: Any) -> Any:
    """Return what a JSON pointer names, or else the schema that allows everything."""
    start, *steps = unquote(str(reference)).split("/")
    found: Any = root
    try:
        for step in steps:
            step = step.replace("~1", "/").replace("~0", "~")
            found = found[int(step) if isinstance(found, list) else step]
    except (LookupError, TypeError, ValueError):
        return True
    return found if start == "#" else True


def _rewrite_format(part: Schema) -> None:
    name = part.get("format")
    if not isinstance(name, str):
        return
    if name in PATTERNS and isinstance(part.setdefault("allOf", []), list):
        part["allOf"].append({"pattern": PATTERNS[name]})
    if name == "ipvanyaddress" and isinstance(part.setdefault("allOf", []), list):
        part["allOf"].append({"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]})
    if name in (*PATTERNS, "ipvanyaddress", *FREE_FORMATS, *NUMBER_FORMATS):
        del part["format"]


def _rewrite_names(root: Schema, part: Schema) -> None:
    """Say with `properties` or `patternProperties` what `propertyNames` says."""
    names = part.get("propertyNames")
    if isinstance(names, dict) and names.keys() - ANNOTATIONS == {"$ref"}:
        names = target(root, names["$ref"]) or names
        names = None if names is True else names  # A broken reference must stay an error.
    names = {} if names is True else names
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return
    rules = {key: x for key, x in names.items() if key not in {*ANNOTATIONS, "type"}}
    if rules.get("format") in FREE_FORMATS:
        del rules["format"]
    declared = part.get("properties", {})
    others = part.get("additionalProperties", True)
    if rules:
        if "patternProperties" in part or not isinstance(declared, dict):
            return
        listed = [rules["const"]] if "const" in rules else rules.get("enum")
        if len(rules) == 1 and isinstance(listed, list) and all(isinstance(x, str) for x in listed):
            part["properties"] = {name: declared.get(name, others) for name in listed}
        elif not declared and (pattern := _key_pattern(rules)):
            part["patternProperties"] = {pattern: others}
        else:
            return
        part["additionalProperties"] = False
    del part["propertyNames"]


def _key_pattern(rules: Schema) -> str | None:
    if rules.keys() == {"pattern"}:
        return str(rules["pattern"])
    if rules.keys() == {"format"}:
        return KEY_PATTERNS.get(str(rules["format"]))
    if rules.keys() <= {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
    return None


def _rewrite_unions(root: Schema, parts: list[Schema]) -> None:
    """Turn `oneOf` into `anyOf` where no output of one branch can fit another.

    pydantic leaves a tag that has a default optional, so such a tag is made required.
    """
    unions = [x for x in parts if isinstance(x.get("oneOf"), list)]
    proof = _Proof(root)
    proven = [x for x in unions if "anyOf" not in x and proof.separates(x)]
    # llguidance may prove the others, but only from the schema as it was written.
    if proof.tags and len(proven) < len(unions):
        raise JspecError(OVERLAP)
    for schema, tag in proof.tags:
        schema["required"] = list(dict.fromkeys([*_required(schema), tag]))
    for union in proven:
        # llguidance cannot join a recursive branch with keywords beside it.
        branches = proof.cases({"anyOf": union["oneOf"]})
        if union.get("type") == "object" and all(x.types == {"object"} for x in branches):
            del union["type"]
        union.pop("discriminator", None)
    moved = {id(union["oneOf"]) for union in proven}
    for part in parts:
        steps = str(part.get("$ref")).split("/")
        if "oneOf" in steps:
            targets = (target(root, "/".join(steps[: i + 1])) for i in range(len(steps)))
            pairs = zip(steps, targets, strict=True)
            part["$ref"] = "/".join("anyOf" if id(x) in moved else step for step, x in pairs)
    for union in proven:
        union["anyOf"] = union.pop("oneOf")


class _Proof:
    def __init__(self, root: Schema):
        self._root = root
        self._cases: dict[int, tuple[Any, list[Case]]] = {}
        self._budget = MOST_COMPARISONS
        self.tags: list[tuple[Schema, str]] = []  # that must become required

    def separates(self, union: Schema) -> bool:
        allowed = _case(union).types
        tags = []
        branches = [cases for cases in map(self.cases, union["oneOf"]) if cases]
        for first, second in permutations(branches, 2):
            for written, other in product(first, second):
                if self._differ(written, other, allowed):
                    continue
                objects = self._budget > 0 and written.types & other.types & allowed == {"object"}
                keys = self._telling_keys(written.schema, other.schema) if objects else []
                if not keys:
                    return False
                if not any(x in [*_required(written.schema), *_required(union)] for x in keys):
                    tags.append((written.schema, keys[0]))
        # pydantic needs its tag, even where another property tells the branches apart.
        if isinstance(named := union.get("discriminator"), dict):
            tag = str(named.get("propertyName"))
            alternatives = (case.schema for cases in branches for case in cases)
            tags += [
                (x, tag) for x in alternatives if tag in _properties(x) and tag not in _required(x)
            ]
        self.tags += tags
        return True

    def cases(self, schema: Any, depth: int = 0) -> list[Case]:
        """Return alternatives of which whatever fits `schema` fits one."""
        if not isinstance(schema, dict) or depth > 16:
            return [] if schema is False else [_case({})]
        if id(schema) not in self._cases:
            self._cases[id(schema)] = (schema, [_case({})])  # for a reference to itself
            branches = schema.get("oneOf") or schema.get("anyOf")
            if "$ref" in schema:
                branches = [target(self._root, schema["$ref"])]
            found = [_case(schema)]
            if isinstance(branches, list) and "properties" not in schema:
                each = (case for x in branches for case in self.cases(x, depth + 1))
                found = list({id(case.schema): case for case in each}.values())
            self._cases[id(schema)] = (schema, found)
        return self._cases[id(schema)][1]

    def _differ(self, a: Case, b: Case, allowed: frozenset[str] | None = None) -> bool:
        self._budget -= 1
        common = a.types & b.types & (allowed or a.types)
        apart = a.values is not None and b.values is not None and a.values.isdisjoint(b.values)
        return self._budget > 0 and (not common or apart)

    def _telling_keys(self, written: Schema, other: Schema) -> list[str]:
        """Return the properties of `written` for which `other` allows none of its values."""
        closed = other.get("additionalProperties") is False and "patternProperties" not in other
        theirs = _properties(other)
        self._budget -= len(_properties(written))
        return [
            key
            for key, schema in _properties(written).items()
            if (cases := self.cases(schema))
            and all(
                self._differ(*x) for x in product(cases, self.cases(theirs.get(key, not closed)))
            )
        ]


def _case(schema: Schema) -> Case:
    written = schema.get("type", list(TYPES.values()))
    names = map(str, written if isinstance(written, list) else [written])
    types = frozenset("number" if name == "integer" else name for name in names)
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(listed, list):
        return Case(schema, types, None)
    types &= {TYPES[type(value)] for value in listed}
    scalars = not any(isinstance(value, list | dict) for value in listed)
    return Case(schema, types, frozenset(listed) if scalars else None)


def _properties(schema: Schema) -> Schema:
    return found if isinstance(found := schema.get("properties"), dict) else {}


def _required(schema: Schema) -> list[str]:
    return list(map(str, found)) if isinstance(found := schema.get("required"), list) else []

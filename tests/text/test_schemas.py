"""Schemas that llguidance takes only once they are rewritten, against jsonschema and pydantic."""

import datetime
import enum
import json
import pathlib
import uuid
from typing import Annotated, Literal

import jsonschema
import llguidance
import numpy as np
import pydantic
import pytest

from jspec import JspecError, SamplingParams
from jspec.text.answers import PLAIN_TEXT
from jspec.text.grammars import Grammars
from jspec.text.tokenizer import Tokenizer
from tests import tiny

pytestmark = pytest.mark.lowest


def tagged(union, tag="kind"):
    return Annotated[union, pydantic.Field(discriminator=tag)]


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    colour: Literal["black"] = "black"


class WhiteCat(Cat):
    colour: Literal["white"] = "white"


class Dog(pydantic.BaseModel):
    kind: Literal["dog", "hound"] = "dog"


class Negation(pydantic.BaseModel):
    kind: Literal["not"] = "not"
    of: "tagged(Dog | Negation)"


class Count(pydantic.BaseModel):
    kind: Literal["count"] = "count"
    value: bool


class Nothing(pydantic.BaseModel):
    kind: Literal["nothing"] = "nothing"
    value: None


class Side(enum.StrEnum):
    LEFT = "left"


Digit = Annotated[int, pydantic.Field(ge=0, le=9)]
TYPES = {
    "default tags": tagged(Cat | Dog),
    "nested tags": tagged(tagged(Cat | WhiteCat, "colour") | Dog) | None,
    "tags beside a telling field": tagged(Count | Nothing),
    "path keys": dict[pathlib.Path, Digit],
    "date keys": dict[datetime.date, Digit],
    "an address": pydantic.IPvAnyAddress,
    "recursive": Negation,
    "literal keys": dict[Literal["a", "b"], Digit],
    "one key": dict[Literal["a"], Digit],
    "enum keys": dict[Side, Digit],
    "uuid keys": dict[uuid.UUID, Digit],
    "long keys": dict[Annotated[str, pydantic.Field(min_length=2, max_length=3)], Digit],
    "formats": tuple[pydantic.UUID4, pathlib.Path, bytes, pydantic.Base64Bytes, pydantic.SecretStr],
}
KIND = [{"properties": {"kind": {"const": x}}} for x in "ab"]
SCHEMAS = {name: pydantic.TypeAdapter(x).json_schema() for name, x in TYPES.items()} | {
    "any keys": {"type": "object", "propertyNames": {"type": "string"}},
    "by type": {
        "oneOf": [{"$ref": "#/$defs/list"}, {"type": "integer"}],
        "$defs": {"list": {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}},
    },
    "typed outside": {"type": "object", "oneOf": KIND},
    "a pointer into it": {
        "type": "array",
        "prefixItems": [{"oneOf": [{"const": 1}, {"const": 2}]}],
        "items": {"$ref": "#/prefixItems/0/oneOf/1"},
        "minItems": 2,
    },
    "a property named format": {"type": "object", "properties": {"format": {"const": "path"}}},
}


@pytest.fixture(scope="module")
def guides(model):
    grammars = Grammars(Tokenizer(model), tiny.VOCAB, frozenset([tiny.END]))

    def make(schema):
        params = SamplingParams(structured_outputs={"json": schema})
        return grammars.guides(params.structured_outputs, PLAIN_TEXT)

    return make


def random_walk(guide, tokenizer, rng):
    """Take any token that is allowed, and most often one that closes something."""
    weights = np.ones(tiny.VOCAB)
    weights[[*tokenizer.encode('"}],'), tiny.END]] = 60
    ids = []
    while tiny.END not in ids:
        guide.follow(ids)
        chances = (
            weights * np.unpackbits(guide.mask(()).view("u1"), bitorder="little")[: tiny.VOCAB]
        )
        ids.append(int(rng.choice(tiny.VOCAB, p=chances / chances.sum())))
    return tokenizer.inner.decode(ids[:-1])


@pytest.mark.parametrize("name", SCHEMAS)
def test_every_output_fits_the_schema_as_it_was_written(guides, model, name):
    make, tokenizer, rng = guides(SCHEMAS[name]), Tokenizer(model), np.random.default_rng(0)
    texts = {random_walk(make(), tokenizer, rng) for _ in range(20)}
    assert len(texts) > 1
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMAS[name])
        if name in TYPES:
            pydantic.TypeAdapter(TYPES[name]).validate_json(text)


@pytest.mark.parametrize(
    "branches",
    [
        [{"type": "integer"}, {"type": "number"}],
        [{"enum": [1, 2]}, {"const": 2.0}],
        KIND,  # Anything but an object fits both.
        [{"type": "object", "properties": {"kind": {"enum": x}}} for x in (["a"], ["a", "b"])],
        [{"type": "object", "properties": {x: {"const": 1}}} for x in "ab"],
    ],
)
def test_branches_that_overlap_are_refused_with_advice_that_can_be_followed(guides, branches):
    schema = {"oneOf": branches}
    beside_tags = {"prefixItems": [schema, {"type": "object", "oneOf": KIND}]}
    for own in (schema, beside_tags):
        with pytest.raises(JspecError, match=r"may overlap.* or write anyOf"):
            guides(own)
    assert guides({"anyOf": branches})


def test_llguidance_alone_refuses_these():
    """When it learns a keyword, the rewriting of that one can go."""
    matcher = llguidance.LLMatcher
    for name in ("default tags", "recursive", "literal keys", "any keys", "formats", "by type"):
        assert matcher.validate_grammar(matcher.grammar_from_json_schema(SCHEMAS[name])), name

"""Structured outputs on tiny random weights, which know nothing of JSON."""

import json
import re
from dataclasses import replace
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from jspec import LLM, JspecError, SamplingParams, functional
from jspec.api.llm import engine_of
from tests import tiny
from tests.helpers import assert_no_page_is_held, small_pool, tiered, transformers_model

SHORT = {"type": "string", "maxLength": 4}


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]
    name: str | None = pydantic.Field(max_length=3)


class Home(pydantic.BaseModel, extra="forbid"):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


PERSON = record(name=SHORT, age={"type": "integer", "minimum": 0, "maximum": 120})
SCHEMAS = [
    PERSON,
    record(owner=PERSON, tags={"type": "array", "items": SHORT, "maxItems": 2}),
    record(
        **{"größe": {"enum": ["é", "大", 3, None]}, '名"前': SHORT, "$ref": {"type": "boolean"}}
    ),
    {"anyOf": [PERSON, {"type": "null"}, {"type": "array", "items": {"const": 1}, "maxItems": 3}]},
    record(x={"type": "number", "exclusiveMinimum": -1.5, "maximum": 2.25}),
    {"type": "array", "prefixItems": [{"type": "boolean"}, SHORT], "items": False, "minItems": 2},
    record(day={"type": "string", "format": "date"}, code={**SHORT, "pattern": "^[A-Z]{2}\\d$"}),
    {"type": "integer", "minimum": -40, "maximum": 900, "multipleOf": 7},
    record(next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    Home.model_json_schema(),
]
PROMPT = list(range(40, 80))


def guided(kind, value, **settings):
    return SamplingParams(**{"max_tokens": 400} | settings, structured_outputs={kind: value})


def test_every_sampled_output_fits_its_schema(llm_with):
    params = [guided("json", schema, n=20, seed=i) for i, schema in enumerate(SCHEMAS)]
    results = llm_with("tree").generate([PROMPT] * len(params), params)
    assert len({result.text for result in results}) > 100
    for index, result in enumerate(results):
        assert result.finish_reason == "stop"
        checker = jsonschema.FormatChecker()
        jsonschema.validate(json.loads(result.text), SCHEMAS[index // 20], format_checker=checker)


@pytest.mark.oracle
@pytest.mark.parametrize("drafter", [None, "ngram", "eagle3", "tree"])
def test_greedy_ids_and_logprobs_are_transformers_under_llguidances_masks(llm_with, model, drafter):
    import llguidance.hf
    import torch

    llm, params = llm_with(drafter), guided("json", SCHEMAS[1], temperature=0, logprobs=0)
    free = SamplingParams(temperature=0, max_tokens=30)
    processed = replace(params, logprobs_mode="processed", temperature=1, seed=1)
    result, beside, sampled = llm.generate([PROMPT] * 3, [params, free, processed])
    assert beside.token_ids == llm.generate(PROMPT, free)[0].token_ids
    chunks = list(llm.stream(PROMPT, params))
    assert "".join(chunk.text for chunk in chunks) == result.text
    assert chunks[-1].stats.num_cached_tokens == 32

    spacing = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
    grammar = llguidance.LLMatcher.grammar_from_json_schema(SCHEMAS[1], spacing)
    vocabulary = llguidance.hf.from_tokenizer(llm.tokenizer, tiny.VOCAB, tiny.END)
    for own in (result, sampled):
        matcher, ids = llguidance.LLMatcher(vocabulary, grammar), own.token_ids
        logits = transformers_model(model)(torch.tensor([PROMPT + ids])).logits[
            0, len(PROMPT) - 1 :
        ]
        for token, scores, record in zip(ids, logits, own.logprobs, strict=False):
            mask = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: tiny.VOCAB] == 0
            kept = scores.masked_fill(torch.tensor(mask), -np.inf)
            expected = (scores if own is result else kept).log_softmax(0)[token]
            assert record.logprob == pytest.approx(float(expected), abs=1e-3)
            assert own is sampled or token == kept.argmax()
            matcher.consume_token(token)


@pytest.mark.parametrize(("drafter", "run"), [("ngram", 3), ("eagle3", 3), ("tree", 4)])
def test_forced_text_becomes_drafts(llm_with, drafter, run):
    text = "Every letter here is forced."
    (result,) = llm_with(drafter).generate(PROMPT, guided("choice", [text]))
    assert result.text == text
    assert sum(result.stats.num_rounds_by_draft_size.values()) == -(-(len(text) + 1) // (run + 1))


def test_a_tree_holds_no_forbidden_token_and_grows_for_forced_text(model, monkeypatch):
    from jspec.engine.draft_sizer import Choice
    from jspec.engine.guidance import Guidance

    paths, likeliest = [], Guidance._likeliest

    def noted(self, row, drafted):
        nodes = likeliest(self, row, drafted)
        paths.extend([*row.tokens[len(PROMPT) :], *node.path] for node in nodes)
        return nodes

    monkeypatch.setattr(Guidance, "_likeliest", noted)
    llm, pattern = LLM(model, drafter=model, max_num_seqs=1), "[a-z]{9} is now forced"
    monkeypatch.setattr(
        sizer := engine_of(llm).core.sizer, "guided", lambda *_: Choice(sizer.plans[-1])
    )
    (result,) = llm.generate(PROMPT, guided("regex", pattern, temperature=0))
    assert re.fullmatch(pattern, result.text) and len(result.stats.num_accepted_by_position) > 7
    for text in (llm.tokenizer.decode(path, skip_special_tokens=True) for path in paths):
        assert re.fullmatch("[a-z]+", text[:9]) and " is now forced".startswith(text[9:])


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("regex", r"\d{3}/[a-c]\w", r"[0-9]{3}/[a-c][0-9A-Za-z_]"),
        ("choice", ["yes", 'n"o', "å\n"], 'yes|n"o|å\n'),
        ("grammar", 'start: ITEM ("," ITEM)~2\nITEM: /[xy]/', "[xy],[xy],[xy]"),
        ("json", Cat, r'\{"kind": "cat", "lives": [1-9]}'),
        ("json", '{"const": [1]}', r"\[1]"),
    ],
)
def test_each_kind_of_constraint_holds(llm_with, kind, value, pattern):
    for result in llm_with("eagle3").generate(PROMPT, guided(kind, value, n=6, seed=0)):
        assert re.fullmatch(pattern, result.text) and result.finish_reason == "stop"


def test_output_that_is_cut_says_length(llm_with):
    (result,) = llm_with("tree").generate(PROMPT, guided("json", PERSON, max_tokens=3))
    assert (result.text, result.finish_reason) == ('{"n', "length")
    (result,) = llm_with("tree").generate(PROMPT, guided("json_object", True, max_tokens=1))
    assert result.text == "{"


@pytest.mark.parametrize("drafter", tiered(["tree", "eagle3"], slow=["tree"]))
def test_paused_requests_keep_their_grammars(llm_with, drafter):
    llm, params = small_pool(llm_with(drafter), 160), guided("regex", "[a-z]{60}!", temperature=0)
    prompts = [PROMPT[i:] for i in range(4)]
    alone = [llm_with(None).generate(prompt, params)[0].text for prompt in prompts]
    assert [result.text for result in llm.generate(prompts, params)] == alone
    assert_no_page_is_held(engine_of(llm))


def test_a_grammar_that_fails_on_the_way_fails_only_its_request(llm_with):
    cases = " | ".join(f'"d" "{i}"' for i in range(2500))  # more than llguidance takes at once
    wide = f'start: "a" /[bc]/ /[bc]/ rest\nrest: {cases}'
    params = [guided("grammar", wide), guided("choice", ["a"])]
    failed, other = llm_with("tree").generate([PROMPT] * 2, params)
    assert (failed.finish_reason, other.text) == ("error", "a")
    assert "The grammar could not be followed" in failed.error


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "exactly one of json, json_object"),
        ({"json": {}, "regex": "a"}, "exactly one of"),
        ({"schema": {}}, "not ['schema']"),
        ({"json": "{"}, "is not JSON"),
        ({"json": [1]}, "must be an object or a pydantic model"),
        ({"json": {"const": float("nan")}}, "is not JSON"),
        ({"json_object": False}, "must be true"),
        ({"choice": "ab"}, "a list of one or more strings"),
        ({"regex": ""}, "text that is not empty"),
        ({"regex": "a" * 100_001}, "may have 100,000"),
        ({"json": nested(65)}, "over 64 levels deep, in #/items"),
        ({"json": record(a={"$ref": "other.json"})}, "'other.json' at #/properties/a"),
        ({"json": {"$ref": "#/$defs/absent"}}, "$defs"),
        ({"json": record(a={"type": "array", "uniqueItems": True})}, "uniqueItems"),
        ({"json": {"not": {}, "x-guidance": {"lenient": True}}}, '"not"'),
        ({"json": {"type": "text"}}, "text"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"regex": "(a"}, "unclosed group"),
        ({"grammar": "start: absent"}, "absent"),
        ({"grammar": 'start: a\na[stop="."]: /.*/'}, "stop=, suffix= and max_tokens="),
    ],
)
def test_a_bad_constraint_is_refused_before_anything_runs(llm_with, given, message):
    with pytest.raises(JspecError, match=re.escape(message)):
        llm_with(None).stream(PROMPT, SamplingParams(structured_outputs=given))


def test_settings_that_a_grammar_cannot_honour_are_refused(llm_with):
    for name, value in (("min_tokens", 3), ("ignore_eos", True)):
        with pytest.raises(JspecError, match=f"{name} cannot be set"):
            llm_with(None).generate(PROMPT, guided("choice", ["a"], **{name: value}))
    with pytest.raises(JspecError, match="does not take structured_outputs"):
        weights = functional.get_weights(llm_with(None))
        functional.make_state(weights, guided("regex", "a"), batch_size=1, max_prompt_length=4)

"""Tool calls and reasoning through the whole engine, on tiny random weights."""

import json
import re
import shutil

import jsonschema
import pytest

from jspec import LLM, JspecError, SamplingParams
from jspec.families.known_models import KNOWN_MODELS
from jspec.text.rendering import Rendering
from tests import tiny
from tests.helpers import with_tree

ASKED = [{"role": "user", "content": "When is high tide?"}]
PORT = {"type": "object", "properties": {"port": {"$ref": "#/$defs/name"}}, "required": ["port"]}
PORT |= {"additionalProperties": False, "$defs": {"name": {"type": "string", "maxLength": 3}}}
SCHEMAS = {"tides": PORT, "moon": {"type": "object", "maxProperties": 0}}
TOOLS = [
    {"type": "function", "function": {"name": "tides", "parameters": PORT}},
    {"type": "function", "function": {"name": "moon"}},
]
STRICT = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]
EVERY_WAY = {"temperature": 50, "seed": 0, "max_tokens": 900}  # Whatever is allowed gets drawn.
MARKERS = {
    "special": ["[TOOL_CALLS]", "<|python_tag|>"],
    "ordinary": ["<think>", "</think>", "<tool_call>", "</tool_call>"],  # as Qwen3 has them
}


@pytest.fixture(scope="module", params=["tokens", "text"])
def llm(request, model, tmp_path_factory):
    """The markers are tokens of their own, or else are spelled out."""
    folder = shutil.copytree(model, tmp_path_factory.mktemp("tools") / "model")
    if request.param == "tokens":
        tiny.add_tokens(folder, **MARKERS)
    return with_tree(LLM(folder, drafter="ngram", max_num_seqs=4))


def chat(llm, family, params, **options):
    return llm.chat(ASKED, params, chat_template=tiny.calling_template(family), **options)


def assert_valid(calls):
    for call in calls:
        assert (list(call), call["type"]) == (["id", "type", "function"], "function")
        name, arguments = call["function"].values()
        jsonschema.validate(json.loads(arguments), SCHEMAS[name])


@pytest.mark.parametrize("family", tiny.CALLS)
def test_a_required_or_named_call_fits_its_schema(llm, family):
    params = SamplingParams(**EVERY_WAY, n=8)
    results = chat(llm, family, params, tools=TOOLS, tool_choice="required")
    assert {call["function"]["name"] for x in results for call in x.tool_calls} == {*SCHEMAS}
    assert (max(len(x.tool_calls) for x in results) > 1) == (family != "llama")
    for choice in ("tides", TOOLS[0]):
        results += (named := chat(llm, family, params, tools=TOOLS, tool_choice=choice))
        assert [[call["function"]["name"] for call in x.tool_calls] for x in named] == [
            ["tides"]
        ] * 8
    for result in results:
        assert (result.text, result.finish_reason) == ("", "tool_calls")
        assert_valid(result.to_dict()["tool_calls"])


def test_a_stream_gives_each_call_once_and_a_cut_call_says_length(llm):
    options = {
        "chat_template": tiny.calling_template("qwen"),
        "tools": TOOLS,
        "tool_choice": "moon",
    }
    chunks = list(llm.stream(ASKED, **options))
    assert [call["function"] for x in chunks for call in x.tool_calls] == [
        {"name": "moon", "arguments": "{}"}
    ]
    assert not any(chunk.text for chunk in chunks) and chunks[-1].finish_reason == "tool_calls"
    (cut,) = llm.chat(ASKED, SamplingParams(max_tokens=18), **options)
    assert (cut.finish_reason, cut.tool_calls) == ("length", [])
    assert cut.text.startswith('<tool_call>\n{"na')


@pytest.mark.parametrize("family", ["qwen", "mistral", "llama"])
def test_auto_may_call_or_give_structured_text(llm, family):
    params = SamplingParams(**EVERY_WAY, n=12, structured_outputs={"choice": ["No."]})
    results = chat(llm, family, params, tools=STRICT, tool_choice="auto")
    assert {x.finish_reason for x in results if x.text == "No."} == {"stop"}
    assert any(x.tool_calls for x in results)
    assert_valid(call for x in results for call in x.tool_calls)


def favouring(llm, text, bias=5.0):
    """Return a bias under which a model that knows nothing soon writes `text`."""
    return dict.fromkeys(llm.tokenizer.encode(text), bias)


@pytest.mark.parametrize("llm", ["tokens"], indirect=True)
def test_a_strict_tools_call_fits_its_schema_once_the_model_begins_one(llm):
    params = SamplingParams(**EVERY_WAY, n=8, logit_bias=favouring(llm, "<tool_call></s>", 150.0))
    results = chat(llm, "qwen", params, tools=STRICT)
    assert any(x.text and x.tool_calls for x in results)
    assert not any("tool_call>" in x.text for x in results)
    assert_valid(call for x in results for call in x.tool_calls)


@pytest.mark.parametrize("llm", ["tokens"], indirect=True)
@pytest.mark.parametrize("opening", ["", "<think>\n"])
def test_a_grammar_begins_where_reasoning_ends_even_inside_a_round(llm, model, opening):
    folder = llm.tokenizer.name_or_path  # The model drafts for itself, so that runs are long.
    drafting = LLM(folder, drafter=folder, num_draft_tokens=5, verification="coupled")
    template = f"{tiny.TEMPLATE}{{# </think> #}}{{{{ {opening!r} }}}}"
    bias = favouring(llm, "<think></think>")
    params = SamplingParams(n=8, seed=0, logit_bias=bias, structured_outputs={"json": PORT})
    results, plain = (x.chat(ASKED, params, chat_template=template) for x in (drafting, llm))
    assert [(x.reasoning, x.text) for x in results] == [(x.reasoning, x.text) for x in plain]
    (end,) = llm.tokenizer.encode("</think>")
    thought = [x for x in results if x.reasoning]
    assert any(x.origins[x.token_ids.index(end)] == "accepted" for x in thought)
    for result in results:
        jsonschema.validate(json.loads(result.text), PORT)


@pytest.mark.parametrize("llm", ["tokens"], indirect=True)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": None, "tool_choice": "required"}, "no tools are given"),
        ({"tool_choice": "sun"}, "names 'sun', which is none of ['tides', 'moon']"),
        ({"tool_choice": {"type": "function"}}, "tool_choice must be"),
        ({"tools": TOOLS * 2}, "Two of the tools are named 'tides'"),
        ({"tools": [{"function": {}}]}, "tools[0] must look like"),
        ({"chat_template": tiny.UNKNOWN_CALLS}, "does not know"),
        (
            {"tools": [{"name": "f", "parameters": {"not": {}}}], "tool_choice": "f"},
            "The grammar for the parameters of 'f' in tools is refused",
        ),
    ],
)
def test_tools_that_cannot_work_are_refused(llm, options, message):
    usual = {"chat_template": tiny.calling_template("qwen"), "tools": TOOLS}
    with pytest.raises(JspecError, match=re.escape(message)):
        llm.stream(ASKED, **usual | options)


def test_none_leaves_the_tools_out(llm):
    options, params = {"tools": TOOLS, "tool_choice": "none"}, SamplingParams(max_tokens=1)
    (without,), (plain,) = chat(llm, "qwen", params, **options), chat(llm, "qwen", params)
    assert without.prompt_token_ids == plain.prompt_token_ids


def test_smollm2s_template_writes_calls_as_its_card_shows_them():
    call = {"function": {"name": "moon", "arguments": '{"day": 1}'}}
    messages = [*ASKED, {"role": "assistant", "content": "", "tool_calls": [call, call]}]
    messages += [{"role": "tool", "content": "full"}, {"role": "tool", "content": "new"}]
    template = KNOWN_MODELS[2].tool_template[1].read_text()
    text = Rendering(template, messages, TOOLS, False, {}).fitted(lambda _: None)[1]
    turns = re.findall(r"<\|im_start\|>(\w+)\n(.*?)(?:<\|im_end\|>\n|$)", text, re.DOTALL)
    assert [role for role, _ in turns] == ["system", "user", "assistant", "user", "assistant"]
    assert json.loads(re.search("<tools>(.*)</tools>", turns[0][1])[1]) == TOOLS
    calls = json.loads(re.fullmatch("<tool_call>(.*)</tool_call>", turns[2][1])[1])
    assert calls == [{"name": "moon", "arguments": {"day": 1}}] * 2
    assert re.findall("returned: (.*)", turns[3][1]) == ["full", "new"]

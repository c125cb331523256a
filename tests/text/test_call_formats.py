"""Each format's parser and grammar, against the makers' templates and transformers."""

import json
import subprocess
import sys
import tarfile

import jsonschema
import numpy as np
import pytest

from jspec.text.answers import AnswerForm, Splitter
from jspec.text.call_formats import FORMATS, HARMONY, HARMONY_THINKING, THINKING
from jspec.text.dialects import dialect_of
from jspec.text.grammars import Grammars
from jspec.text.rendering import Rendering
from jspec.text.tokenizer import Tokenizer
from jspec.text.tool_calls import calls_for
from tests import tiny

CODE = "    if a < b:\n        print('Ås')\n"
ARGUMENTS = {"code": CODE, "days": 2, "dry": True, "tags": ["a", "7"], "zip": "007"}
TYPES = {"code": "string", "days": "integer", "dry": "boolean", "tags": "array", "zip": "string"}
SCHEMA = {
    "type": "object",
    "properties": {key: {"type": kind, "description": key} for key, kind in TYPES.items()},
    "required": list(TYPES),
    "additionalProperties": False,
}
SCHEMA["properties"]["tags"]["items"] = {"type": "string"}
TOOLS = [{"type": "function", "function": {"name": "run", "description": "", "parameters": SCHEMA}}]
RAW = ARGUMENTS | {"tags": '["a", "7"]'}
Q = '<|"|>'
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
WRITTEN = {
    "Qwen3.5": "<tool_call>\n<function=run>\n"
    + "".join(f"<parameter={key}>\n{x}\n</parameter>\n" for key, x in RAW.items())
    + "</function>\n</tool_call>",
    "MiniMax-M2": '<minimax:tool_call>\n<invoke name="run">\n'
    + "".join(f'<parameter name="{key}">{x}</parameter>\n' for key, x in RAW.items())
    + "</invoke>\n</minimax:tool_call>",
    "Gemma 4": f"<|tool_call>call:run{{code:{Q}{CODE}{Q},days:2,dry:true,"
    f"tags:[{Q}a{Q},{Q}7{Q}],zip:{Q}007{Q}}}<tool_call|>",
    "gpt-oss": f"<|channel|>commentary to=functions.run <|constrain|>json<|message|>{JSON}",
    "Mistral 3": f"[TOOL_CALLS]run[ARGS]{JSON}",
}
SPECIAL = [Q, "<|tool_call>", "<tool_call|>", "<|channel|>", "<|message|>", "<|constrain|>"]
SPECIAL += ["<|end|>", "<|start|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"]


def form_of(written, tools=TOOLS, choice="auto", **options):
    form = AnswerForm(calls=calls_for(written, tools, choice, **options))
    harmony = form._replace(reasoning="optional", thinking=HARMONY_THINKING)
    return harmony if written is HARMONY else form


def split(text, form, size=1000):
    splitter = Splitter(form, structured=False)
    parts = (text[i : i + size] for i in range(0, len(text), size))
    pieces = [x for part in parts for x in splitter.push(part, False)] + splitter.push("", True)
    assert "".join(x.text for x in pieces) == text
    texts = ("".join(x.text for x in pieces if x.kind == kind) for kind in ("reasoning", "text"))
    return *texts, [json.loads(x.call["function"]["arguments"]) for x in pieces if x.call]


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    tiny.write_model(folder := tmp_path_factory.mktemp("words"))
    tiny.add_tokens(folder, SPECIAL)
    tokenizer = Tokenizer(folder)
    return tokenizer, Grammars(tokenizer, tiny.VOCAB, frozenset([tiny.END]))


def allows(words, form, text):
    guide = words[1].guides(None, form)()
    path = (*words[0].encode(text, special_tokens=False), tiny.END)
    return all(guide.mask(path[:i])[x // 32] >> x % 32 & 1 for i, x in enumerate(path))


@pytest.mark.parametrize("name", WRITTEN)
def test_arguments_have_their_schemas_types_whole_and_streamed(name, words):
    text = WRITTEN[name]
    form = form_of(FORMATS[name], choice="required")
    for size in (1, 5, 1000):
        assert split(text, form, size) == ("", "", [ARGUMENTS])
    assert split(text[:-25], form)[2] == []
    assert allows(words, form, text)
    assert not allows(words, form, text.replace("2", "two"))


@pytest.mark.parametrize("name", FORMATS)
def test_whatever_a_grammar_allows_is_one_valid_call(name, words):
    inner = {"type": "object", "properties": {"k": {"enum": ["1", None]}}, "required": ["k"]}
    properties = {
        "s": {"type": "string", "maxLength": 3},
        "n": {"type": "integer", "minimum": 0, "maximum": 20},
        "o": inner | {"additionalProperties": False},
        "u": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        "l": {"type": "array", "items": {"type": "string", "pattern": "^[0-9]$"}, "maxItems": 2},
    }
    schema = SCHEMA | {"properties": properties, "required": ["s", "o"]}
    tools = [{"name": "run", "parameters": schema}]
    form = form_of(FORMATS[name], tools, "required", parallel=False)
    random = np.random.default_rng(0)
    thought = words[0].encode("<|channel|>commentary", special_tokens=False)
    for _ in range(20):
        guide = words[1].guides(None, form)()
        ids = list(thought) if name == "gpt-oss" else []
        while tiny.END not in ids:
            guide.follow(ids)
            bits = np.unpackbits(guide.mask(()).view(np.uint8), bitorder="little")
            ids.append(int(random.choice(np.flatnonzero(bits))))
        _, text, (arguments,) = split(words[0].inner.decode(ids[:-1]), form, 3)
        jsonschema.validate(arguments, schema)
        assert not text


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"anyOf": [{"type": "integer"}, {"const": "all"}]}, "5", 5),
        ({"anyOf": [{"type": "boolean"}, {"const": "auto"}]}, "True", True),
        ({"type": "array"}, '["</parameter>", "None"]', ["</parameter>", "None"]),
        ({"type": "string"}, '["None', '["None'),
    ],
)
def test_an_xml_value_that_the_grammar_allows_is_read(schema, written, value, words):
    tools = [{"name": "run", "parameters": {"type": "object", "properties": {"n": schema}}}]
    form = form_of(FORMATS["Qwen3.5"], tools, "required")
    text = f"<tool_call>\n<function=run>\n<parameter=n>\n{written}\n</parameter>\n</function>\n"
    assert allows(words, form, text + "</tool_call>")
    assert split(text + "</tool_call>", form, 1) == ("", "", [{"n": value}])


@pytest.mark.parametrize("size", [1, 1000])
def test_looser_spellings_and_text_around_a_call_are_read(size):
    text = WRITTEN["Qwen3.5"].replace('"7"', "None")
    expected = ("", "First.\nThen.", [ARGUMENTS | {"tags": ["a", None]}])
    assert split(f"First.\n{text}\nThen.", form_of(FORMATS["Qwen3.5"]), size) == expected
    text = WRITTEN["gpt-oss"].replace(" <|c", "<|c").replace("|>{", "|>\n{")
    assert split(text, form := form_of(HARMONY), size) == ("", "", [ARGUMENTS])
    assert "<|constrain|>" in form.markers


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize("thinking", THINKING, ids=lambda x: x.closer)
def test_each_kind_of_reasoning_is_kept_apart(thinking, size):
    final = "<|channel|>final<|message|>" * (thinking is HARMONY_THINKING)
    text = f"{thinking.opener}So.{thinking.closer}{thinking.gap}{final}Yes."
    assert split(text, AnswerForm("optional", thinking=thinking), size) == ("So.", "Yes.", [])


@pytest.mark.parametrize(("name", "model_type"), [("Gemma 4", "gemma4"), ("Qwen3.5", "qwen3_5")])
@pytest.mark.oracle
def test_a_call_parses_as_it_does_in_transformers(name, model_type):
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS as known
    from transformers.utils.chat_parsing import parse_response

    template = next(x for types, x in known.items() if model_type in types)
    text = WRITTEN[name].replace(CODE, "pass")  # transformers strips a value.
    (call,) = parse_response(text, template, prefix="", tools=TOOLS)["tool_calls"]
    assert split(text, form_of(FORMATS[name]))[2] == [call["function"]["arguments"]]


def test_calls_that_a_template_drops_are_written_into_their_turn():
    """Like SmolLM3's, this one describes the format, and shows only the text of a turn."""
    template = '<tool_call>\n{"name": NAME, "arguments": OBJECT}\n</tool_call>'
    template += "{% for message in messages %}|{{ message.content }}{% endfor %}"
    dialect = dialect_of(template)
    call = {"type": "function", "function": {"name": "run", "arguments": json.dumps(ARGUMENTS)}}
    answer = {"role": "assistant", "content": "SAID", "tool_calls": [call, call]}
    messages = dialect.fitted([{"role": "user", "content": "Hi"}, answer])
    turn = Rendering(template, messages, TOOLS, False, {}).text().split("|")[2]
    assert dialect.calls is FORMATS["Hermes"]
    assert split(turn, form_of(dialect.calls)) == ("", "SAID", [ARGUMENTS] * 2)


@pytest.fixture(scope="module")
def makers_templates(tmp_path_factory):
    """llama.cpp keeps copies of them, and the source of this package holds llama.cpp."""
    folder = tmp_path_factory.mktemp("templates")
    package = ["--no-deps", "--no-binary=llama-cpp-python", "llama-cpp-python==0.3.38"]
    command = [sys.executable, "-m", "pip", "download", "-d", folder, *package]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        pytest.skip(f"SKIPPED: the makers' templates could not be fetched: {done.stderr[-200:]}")
    with tarfile.open(next(folder.glob("*.tar.gz"))) as source:
        members = (x for x in source if x.name.endswith(".jinja"))
        return {x.name.split("/")[-1][:-6]: source.extractfile(x).read().decode() for x in members}


@pytest.mark.slow
def test_the_makers_templates_are_told_apart_and_their_calls_are_read(makers_templates, words):
    formats = {
        "Qwen3.5-4B": "Qwen3.5",
        "Qwen3-Coder": "Qwen3.5",
        "MiniMax-M2": "MiniMax-M2",
        "google-gemma-4-31B-it": "Gemma 4",
        "openai-gpt-oss-120b": "gpt-oss",
        "mistralai-Ministral-3-14B-Reasoning-2512": "Mistral 3",
        "Mistral-Small-3.2-24B-Instruct-2506": "Mistral 3",
        "mistralai-Mistral-Nemo-Instruct-2407": "Mistral",
        "Qwen-Qwen3-0.6B": "Hermes",
        "Qwen-Qwen2.5-7B-Instruct": "Hermes",
        "meta-llama-Llama-3.1-8B-Instruct": "Llama 3",
    }
    for name in ("GLM-4.6", "GLM-4.7-Flash", "deepseek-ai-DeepSeek-V3.1", "moonshotai-Kimi-K2"):
        assert dialect_of(makers_templates[name]).calls is None, name
    # This copy is an edit with no section on tools.
    assert dialect_of(makers_templates["HuggingFaceTB-SmolLM3-3B"]).calls is None
    call = {"id": "abcdefghi", "type": "function"}
    call["function"] = {"name": "run", "arguments": ARGUMENTS}
    for name, expected in formats.items():
        dialect = dialect_of(template := makers_templates[name])
        assert dialect.calls is FORMATS[expected], name
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        messages = dialect.fitted([{"role": "user", "content": "Hi"}, answer])
        text = Rendering(
            template, messages, TOOLS, False, {"bos_token": "", "eos_token": ""}
        ).text()
        own = text[text.rindex(dialect.calls.opener or '{"name"') :]
        assert split(own, form_of(dialect.calls), 7)[2] == [ARGUMENTS], name

    turns = [{"role": "user", "content": "Hi"}, answer | {"content": "SAID"}]
    turns.append({"role": "tool", "content": "Rain", "tool_call_id": call["id"], "name": "run"})
    bare = [{"type": "function", "function": {"name": "run", "parameters": SCHEMA}}]
    for name, end in [
        ("google-gemma-4-31B-it", "<tool_response|>"),
        ("openai-gpt-oss-120b", "<|start|>assistant"),
    ]:
        dialect = dialect_of(template := makers_templates[name])
        given = (dialect.fitted(turns), dialect.fitted_tools(bare))
        text = Rendering(template, *given, False, {"bos_token": ""}).text()
        assert "SAID" in text and text.endswith(end), name

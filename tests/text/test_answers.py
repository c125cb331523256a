"""Telling reasoning and tool calls from text, however the text is cut into chunks."""

import json
import re

import pytest

from jspec.text.answers import AnswerForm, Splitter
from jspec.text.dialects import dialect_of
from jspec.text.tool_calls import calls_for
from tests import tiny

TOOLS = [{"name": "tides"}, {"name": "moon"}]
TIDES, MOON = ("tides", {"port": "</tool_call> }] Ås"}), ("moon", {})


def written(call, key="arguments"):
    return json.dumps({"name": call[0], key: call[1]}, ensure_ascii=False)


def in_tags(*calls):
    return "\n".join(f"<tool_call>\n{written(call)}\n</tool_call>" for call in calls)


def split(text, family, reasoning="none", size=1, structured=False):
    calls = family and calls_for(dialect_of(tiny.calling_template(family)).calls, TOOLS, "auto")
    splitter = Splitter(AnswerForm(reasoning, calls), structured)
    pieces = [
        x for i in range(0, len(text), size) for x in splitter.push(text[i : i + size], False)
    ]
    pieces += splitter.push("", True)
    assert "".join(piece.text for piece in pieces) == text
    functions = [piece.call["function"] for piece in pieces if piece.call]
    return (
        *("".join(x.text for x in pieces if x.kind == kind) for kind in ("reasoning", "text")),
        [(x["name"], json.loads(x["arguments"])) for x in functions],
    )


@pytest.mark.parametrize("size", [1, 2, 7, 1000])
@pytest.mark.parametrize(
    ("family", "text", "kept", "calls"),
    [
        ("qwen", in_tags(TIDES, MOON), "", [TIDES, MOON]),
        ("qwen", f"A <b> look.\n\n{in_tags(MOON)}\nDone.", "A <b> look.\nDone.", [MOON]),
        (
            "smollm2",
            f"<tool_call>[{written(TIDES)},\n{written(MOON)}]</tool_call>",
            "",
            [TIDES, MOON],
        ),
        ("smollm2", "<tool_call>[]</tool_call>", "", []),
        ("mistral", f"[TOOL_CALLS] [{written(TIDES)}, {written(MOON)}]", "", [TIDES, MOON]),
        ("llama", written(TIDES, "parameters"), "", [TIDES]),
        ("llama", f"<|python_tag|>{written(MOON, 'parameters')}", "", [MOON]),
        ("qwen", f"{in_tags(MOON)}\n[1] says so.", "[1] says so.", [MOON]),
        ("qwen", f"<tool_call>{{oops\n{in_tags(MOON)}", "<tool_call>{oops", [MOON]),
        # What is no whole call of a given tool stays in the text.
        ("qwen", " Nothing to call <tool_ ", None, []),
        ("qwen", 'So.\n<tool_call>\n{"name": "tides", "argum', None, []),
        ("qwen", "Write <tool_call> first.", None, []),
        ("qwen", in_tags(("sun", {})), None, []),
        ("llama", '{"name": "Ada", "age": 36} and more', None, []),
        ("llama", f"Like {written(MOON, 'parameters')}", None, []),
        ("llama", '{"name": "moon", "age": 36}', None, []),
        ("mistral", "[TOOL] [1, 2]", None, []),
    ],
)
def test_calls_are_parsed_and_nothing_is_lost(family, text, kept, calls, size):
    assert split(text, family, size=size) == ("", text if kept is None else kept, calls)


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    ("reasoning", "text", "parts"),
    [
        ("optional", "<think>\nIs 1 < 2?\n</think>\n\n Yes.\n", ("Is 1 < 2?", " Yes.\n")),
        ("optional", "<think>\n\n</think>\n\nYes.", ("", "Yes.")),
        ("optional", " <thin ice <think>", ("", " <thin ice <think>")),
        ("optional", "<think>Cut </thi", ("Cut </thi", "")),
        ("begun", "So.</think>A </think> tag", ("So.", "A </think> tag")),
        ("none", "<think>a</think>b", ("", "<think>a</think>b")),
    ],
)
def test_reasoning_is_kept_apart(reasoning, text, parts, size):
    assert split(text, None, reasoning, size) == (*parts, [])


def test_a_marker_inside_reasoning_or_structured_text_is_no_call():
    assert split(f"{in_tags(MOON)}</think>No.", "qwen", "begun") == (in_tags(MOON), "No.", [])
    text = f"[1, {in_tags(MOON)}]"
    assert split(text, "qwen", structured=True) == ("", text, [])


def test_an_answer_parses_as_it_does_in_transformers():
    from transformers.utils.chat_parsing import parse_response

    oban = ("tides", {"port": "Oban", "days": [1, 2]})
    text = f"<think>\nBoth.\n</think>\n\nI will look.\n\n{in_tags(oban, MOON)}"
    fields = {
        "thinking": {"open": "<think>", "close": "</think>"},
        "calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
        },
        "content": {"repeats": True},
    }
    theirs = parse_response(text, {"start_anchor": "<s>", "fields": fields}, prefix="")
    calls = [(call["name"], call["arguments"]) for call in theirs["calls"]]
    assert split(text, "qwen", "optional") == (
        theirs["thinking"],
        "".join(theirs["content"]),
        calls,
    )


def test_a_call_has_an_id_that_mistrals_template_takes():
    calls = calls_for(dialect_of(tiny.calling_template("qwen")).calls, TOOLS, "auto")
    pieces = Splitter(AnswerForm(calls=calls), False).push(in_tags(MOON, MOON), True)
    first, second = (piece.call["id"] for piece in pieces if piece.call)
    assert first != second and re.fullmatch("[A-Za-z0-9]{9}", first)


def test_arguments_stay_as_they_were_written():
    calls = calls_for(dialect_of(tiny.calling_template("llama")).calls, TOOLS, "auto")
    arguments = '{"parameters": 0.99999999999999999999,"far": 1e999}'
    text = f'{{"name": "moon", "parameters": {arguments}}}'
    (piece,) = Splitter(AnswerForm(calls=calls), False).push(text, True)
    assert piece.call["function"]["arguments"] == arguments

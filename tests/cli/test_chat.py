"""`jspec chat`, and the ways to give `jspec generate` its prompt."""

import io
import json
from importlib import metadata

import pytest

from jspec import SamplingParams
from jspec.cli import chat
from jspec.cli.main import run

FLAGS = ["--drafter=none", "--temperature=0", "--max-tokens=6"]
PARAMS = SamplingParams(temperature=0, max_tokens=6)
SYSTEM = {"role": "system", "content": "Answer in as few words as you can, and be polite."}


def user(text):
    return {"role": "user", "content": text}


def test_a_chat_remembers_reuses_and_survives_ctrl_c(model, llm_with, monkeypatch, capsys):
    real = chat.shown
    asked = []

    def interrupted_once(chunks, *arguments):
        asked.append(chunks)
        if len(asked) == 2:
            next(chunks)
            raise KeyboardInterrupt
        return real(chunks, *arguments)

    monkeypatch.setattr(chat, "shown", interrupted_once)
    monkeypatch.setattr("sys.stdin", io.StringIO("One\nLost\n\nTwo\n/clear\nTwo\n"))
    assert run(["chat", str(model), "--system", SYSTEM["content"], *FLAGS]) == 0
    out, err = capsys.readouterr()
    (first,) = llm_with(None).chat([SYSTEM, user("One")], PARAMS)
    later = [SYSTEM, user("One"), {"role": "assistant", "content": first.text}, user("Two")]
    results = [first, *llm_with(None).chat([later, [SYSTEM, user("Two")]], PARAMS)]
    for result in results:
        assert result.text.strip() in out
    assert (err.count("tokens/s"), err.count("were reused")) == (3, 2)


def test_a_prompt_comes_from_standard_input(model, llm_with, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\ufeffWhy é?\n".encode())))
    assert run(["generate", "-", f"--model={model}", "--system", SYSTEM["content"], *FLAGS]) == 0
    (expected,) = llm_with(None).chat([SYSTEM, user("Why é?")], PARAMS)
    assert capsys.readouterr().out.strip() == expected.text.strip()
    assert run(["--version"]) == 0
    assert metadata.version("jspec") in capsys.readouterr().out


@pytest.mark.parametrize("more", [{}, {"frobnicate": 1}])
def test_a_batch_file_of_openai_is_read(model, llm_with, tmp_path, capsys, more):
    bodies = {
        "chat/completions": {"messages": [user("Hi")]} | more,
        "completions": {"prompt": "Hi"},
    }
    lines = (
        {"custom_id": x, "method": "POST", "url": f"/v1/{x}", "body": {"max_tokens": 6} | body}
        for x, body in bodies.items()
    )
    (path := tmp_path / "a.jsonl").write_text("\r\n".join(map(json.dumps, lines)), "utf-8-sig")
    status = run(["generate", f"--model={model}", f"--prompts={path}", *FLAGS[:2]])
    out, err = capsys.readouterr()
    if more:
        assert status and "line 1" in err and "frobnicate" in err
        return
    rows = sorted(map(json.loads, out.splitlines()), key=lambda x: x["index"])
    llm = llm_with(None)
    expected = [*llm.chat([user("Hi")], PARAMS), *llm.generate("Hi", PARAMS)]
    assert [x["text"] for x in rows] == [x.text for x in expected]
    assert [x["custom_id"] for x in rows] == list(bodies)

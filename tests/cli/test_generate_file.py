"""`jspec generate --prompts`."""

import json
import subprocess
import sys
import time

import pytest
from filelock import FileLock

from jspec import SamplingParams
from jspec.cli import results_file
from jspec.cli.main import run
from jspec.text.conversations import user_turn

TEXTS = ["Name three\nrivers.", "Why?", "a", "é", "b"]
FLAGS = ["--drafter=none", "--max-num-seqs=4", "--seed=1", "--max-tokens=9"]


@pytest.fixture
def out(tmp_path):
    rows = "".join(f'{i},"{text}"\n' for i, text in enumerate(TEXTS))
    (tmp_path / "a.csv").write_text(f"id,prompt\n{rows}")
    return tmp_path / "out.jsonl"


@pytest.fixture
def generate(model, out, capsys):
    def call(*flags):
        capsys.readouterr()
        files = [f"--model={model}", f"--prompts={out.with_name('a.csv')}", f"--output={out}"]
        return run(["generate", *files, *FLAGS, *flags]), capsys.readouterr().err

    return call


def texts_in(path):
    return sorted((x["index"], x["text"]) for x in map(json.loads, path.read_text().splitlines()))


@pytest.fixture(scope="module")
def expected(llm_with):
    results = llm_with(None).chat(list(map(user_turn, TEXTS)), SamplingParams(seed=1, max_tokens=9))
    return list(enumerate(x.text for x in results))


def test_each_prompt_gets_a_line_and_a_finished_run_adds_none(generate, out, expected):
    status, said = generate()
    assert (status, texts_in(out)) == (0, expected)
    assert "5/5" in said
    before = out.read_bytes()
    assert generate("--drafter=ngram") == (0, f"{out} already holds 5 of 5 completions.\n")
    assert out.read_bytes() == before
    assert {path.name for path in out.parent.iterdir()} == {"a.csv", "out.jsonl"}


@pytest.mark.parametrize(
    "rest", [b"", b"\n", b'\n{"ind', b'\n{"index": 4, "text": "cu', b"\r\n\r\n"]
)
def test_ctrl_c_keeps_what_ended_and_the_next_run_does_the_rest(
    generate, out, expected, monkeypatch, rest
):
    add = results_file.Results.add

    def interrupted(results, *arguments):
        add(results, *arguments)
        if len(texts_in(out)) == 2:  # They are on disk already, as a kill needs.
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(results_file.Results, "add", interrupted)
        status, said = generate()
    assert status == 130
    assert "Stopped with 2 of 5" in said
    out.write_bytes((kept := out.read_bytes().strip()) + rest)
    assert generate()[0] == 0
    assert out.read_bytes().startswith(kept)
    out.write_text(out.read_text().replace("\n\n", "\n"))
    assert texts_in(out) == expected


def test_a_file_of_another_run_is_left_as_it_is(generate, out):
    generate()
    ours = out.read_text()
    for content, flags, message in [
        (ours + '{"index": 1', ["--temperature=0"], "another model or settings"),
        (ours, ["--dtype=bfloat16"], "another model or settings"),
        ('{"index": 0, "text": "", "prompt": "a"}', [f"--prompts={out}"], "prompts file itself"),
        (ours.replace('"format_version": 1', '"format_version": 2'), [], "upgrade"),
        ('{"index": 5, "text": ""}\n', [], "another prompt"),
        ('{"prompt": "no line end"}', [], "line 1 is not a result"),
        ("notes", [], "line 1 is not a result"),
    ]:
        out.write_text(content)
        status, said = generate(*flags)
        assert (status, out.read_text()) == (1, content)
        assert message in said
    out.write_text(ours)
    out.with_name("a.csv").write_text("prompt\n1\n2\n3\n4\n5\n")
    assert "another prompt" in generate()[1]
    with FileLock(out.with_name(".out.jsonl.lock")):
        assert "Another run" in generate()[1]


def test_a_bad_prompt_is_named_before_any_runs(generate, out):
    out.with_name("a.csv").write_text(f"prompt\na\n{'b' * 2000}\n")
    status, said = generate()
    assert (status, out.read_text()) == (1, "")
    assert "a.csv, line 3: The prompt has" in said


def test_failed_prompts_are_written_and_fail_the_command(generate, out):
    status, said = generate(*(f"--logit-bias={token}=-inf" for token in range(300)))
    assert (status, len(texts_in(out))) == (1, 5)
    assert "5 prompt(s) failed" in said


def test_the_templates_flags_reach_it(model, llm_with, tmp_path, capsys):
    from tests import tiny

    messages = [*user_turn("Hi"), {"role": "assistant", "content": "Well"}]
    (tmp_path / "p.json").write_text(json.dumps(messages))
    (tmp_path / "t.jinja").write_text("\ufeff" + tiny.TOOL_TEMPLATE)
    flags = [f"--prompts={tmp_path / 'p.json'}", f"--chat-template={tmp_path / 't.jinja'}"]
    flags += [
        f"--tools={json.dumps(tiny.TOOLS)}",
        '--chat-template-kwargs={"enable_thinking":false}',
    ]
    assert run(["generate", f"--model={model}", *FLAGS, *flags, "--continue-final-message"]) == 0
    text = llm_with(None).tokenizer.decode(json.loads(capsys.readouterr().out)["prompt_token_ids"])
    assert text == f"{json.dumps(tiny.TOOLS)}Be quick.<s>uHi</s><s>aWell"


@pytest.mark.slow
def test_a_killed_run_resumes(model, out):
    out.with_name("p.txt").write_text("".join(f"{i}\n" for i in range(300)))
    command = [sys.executable, "-m", "jspec", "generate", f"--model={model}", *FLAGS]
    command += [f"--prompts={out.with_name('p.txt')}", f"--output={out}", "--max-tokens=100"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (out.exists() and b"\n" in out.read_bytes()):
            time.sleep(0.01)
        process.kill()
    kept = out.read_bytes().rpartition(b"\n")[0]
    assert kept.count(b"\n") < 299
    subprocess.run(command, check=True, capture_output=True)
    assert out.read_bytes().startswith(kept)
    assert [index for index, _ in texts_in(out)] == list(range(300))

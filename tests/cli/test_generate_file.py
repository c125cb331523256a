"""`jspec generate --prompts`."""

import json
import subprocess
import sys
import time

import pytest
from filelock import FileLock

from jspec import SamplingParams
from jspec.checkpoints import digests
from jspec.cli import results_file
from jspec.cli.main import run
from jspec.text.conversations import user_turn
from tests import tiny

pytestmark = pytest.mark.lowest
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
        (ours.replace('"format_version": 2', '"format_version": 3'), [], "upgrade"),
        (ours.replace('"index": 4', '"index": 5'), [], "another prompt"),
        ('{"index": 0, "text": ""}\n', [], "line 1 is not a result"),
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


def test_results_are_tied_to_the_contents_of_the_models_files(
    generate, model_copy, out, monkeypatch
):
    monkeypatch.setattr(digests, "SMALL_BYTES", 0)
    monkeypatch.setattr(digests, "CLOCK_MARGIN", 0)
    weights, flag = model_copy / "model.safetensors", f"--model={model_copy}"
    assert generate(flag)[0] == 0
    whole, original = out.read_text(), weights.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(digests, "_hashed", None)  # Files that have not changed are not read again.
        assert generate(flag)[0] == 0
    tiny.edit_tensors(model_copy, lambda tensors: tensors["lm_head.weight"][150, 7:8].fill(0))
    for content in (whole, whole.partition("\n")[2]):
        out.write_text(content)
        status, said = generate(flag)
        assert (status, out.read_text()) == (1, content)
        assert "before the model's weights or other files changed" in said
    weights.write_bytes(original)  # as a new download would
    assert (generate(flag)[0], len(texts_in(out))) == (0, 5)
    tiny.edit_config(model_copy, rope_theta=5)
    assert generate(flag)[0] == 1


def test_a_rows_settings_hold_and_its_other_columns_are_copied(generate, out):
    out.with_name("a.csv").write_text("ID,prompt,max_tokens,error\nx,a,2,none\ny,a,,\n")
    assert generate("--ignore-eos")[0] == 0
    lines = sorted(map(json.loads, out.read_text().splitlines()), key=lambda x: x["index"])
    found = [(x["ID"], len(x["token_ids"]), x["error"], x["input_error"]) for x in lines]
    assert found == [("x", 2, None, "none"), ("y", 9, None, "")]
    out.with_name("a.csv").write_text("prompt,max_tokens\na,3\na,\n")
    assert "another prompt" in generate("--ignore-eos")[1]
    out.with_name("a.csv").write_text("prompt,max_tokens\na,-3\n")
    assert "line 2: max_tokens must be" in generate("--model=./nowhere")[1]


def test_a_flag_that_is_left_out_follows_the_checkpoint(generate, model_copy, out, expected):
    tiny.write_json(model_copy / "generation_config.json", {"top_k": 1, "temperature": 0.5})
    status, said = generate(f"--model={model_copy}")
    assert status == 0 and "temperature 0.5, top_k 1" in said
    advised = texts_in(out)
    for flags, same in (
        (["--temperature=0"], advised),
        (["--temperature=1", "--top-k=0"], expected),
    ):
        assert "another model or settings" in generate(f"--model={model_copy}", *flags)[1]
        out.unlink()
        assert (generate(f"--model={model_copy}", *flags)[0], texts_in(out)) == (0, same)
    assert advised != expected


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

import http.server
import json
import os
import re
import socket
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

from jspec import SamplingParams
from jspec.api.llm import engine_of
from jspec.api.llm_engine import LLMEngine
from jspec.cli.main import run
from jspec.cli.terminal import printable
from tests import tiny
from tests.helpers import tiered


@pytest.fixture
def jspec(model, capsys):
    def call(command, *arguments):
        capsys.readouterr()
        return run([command, "--model", str(model), *map(str, arguments)]), *capsys.readouterr()

    return call


def test_generate_writes_text_to_stdout_and_statistics_to_stderr(jspec, llm_with, trained_head):
    flags = ["--drafter", trained_head, "--seed", 3, "--top-k", 4, "--max-tokens", 30]
    flags += ["--num-draft-tokens", 3, "--verification", "Coupled", "--min-tokens", 20]
    flags += ["--repetition-penalty", 1.2, "--presence-penalty", 0.5, "--frequency-penalty", -0.3]
    flags += ["--logit-bias", "5=2", "--logit-bias", "257=9"]
    penalties = {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": -0.3}
    params = SamplingParams(
        seed=3, top_k=4, min_tokens=20, max_tokens=30, logit_bias={5: 2, 257: 9}, **penalties
    )
    llm = llm_with("eagle3", verification="coupled")
    status, out, err = jspec("generate", "Hi", *flags)
    expected = llm.chat([{"role": "user", "content": "Hi"}], params)[0]
    assert (status, out) == (0, expected.text + "\n")
    assert f"mean acceptance length {expected.stats.mean_acceptance_length:.2f}" in err
    assert "tokens/s" in err
    assert jspec("generate", "Hi", "--raw", *flags)[1] == llm.generate("Hi", params)[0].text + "\n"


def test_generate_takes_a_schema_a_pattern_choices_and_tools(jspec, tmp_path):
    def out(*flags):
        status, text, _ = jspec("generate", "Hi", "--drafter", "none", *flags)
        assert status == 0
        return text

    (tmp_path / "s.json").write_bytes('\ufeff{\r\n\r\n"const": {"å": 1}}\r\n'.encode())
    assert out("--json-schema", tmp_path / "s.json") == '{"å": 1}\n'
    assert re.fullmatch(r"\d\d\n", out("--regex", r"\d\d"))
    assert out("--choice", "yes", "--choice", "no") in ("yes\n", "no\n")
    flags = ["--tools", '[{"name": "f"}]', "--chat-template", tiny.calling_template("qwen")]
    call = json.loads(out(*flags, "--tool-choice", "f"))
    assert call["function"] == {"name": "f", "arguments": "{}"}
    status, _, err = jspec("generate", "Hi", "--regex", "a", "--choice", "b")
    assert status and "only one of" in err


def test_bench_reports_counts_and_speeds_as_a_table_and_as_json(
    jspec, trained_head, tmp_path, monkeypatch
):
    complete, origins = LLMEngine.complete, []

    def with_known_times(engine, requests):
        """The two prompts take 1 and 3 seconds with drafts, and 4 and 6 without."""
        ((_, result),), drafting = complete(engine, requests), engine.plan.shape.nodes > 0
        origins.extend(result.origins * drafting)
        seconds = (1 if drafting else 4) + 2 * (
            engine.requests.encode("c")[0] in result.prompt_token_ids
        )
        stats = replace(result.stats, prefill_seconds=0.5, decode_seconds=seconds - 0.5)
        return [(0, replace(result, stats=stats))]

    monkeypatch.setattr(LLMEngine, "complete", with_known_times)
    (tmp_path / "p.jsonl").write_text('{"turns": ["a", "b"]}\n{"prompt": "c"}\n')
    flags = ["--drafter", trained_head, "--prompts", tmp_path / "p.jsonl", "--max-tokens", 20]
    flags += ["--num-draft-tokens", 3]
    report = json.loads(jspec("bench", *flags, "--ignore-eos", "--json")[1])
    assert (report["format_version"], report["num_output_tokens"]) == (1, 40)
    assert report["num_identical_outputs"] == 2
    assert report["num_rounds_by_draft_size"] == {"3": report["num_drafts"]}
    assert report["num_accepted_tokens"] == origins.count("accepted") > 0
    assert report["mean_acceptance_length"] == pytest.approx(
        1 + sum(report["acceptance_by_position"])
    )
    speeds = ("tokens_per_second", "plain_tokens_per_second", "speedup", "median_speedup")
    assert [report[key] for key in speeds] == pytest.approx([10, 4, 2.5, 3])
    table = jspec("bench", *flags, "--ignore-eos")[1]
    assert f"Accepted tokens         {report['num_accepted_tokens']}\n" in table


@pytest.mark.lowest
@pytest.mark.parametrize("fewer", tiered([True, False], slow=[True]))
def test_bench_plots_acceptance_and_speed(jspec, trained_head, tmp_path, monkeypatch, fewer):
    flags = ["--drafter", trained_head, "--max-tokens", 4, "--json", "--plot", tmp_path / "a.SVG"]
    if fewer:  # Each length is a program to compile.
        monkeypatch.setattr("jspec.cli.bench.DRAFT_LENGTHS", (1, 3))
        flags += ["--num-draft-tokens", 3]
    speeds = json.loads(jspec("bench", *flags)[1])["tokens_per_second_by_draft_length"]
    assert list(speeds) == (["0", "1", "3"] if fewer else ["0", "1", "2", "3", "4", "6"])
    drawn = (tmp_path / "a.SVG").read_text()
    assert all(title in drawn for title in ("Acceptance by position", "Speed by draft length"))


def test_show_drafts_colours_the_text_and_nothing_else_does(jspec, trained_head, llm_with):
    flags = ["--drafter", trained_head, "--num-draft-tokens", 3, "--seed", 0, "--max-tokens", 60]
    flags += [
        f"--logit-bias={token}=50" for token in engine_of(llm_with(None)).requests.encode("a\x1b")
    ]
    plain, coloured = (jspec("generate", "Hi", *flags, *x)[1] for x in ([], ["--show-drafts"]))
    colours = {"\x1b[32m", "\x1b[4;31m", "\x1b[1;34m", "\x1b[0m"}
    assert set(re.findall("\x1b.*?m", coloured)) == colours
    assert re.sub("\x1b.*?m", "", coloured) == printable(plain) != plain


def test_bench_has_prompts_of_its_own(jspec):
    assert (
        json.loads(jspec("bench", "--json", "--max-tokens", 4, "--num-draft-tokens", 3)[1])[
            "num_prompts"
        ]
        == 5
    )


def assert_one_line_error(status, out, err, message):
    assert status != 0
    assert out == ""
    assert len(err.splitlines()) == 1, err
    assert err.startswith("error: ")
    assert message in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", ""], "empty"),
        (["generate", "", "--raw"], "empty"),
        (["generate", "a" * 2000], "no room"),
        (["generate", "a", "--top-p", "2"], "top_p"),
        (["generate", "a", "--temperature", "warm"], "--temperature"),
        (["generate", "a", "--num-draft-tokens", "many"], "num_draft_tokens"),
        (["generate", "a", "--model", "./no\x1bwhere"], "does not exist"),
        (["generate", "a", "--no-such-flag"], "--no-such-flag"),
        (["generate", "a", "--logit-bias", "5"], "ID=BIAS"),
        (["generate", "a", "--model", "~nouser/m"], "does not exist"),
        (["generate", "a", "--revision", "v1"], "revision"),
        (["generate", "a", "--drafter", "eagle3"], "ngram"),
        (["generate", "a", "--chat-template", "missing.jinja"], "missing.jinja"),
        (["generate", "a", "--chat-template-kwargs", "thinking=no"], "takes JSON"),
        (["generate", "a", "--raw", "--continue-final-message"], "leave out --raw"),
        (["generate", "a", "--output", "a.jsonl"], "only for --prompts"),
        (["generate", "a", "--prompts", "p"], "not both"),
        (["generate"], "Give a prompt"),
        (["bench", "--verification", "tree"], "verification"),
        (["bench", "--prompts", "missing.txt"], "missing.txt"),
        (["bench", "--drafter", "none"], "give a drafter"),
        (["bench", "--plot", "a.gif"], ".png"),
        (["bench", "--plot", "nowhere/a.png"], "folder that exists"),
        (["serve", "--port", "70000"], "--port"),
        (["serve", "--api-key", " "], "--api-key"),
        (["train", "--prompts", "p", "--out", "o", "--epochs", "0"], "epochs"),
    ],
)
def test_bad_input_gets_one_line(jspec, arguments, message):
    assert_one_line_error(*jspec(*arguments), message)


@pytest.mark.parametrize("line", ["{", json.dumps({"prompt": "a" * 2000})], ids=["cut", "long"])
def test_a_bad_prompt_in_a_file_is_named_by_line(jspec, tmp_path, line):
    (tmp_path / "p.jsonl").write_text(f'{{"prompt": "a"}}\n{line}\n')
    assert_one_line_error(*jspec("bench", "--prompts", tmp_path / "p.jsonl"), "p.jsonl, line 2")


def generate_from_hub(port, home):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(home)}
    environment |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    command = [sys.executable, "-m", "jspec", "generate", "Hi", "--model", "nobody/nothing"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


def test_an_unknown_model_gets_one_line(tmp_path):
    class EmptyHub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        result = generate_from_hub(hub.server_port, tmp_path)
        hub.shutdown()
    assert_one_line_error(*result, "Unknown model 'nobody/nothing'")


def test_no_network_gets_one_line(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert_one_line_error(*generate_from_hub(deaf.getsockname()[1], tmp_path), "network")


def test_text_cannot_drive_a_terminal():
    assert printable("a\x1b[2J\r\tb\n") == "a\\x1b[2J\\x0d\tb\n"


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="Only Linux has that device.")
@pytest.mark.parametrize("arguments", [["--help"], ["generate", "Hi", "--drafter=none"]])
def test_a_full_disk_gets_one_line(model, arguments):
    command = [
        sys.executable,
        "-m",
        "jspec",
        *arguments,
        *[f"--model={model}"] * (len(arguments) > 1),
    ]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert done.stderr.endswith("error: Could not write the output: No space left on device.\n")
    assert "Traceback" not in done.stderr

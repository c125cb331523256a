"""The chip report's first part, whose text a user pastes in public."""

import json
import os
import subprocess
import sys

import chip_report
import pytest
import typer
from report import bug_report
from report.private import CHECKOUT, in_full, scrubbed
from typer.testing import CliRunner

TOKEN = "hf_" + "aB3" * 12
NAMES = {"model": "/data/alice smith/tuned", "drafter": "org/head"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/data/alice smith/tuned/config.json is bad", "<model>/config.json is bad"),
        ("merged into /mnt/alice/base), on 1 device", "merged into <path>), on 1 device"),
        ("The folder '/mnt/a b/c' does not exist", "The folder '<path>' does not exist"),
        ("base ../alice/base and ~/x", "base <path> and <path>"),
        ("in /home/alice smith/.cache/x: denied", "in <path> denied"),
        ('File "/home/bob/v/lib/python3.11/site-packages/jax/a.py"', 'File "jax/a.py"'),
        (f'File "{CHECKOUT}/jspec/errors.py"', 'File "<checkout>/jspec/errors.py"'),
        ("url 'https://bob:pw@hub.corp/api?t=1'", "url '<address>'"),
        (f"token {TOKEN} and Bearer abc", "token <secret> and <secret>"),
        ("key sk-of-this-test", "key <secret>"),
        ("org/head at 3 tokens/s, 1 / 2, false", "org/head at 3 tokens/s, 1 / 2, false"),
    ],
)
def test_paths_addresses_and_tokens_are_taken_out(monkeypatch, text, expected):
    monkeypatch.setenv("HOME", "/home/alice smith")
    monkeypatch.setenv("SOME_API_KEY", "sk-of-this-test")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    assert scrubbed({"warnings": [text]}, NAMES) == {"warnings": [expected]}


def test_a_relative_folder_is_named_in_full_and_a_hub_id_is_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "alice/tuned").mkdir(parents=True)
    assert [in_full(x) for x in ("alice/tuned", "org/m")] == [f"{tmp_path}/alice/tuned", "org/m"]


def test_the_text_keeps_what_a_step_found_before_its_time_ran_out(tmp_path):
    step = {"status": "unfinished", "loaded": f"{NAMES['model']} in float16", "peak_bytes": None}
    report = {"format_version": 1, "versions": {"jax": "0.12.1"}, "steps": {"batch 1": step}}
    (part := tmp_path / "model.json").write_text(json.dumps(report))
    text = bug_report.write(part, NAMES)
    assert "jax 0.12.1\nstatus: unfinished\nloaded: <model> in float16\nThe time ran out" in text
    assert text == (tmp_path / "model.md").read_text()
    assert "alice" not in part.read_text()


def invoke(*arguments):
    app = typer.Typer()
    app.command()(chip_report.main)
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.parametrize(
    "flags",
    ["--dtype float16", "--part model", "--model a/b --part llama", "--model a/b --tiny"],
)
def test_an_option_that_would_do_nothing_is_refused(tmp_path, flags):
    assert invoke("--out", tmp_path / "out", *flags.split()).exit_code == 2
    assert not (tmp_path / "out").exists()


def run_without(modules, arguments, folder):
    """Run Python so that neither it nor the processes that it starts can import `modules`."""
    hide = f"import sys; sys.modules.update(dict.fromkeys({modules!r}))"
    (folder / "sitecustomize.py").write_text(hide)
    paths = map(str, (folder, CHECKOUT / "scripts", CHECKOUT))
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


@pytest.mark.sweep  # CI rehearses the part.
def test_a_users_model_is_measured_with_jspecs_own_dependencies(model, tmp_path):
    out = tmp_path / "out"
    command = [chip_report.__file__, "--out", out, "--model", model, "--dtype", "float16"]
    done = run_without(["pytest", "tests", "torch"], command, tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert sorted(path.name for path in out.iterdir()) == ["model.json", "model.md"]
    text = (out / "model.md").read_text()
    assert text in done.stdout
    for expected in ("loaded: <model> in float16", "do not take float16", "mean_acceptance_length"):
        assert expected in text
    assert str(model.parent) not in text


@pytest.mark.slow
@pytest.mark.oracle
def test_no_part_needs_pytest_or_the_tests(tmp_path):
    names = ", ".join(f"report.{x.stem}" for x in (CHECKOUT / "scripts/report").glob("[a-z]*.py"))
    done = run_without(["pytest", "tests"], ["-c", f"import {names}"], tmp_path)
    assert done.returncode == 0, done.stderr

"""The examples, the notebook and the manual's code run as they stand, on the real model."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = [pytest.mark.slow, pytest.mark.wheel]


def printed(code, folder):
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))


def test_the_readmes_code_runs(tmp_path):
    assert "light" in printed(code_of(ROOT / "README.md"), tmp_path)


@pytest.mark.parametrize(
    "page",
    [x for x in sorted((ROOT / "docs").glob("*.md")) if code_of(x) and x.stem != "serve"],
    ids=lambda x: x.name,
)
def test_a_page_of_the_manual_runs(page, tmp_path):
    code = code_of(page)
    assert bool(printed(code, tmp_path)) == ("print(" in code)


def test_the_manuals_client_talks_to_the_server(tmp_path):
    flags = ["--port=0", "--api-key=secret", "--max-num-seqs=1", "--num-draft-tokens=2"]
    command = [sys.executable, "-m", "jspec", "serve", *flags]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as server:
        try:
            said = next(line for line in server.stderr if "Serving on" in line)
            port = re.search(r"127.0.0.1:(\d+)", said)[1]
            code = code_of(ROOT / "docs" / "serve.md").replace("8000", port)
            assert printed(code, tmp_path).count(", -") > 10  # logprobs
        finally:
            server.kill()


@pytest.mark.parametrize("name", ["many_prompts.py", "rollouts.py"])
def test_an_example_runs(name, tmp_path):
    lines = printed((ROOT / "examples" / name).read_text("utf-8"), tmp_path).splitlines()
    if name == "rollouts.py":
        assert (lines.count("Compiling..."), len(set(lines))) == (1, 5)
    else:
        assert "Paris" in lines[0]


@pytest.mark.sweep
def test_grpo_raises_the_reward(tmp_path):
    code = (ROOT / "examples" / "grpo.py").read_text("utf-8").replace("STEPS = 40", "STEPS = 20")
    rewards = [float(x) for x in re.findall(r"reward ([\d.]+)", printed(code, tmp_path))]
    assert min(rewards[-3:]) > max(rewards[:3]) + 0.2


def shown(name, folder, kind):
    import nbclient
    import nbformat

    text = (ROOT / "examples" / name).read_text("utf-8").replace("STEPS = 30", "STEPS = 2")
    nbclient.execute(notebook := nbformat.reads(text, as_version=4), cwd=folder)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return [x.data[kind] for x in outputs if kind in x.get("data", ())]


def test_the_notebook_runs_and_shows_colours(tmp_path):
    pages = shown("quick_start.ipynb", tmp_path, "text/html")
    assert [page.count('title="accepted"') > 1 for page in pages] == [True] * 3


def test_the_grpo_notebook_trains_and_plots(tmp_path):
    shutil.copy(ROOT / "examples" / "grpo.py", tmp_path)
    assert len(shown("grpo.ipynb", tmp_path, "image/png")) == 1

"""The examples, the notebook and the README's code run as they stand, on the real model."""

import re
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


def test_the_readmes_code_runs(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    assert "light" in printed("\n".join(blocks), tmp_path)


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda x: x.name)
def test_an_example_runs(path, tmp_path):
    lines = printed(path.read_text("utf-8"), tmp_path).splitlines()
    if path.name == "rollouts.py":
        assert (lines.count("Compiling..."), len(set(lines))) == (1, 5)
    elif path.name == "reinforce.py":
        rewards = [float(re.search(r"reward ([\d.]+)", line)[1]) for line in lines]
        assert min(rewards[-2:]) > rewards[0] + 0.3
    else:
        assert "Paris" in lines[0]


def test_the_notebook_runs_and_shows_colours(tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "examples" / "quick_start.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    pages = [x.data["text/html"] for x in outputs if "text/html" in x.get("data", ())]
    assert [page.count('title="accepted"') > 1 for page in pages] == [True] * 3

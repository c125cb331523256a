"""The rules of the design that a reader could not otherwise rely on."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import jspec
from jspec.families import FAMILIES

ROOT = Path(jspec.__file__).parents[1]
# Imports point down this list.
ORDER = "cli server functional tools training api distillation engine loading text decoding "
ORDER += "drafters families checkpoints layers stores ops cpu errors"
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("jspec", "pallas_kernels")
    for path in (ROOT / package).rglob("*.py")
}


def imports(module):
    """Return our modules that this one imports, at its top or inside a function."""
    found = set()
    for node in ast.walk(ast.parse(SOURCES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in SOURCES else node.module for name in inner}
    return found & SOURCES.keys() - {"jspec"}


def test_imports_point_down_and_make_no_circle():
    graph = {module: imports(module) for module in SOURCES}
    graphlib.TopologicalSorter(graph).prepare()

    def rank(module):
        top, _, rest = module.partition(".")
        return ORDER.split().index(rest.partition(".")[0]) if top == "jspec" else len(ORDER)

    inner = graph.keys() - {"jspec", "jspec.__main__"}
    assert [(x, y) for x in inner for y in graph[x] if rank(y) < rank(x)] == []
    assert graph["jspec.errors"] == set()


def test_only_its_own_file_names_a_family():
    """The formats of heads are apart: their configs call a layer "llama" or "qwen3"."""
    names = re.compile("|".join(f'"{name}"' for name in FAMILIES))
    naming = [module for module, path in SOURCES.items() if names.search(path.read_text())]
    assert [
        x for x in naming if not x.startswith(("jspec.families", "jspec.drafters.formats"))
    ] == []


def test_layers_do_not_ask_which_back_end_runs():
    layers = [path for module, path in SOURCES.items() if module.startswith("jspec.layers.")]
    asking = re.compile(r"kernels\.current|on_cpu|\.platform")
    assert layers and [path.name for path in layers if asking.search(path.read_text())] == []


def test_the_manuals_links_lead_somewhere():
    root = Path(__file__).parents[1]
    pages = [*root.glob("*.md"), *root.glob("docs/*.md"), *root.glob("jspec/heads/*/*.md")]
    for page in pages if (root / "jspec").exists() else pytest.skip("This needs the checkout."):
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles]

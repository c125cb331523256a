"""Print pip constraints that hold each of the users' dependencies at its lower bound."""

import re
import tomllib
from pathlib import Path

EXTRAS = ("serve", "structured", "plot")

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
optional = [x for extra in EXTRAS for x in project["optional-dependencies"][extra]]
for requirement in project["dependencies"] + optional:
    if bound := re.match(r"([\w-]+)>=([\d.]+)", requirement):
        print(f"{bound[1]}=={bound[2]}")

"""The `model` part as text to paste into a bug report."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from report.private import scrubbed
from report.runner import UNFINISHED

FENCE = "````"  # longer than any in a message
OUT_OF_TIME = "The time ran out here. Compiled programs are kept, so a second run gets further."


def write(part: Path, names: Mapping[str, str | None]) -> str:
    """Take what is private out of the part's file. Write the text beside it, and return that."""
    report = scrubbed(json.loads(part.read_bytes()), names)
    part.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    (step,) = report["steps"].values()
    lines = [f"{FENCE}text", *_lines({"versions": report["versions"]} | step)]
    lines += [OUT_OF_TIME] if step["status"] == UNFINISHED else []
    text = "\n".join([*lines, FENCE, ""])
    part.with_suffix(".md").write_text(text, encoding="utf-8")
    return text


def _lines(results: dict[str, Any]) -> Iterator[str]:
    for name, value in results.items():
        for item in value if isinstance(value, list) else [value]:
            if item is not None:
                yield f"{name}: {_in_words(item)}"


def _in_words(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_in_words(x)}" for name, x in value.items())
    return f"{value:.2f}" if isinstance(value, float) else str(value)

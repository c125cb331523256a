"""Reproduce the manual's performance page on this device, as JSON and a plot.

FOLDER holds mt_bench.jsonl, gsm8k.jsonl and humaneval.jsonl. Needs the `test` extra, and for
llama.cpp the `gguf` package and `llama-server`.
"""

import gc
import json
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer
from comparison.inputs import Inputs
from comparison.sections import SECTIONS

from jspec.checkpoints.hub import read_json
from jspec.text.prompt_files import read_prompts
from jspec.tools import plot
from jspec.tools.bench import environment

FORMAT_VERSION = 1
BARS = {
    "greedy": "jspec",
    "greedy plain": "jspec, no drafts",
    "llama.cpp F16": "llama.cpp F16",
    "llama.cpp F16, n-grams": "llama.cpp F16, n-grams",
    "llama.cpp BF16": "llama.cpp BF16",
    "llama.cpp BF16, n-grams": "llama.cpp BF16, n-grams",
    "int8": "jspec int8",
    "int8 plain": "jspec int8, no drafts",
    "llama.cpp Q8_0": "llama.cpp Q8_0",
    "llama.cpp Q8_0, n-grams": "llama.cpp Q8_0, n-grams",
}


def draw(figure: Any, headline: dict[str, Any]) -> None:
    left, right = figure.subplots(1, 2)
    speeds = {
        BARS[x]: headline["tokens_per_second"][x]
        for x in BARS
        if x in headline["tokens_per_second"]
    }
    colours = [plot.BLUE if name in ("jspec", "jspec int8") else "#999999" for name in speeds]
    left.bar_label(left.barh(list(speeds), list(speeds.values()), color=colours), fmt=" %.0f")
    left.set(title="Greedy, batch 1", xlabel="Tokens/s, prefill included")
    ratios = sorted(
        ((x["ratio"], name) for name, x in headline["by_category"].items()), reverse=True
    )
    values, names = zip(*ratios, strict=True)
    right.bar_label(right.barh(names, values, color=plot.BLUE), fmt=" %.2fx")
    right.axvline(1, color=plot.ORANGE, ls="--")
    right.set(title="By MT-Bench category", xlabel="Over jspec with no drafts")
    for axes in (left, right):
        axes.invert_yaxis()
        axes.margins(x=0.2)


def main(
    folder: Path,
    out: Annotated[Path, typer.Option(help="The plot goes beside it.")] = Path("comparison.json"),
    every: Annotated[int, typer.Option(min=1, help="The headlines take every n-th prompt.")] = 1,
    only: Annotated[
        list[str] | None, typer.Option(help=f"Run these, and keep the rest: {', '.join(SECTIONS)}.")
    ] = None,
    llama_server: Annotated[str | None, typer.Option(help="By default, the one on PATH.")] = None,
    baseline: Annotated[
        Path | None, typer.Option(exists=True, help="Another checkout of jspec to compare with.")
    ] = None,
) -> None:
    if unknown := set(only or ()) - SECTIONS.keys():
        raise typer.BadParameter(f"unknown section {unknown.pop()!r}")
    for name in ("mt_bench", "gsm8k", "humaneval"):
        read_prompts(folder / f"{name}.jsonl")
    figure = plot.new_figure(picture := out.with_suffix(".png"))
    report = read_json(out) if only and out.exists() else {}
    report["format_version"] = FORMAT_VERSION
    for name in (x for x in SECTIONS if not only or x in only):
        report[name] = SECTIONS[name](Inputs(folder, every, llama_server, baseline))
        peers = {"torch": torch.__version__, "transformers": transformers.__version__}
        report["environment"] = environment() | peers
        out.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
        gc.collect()
    if "headline" in report:
        draw(figure, report["headline"])
        plot.save(figure, picture)


if __name__ == "__main__":
    typer.run(main)

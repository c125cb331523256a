"""Count the launches, host reads and bytes of the engine's programs on five GPUs, with no device.

The script fails if a figure misses its target, or has grown from that in `gpu_budget.json`.
docs/development.md has the method, and `chips.py` what the script needs.
"""

import chips  # isort: skip

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

import typer
from budget.cases import CARDS, CASES, Case
from budget.counting import Row, measure_all
from budget.limits import problems

FILE = Path(__file__).with_suffix(".json")


def main(
    patterns: Annotated[
        list[str] | None,
        typer.Argument(
            help="CARD-WEIGHTS-PROGRAM-BATCH, such as 'a100-*-plain-1'; all by default."
        ),
    ] = None,
    write: Annotated[bool, typer.Option(help="Store these rows, even if they grew.")] = False,
    fallback: Annotated[bool, typer.Option(help='Only print, for kernels="xla".')] = False,
    verbose: Annotated[bool, typer.Option(help="List one layer's launches.")] = False,
    jobs: Annotated[int, typer.Option(min=1, help="Cards to compile for at once.")] = 1,
) -> None:
    if write and fallback:
        raise typer.BadParameter("--write stores only the default programs, not --fallback's")
    chosen = _matching(patterns or ["*"])
    rows = list(_measured(chosen, "xla" if fallback else "auto", verbose, jobs))
    if fallback:
        return
    stored = {_case(row): row for row in json.loads(FILE.read_text())}
    if write:
        stored |= {_case(row): row for row in rows}
        lines = ",\n".join(json.dumps(stored[case]) for case in CASES if case in stored)
        FILE.write_text(f"[\n{lines}\n]\n")
    found = [f"{_case(x).name}: {y}" for x in rows for y in problems(x, stored.get(_case(x)))]
    if found:
        raise SystemExit("\n".join(found))


def _matching(patterns: list[str]) -> list[Case]:
    for pattern in patterns:
        if not any(fnmatchcase(case.name, pattern) for case in CASES):
            raise typer.BadParameter(f"no case matches {pattern!r}; one is {CASES[0].name!r}")
    return [case for case in CASES if any(fnmatchcase(case.name, x) for x in patterns)]


def _measured(chosen: list[Case], kernels: str, verbose: bool, jobs: int) -> Iterator[Row]:
    def on(card: str) -> list[Row]:
        own = [case for case in chosen if case.card == card]
        return chips.run_for(chips.BY_NAME[card], measure_all, own, kernels, verbose) if own else []

    with ThreadPoolExecutor(jobs) as pool:
        for rows in pool.map(on, CARDS):
            yield from rows


def _case(row: Row) -> Case:
    return Case(*(row[field] for field in Case._fields))


if __name__ == "__main__":
    typer.run(main)

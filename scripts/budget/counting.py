"""One row of the budget, from compiling a case."""

import chips  # isort: skip

import itertools
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import jax
from compiler_reports import folder_of_reports, take_reports

from budget import cases, thunks
from budget.cases import CONTEXT, LAYERS, Case, Lowered
from budget.hlo import Module, Size
from budget.thunks import Assumptions, Event
from jspec.drafters.growth import MOST_LEVELS
from jspec.models.buffers import size_in_bytes

Row = dict[str, Any]
LARGE = 2**21  # elements. Smaller weights count as activations.
MOST_PIECES = 32  # in which a product reads a weight


def measure_all(chip: chips.Chip, chosen: list[Case], kernels: str, verbose: bool) -> list[Row]:
    rows = []
    with folder_of_reports() as reports:
        for case in chosen:
            lowered = cases.lower(chip, case, kernels)
            with tempfile.TemporaryDirectory() as dumps:
                compiled = lowered.program.compile({"xla_dump_to": dumps})
                launch_list = thunks.read_thunks(Path(dumps))
            if any(take_reports(reports).spills):
                raise SystemExit(f"{case.name}: a kernel spills registers.")
            rows.append(_row(case, lowered, Module(str(compiled.as_text())), launch_list, verbose))
            print(f"{case.name}: {rows[-1]}", flush=True)
    return rows


def _row(
    case: Case, lowered: Lowered, module: Module, launch_list: list[thunks.Thunk], verbose: bool
) -> Row:
    events = list(_events(lowered, module, launch_list))
    layer = _one_layer(events, lowered, module)
    per_layer = _totals(layer, lowered, module)
    large = [x for x in jax.tree.leaves(lowered.models.verifier.layers[0]) if x.size >= LARGE]
    read_again = max(per_layer["weights"] - size_in_bytes(large), 0)
    whole = _totals(events, lowered, module)
    whole.update({name: x * (lowered.depth - LAYERS) for name, x in per_layer.items()})
    for launched, _ in events * verbose:
        if launched and _totals([Event(launched, 1)], lowered, module)["copied"]:
            print(f"    {launched.name} copies weights or pages to {launched.shape}")
    for launched, _ in layer * verbose:
        print(f"    {launched.name:44}{launched.shape[:50]}" if launched else "    a branch")
    return case._asdict() | {
        "dtype": lowered.models.verifier.dtype.name,
        "layers": lowered.depth,
        "drafts": lowered.plan.shape.nodes if lowered.plan else 0,
        "launches_per_layer": per_layer["launches"],
        "launches": whole["launches"],
        "host_reads": whole["host_reads"],
        "bytes_over_floor": whole["activations"] + lowered.depth * read_again,
        "bytes_copied": whole["copied"] + lowered.depth * read_again,
    }


def _events(lowered: Lowered, module: Module, launch_list: list[thunks.Thunk]) -> list[Event]:
    """Return a prefill, or one turn of the loop over rounds, with the deepest tree."""
    plan = lowered.plan
    levels = min(plan.shape.depth, MOST_LEVELS) if plan else 0
    # No expert has over twice its share of rows.
    assumed = Assumptions({"drafters/growth.py": levels - 1}, {"keys": CONTEXT, "rows": 1})
    if plan is None:
        return list(thunks.events(launch_list, module, assumed))
    test, body = max(launch_list, key=lambda x: x.kind == "While" and thunks.count([x])).parts
    return [Event(None, 1), *thunks.events([*test, *body], module, assumed)]


def _one_layer(events: list[Event], lowered: Lowered, module: Module) -> list[Event]:
    """Each layer writes the pool once. XLA may move other work into some, so take the shortest."""
    writes = [
        index
        for index, (launched, _) in enumerate(events)
        if launched
        and launched.size.elements == lowered.pool.size
        and module.written(launched).elements < lowered.pool.size
    ]
    return min((events[a:b] for a, b in itertools.pairwise(writes[:LAYERS])), key=len)


def _totals(events: list[Event], lowered: Lowered, module: Module) -> Counter[str]:
    leaves = jax.tree.leaves(lowered.models)
    weights = {Size(x.size, size_in_bytes(x)) for x in leaves if x.size >= LARGE}
    pools = {lowered.pool.size, lowered.pool.size // LAYERS}  # The second is the drafter's.
    totals: Counter[str] = Counter()
    for launched, times in events:
        if launched is None:
            totals["host_reads"] += times
            continue
        written = module.written(launched)
        own = Counter(launches=1, activations=written.bytes)
        for array, touched, computed in module.reads(launched):
            # Looking up embeddings reads a small part of a table, and so is no copy of it.
            weight = array in weights and not computed and touched * MOST_PIECES >= array.bytes
            if not weight and array.elements not in pools:
                own["activations"] += touched
                continue
            own["weights"] += touched * weight
            if LARGE <= array.elements * touched // array.bytes <= written.elements:
                own["copied"] = written.bytes
        totals.update({name: x * times for name, x in own.items()})
    return totals

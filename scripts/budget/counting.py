"""One row of the budget, from compiling a case."""

import chips  # isort: skip

import itertools
import math
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import jax
from compiler_reports import folder_of_reports, take_reports

from budget import cases, thunks
from budget.cases import CONTEXT, LAYERS, Case, Lowered
from budget.hlo import Instruction, Module, Read, Size
from budget.thunks import Assumptions, Event
from jspec.drafters.growth import MOST_LEVELS
from jspec.ops.buffers import size_in_bytes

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
    events, outside = _events(lowered, module, launch_list)
    layers = _layers(events, lowered, module)
    layer = min(layers, key=len)  # XLA may move other work into some.
    per_layer = _totals(layer, lowered, module)
    whole = _totals(events, lowered, module)
    whole.update({name: x * (lowered.depth - LAYERS) for name, x in per_layer.items()})
    # What XLA hoists out of the loop over rounds is still paid for in every streamed round.
    hoisted = _totals(outside, lowered, module)
    verifier = lowered.models.verifier
    weights_again = _weights_read_again(events, verifier.lm_head, module)
    weights_again += lowered.depth * max(
        _weights_read_again(x, verifier.layers[0], module) for x in layers
    )
    pages_again = lowered.depth * max(_pages_read_again(x, case, lowered, module) for x in layers)
    weights_copied = whole["weights_copied"] + hoisted["weights_copied"] + weights_again
    pages_copied = whole["pages_copied"] + hoisted["pages_copied"] + pages_again
    if verbose:
        _list([*events, *outside], layer, lowered, module)
    return case._asdict() | {
        "dtype": verifier.dtype.name,
        "layers": lowered.depth,
        "drafts": lowered.plan.shape.nodes if lowered.plan else 0,
        "launches_per_layer": per_layer["launches"],
        "launches": whole["launches"],
        "host_reads": whole["host_reads"],
        "bytes_over_floor": whole["activations"] + weights_again + pages_again,
        "weight_bytes_copied": weights_copied,
        "page_bytes_copied": pages_copied,
    }


def _list(events: list[Event], layer: list[Event], lowered: Lowered, module: Module) -> None:
    for launched, _ in events:
        totals = _totals([Event(launched, 1)], lowered, module)
        if launched and totals["weights_copied"] + totals["pages_copied"]:
            print(f"    {launched.name} copies weights or pages to {launched.shape}")
    for launched, _ in layer:
        print(f"    {launched.name:44}{launched.shape[:50]}" if launched else "    a branch")


def _events(
    lowered: Lowered, module: Module, launch_list: list[thunks.Thunk]
) -> tuple[list[Event], list[Event]]:
    """Return a prefill or one round with the deepest tree, and what lies outside its loop."""
    plan = lowered.plan
    levels = min(plan.shape.depth, MOST_LEVELS) if plan else 0
    # No expert has over twice its share of rows.
    assumed = Assumptions({"drafters/growth.py": levels - 1}, {"keys": CONTEXT, "rows": 1})
    # The drafter reads the prompt, or catches up before the rounds.
    observing = assumed._replace(turns={"ops/buffers.py": 1})
    if plan is None:
        return list(thunks.events(launch_list, module, observing)), []
    loop = max(launch_list, key=lambda x: x.kind == "While" and thunks.count([x]))
    test, body = loop.parts
    inside = [Event(None, 1), *thunks.events([*test, *body], module, assumed)]
    outside = thunks.events([x for x in launch_list if x is not loop], module, observing)
    return inside, list(outside)


def _writes_pool(launched: Instruction | None, lowered: Lowered, module: Module) -> bool:
    if launched is None or launched.size.elements != lowered.pool.size:
        return False
    return module.written(launched).elements < lowered.pool.size


def _layers(events: list[Event], lowered: Lowered, module: Module) -> list[list[Event]]:
    """Each layer writes the pool once. Return what lies between one such write and the next."""
    writes = [i for i, x in enumerate(events) if _writes_pool(x.launched, lowered, module)]
    return [events[a:b] for a, b in itertools.pairwise(writes[:LAYERS])]


def _large(tree: Any) -> list[Size]:
    return [Size(x.size, size_in_bytes(x)) for x in jax.tree.leaves(tree) if x.size >= LARGE]


def _is_weight(read: Read, weights: list[Size]) -> bool:
    """Looking up embeddings reads a small part of a table, and so does not count."""
    whole = read.bytes * MOST_PIECES >= read.array.bytes
    return whole and read.array in weights and not read.computed


def _reads(events: list[Event], module: Module) -> list[Read]:
    return [y for launched, times in events if launched for y in module.reads(launched) * times]


def _weights_read_again(events: list[Event], tree: Any, module: Module) -> int:
    weights = _large(tree)
    read = sum(x.bytes for x in _reads(events, module) if _is_weight(x, weights))
    return max(read - sum(x.bytes for x in weights), 0)


def _pages_read_again(layer: list[Event], case: Case, lowered: Lowered, module: Module) -> int:
    """A kernel is given the whole pool, and reads the rows' keys and values."""
    pool = lowered.pool
    live = case.batch * CONTEXT * math.prod(pool.shape[2:]) * pool.dtype.itemsize
    reads = [x for x in _reads(layer[1:], module) if x.array.elements == pool.size]
    return max(sum(min(x.bytes, live) for x in reads) - live, 0)


def _totals(events: list[Event], lowered: Lowered, module: Module) -> Counter[str]:
    weights = _large(lowered.models)
    pools = {lowered.pool.size, lowered.pool.size // LAYERS}  # The second is the drafter's.
    totals: Counter[str] = Counter()
    for launched, times in events:
        if launched is None:
            totals["host_reads"] += times
            continue
        written = module.written(launched)
        counts = Counter(launches=1, activations=written.bytes)
        for read in module.reads(launched):
            array = read.array
            weight = _is_weight(read, weights)
            if not weight and array.elements not in pools:
                counts["activations"] += read.bytes
            elif LARGE <= array.elements * read.bytes // array.bytes <= written.elements:
                counts["weights_copied" if weight else "pages_copied"] = written.bytes
        totals.update({name: x * times for name, x in counts.items()})
    return totals

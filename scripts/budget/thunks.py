"""Following XLA's launch list (its thunks) through one round."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from budget.hlo import Instruction, Module


class Thunk(NamedTuple):
    kind: str
    name: str  # of its instruction
    parts: list[list["Thunk"]]  # a loop's test and body, or branches; else at most one


class Event(NamedTuple):
    launched: Instruction | None  # None where the host waits for a value from the device
    times: int


class Assumptions(NamedTuple):
    turns: Mapping[str, int]  # of the loops whose count the device decides, by their source file
    needed: Mapping[str, int]  # for each kind of unit of `pallas_kernels.branches.cover`


def read_thunks(folder: Path) -> list[Thunk]:
    (metadata,) = folder.glob("*.thunk_metadata.txt")
    (sequence,) = folder.glob("*.thunk_sequence_after_thunk_passes.txt")
    pairs = re.findall(r'profile_annotation: "(.*)"\s+thunk_id: (\d+)', metadata.read_text())
    names = {int(number): name for name, number in pairs}
    root = Thunk("", "", [])
    enclosing = [(-1, root)]
    # XLA does not end the line of an empty sequence.
    for line in sequence.read_text().replace("No thunks.", "\n").splitlines():
        text = line.strip()
        if not text:
            continue
        # A loop's first label follows the loop itself, and is not indented.
        indent = enclosing[-1][0] + 1 if text == "condition:" else line.index(text)
        while enclosing[-1][0] >= indent:
            enclosing.pop()
        parts = enclosing[-1][1].parts
        if re.fullmatch(r"\w+:", text):
            parts.append([])
        elif found := re.match(r"(\d+): k(\w+)", text):
            thunk = Thunk(found[2], names.get(int(found[1]), ""), [])
            parts[:] = parts or [[]]
            parts[-1].append(thunk)
            enclosing.append((indent, thunk))
    return root.parts[0]


def count(thunks: list[Thunk]) -> int:
    return sum(1 + sum(map(count, x.parts)) for x in thunks)


def events(
    thunks: list[Thunk], module: Module, assumed: Assumptions, times: int = 1, graph: bool = False
) -> Iterator[Event]:
    """Yield what happens in order. Inside a CUDA `graph`, loops and branches need no host."""
    for thunk in thunks:
        if thunk.kind == "While":
            loop = module.instructions[thunk.name]
            known = loop.find(r'known_trip_count":{"n":"(\d+)')
            turns = int(known) if known else _turns(loop, module.source(loop), assumed)
            test, body = thunk.parts
            if not known:
                yield Event(None, 0 if graph else times * (turns + 1))
                yield from events(test, module, assumed, times * (turns + 1), graph)
            if turns:
                yield from events(body, module, assumed, times * turns, graph)
        elif thunk.kind == "Conditional":
            yield Event(None, 0 if graph else times)
            taken = _branch(thunk, module.instructions[thunk.name], assumed)
            yield from events(taken, module, assumed, times, graph)
        elif thunk.parts:
            inside = graph or thunk.kind == "CommandBuffer"
            yield from events(thunk.parts[0], module, assumed, times, inside)
        else:
            yield Event(module.instructions[thunk.name], times)


def _scope(instruction: Instruction) -> str:
    return instruction.find(r'op_name="[^"]*/(\w+)/(?:cond|while)"') or ""


def _turns(loop: Instruction, source: str, assumed: Assumptions) -> int:
    if found := re.fullmatch(r"(\w+)_by_(\d+)", _scope(loop)):
        return -(-assumed.needed[found[1]] // int(found[2]))
    for file, turns in assumed.turns.items():
        if source.endswith(file):
            return turns
    raise SystemExit(f"The host drives a loop from {source or 'XLA itself'}.")


def _branch(thunk: Thunk, conditional: Instruction, assumed: Assumptions) -> list[Thunk]:
    """Apart from those of `cover`, take the cheapest: no request filters, or wants logprobs."""
    scope = _scope(conditional)
    if found := re.fullmatch(r"(\w+)_up_to_([\d_]+)", scope):
        return thunk.parts[sum(assumed.needed[found[1]] > int(x) for x in found[2].split("_"))]
    found = re.fullmatch(r"(\w+)_past_(\d+)", scope)
    works = found and assumed.needed[found[1]] > int(found[2])
    return (max if works else min)(thunk.parts, key=count)

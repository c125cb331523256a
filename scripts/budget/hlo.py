"""Reading XLA's optimised HLO: what each instruction reads and writes."""

import math
import re
from typing import NamedTuple

INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)")
ARRAY = re.compile(r"\b([a-z]+(\d*)\w*)\[([\d,]*)\]")
WORKSPACE = re.compile(r", [su]8\[\d+\]\S*\)$")  # the last output of a cuBLAS call
SLICING = ("gather", "slice", "dynamic-slice")
UPDATING = {"scatter": -1, "dynamic-update-slice": 1}  # and which operand is the update


class Size(NamedTuple):
    elements: int
    bytes: int


class Instruction(NamedTuple):
    name: str
    shape: str
    kind: str
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.arguments)

    @property
    def size(self) -> Size:
        """That of all its outputs."""
        elements = size = 0
        for _, bits, dims in ARRAY.findall(WORKSPACE.sub("", self.shape)):
            count = math.prod(int(x) for x in dims.split(",") if x)
            elements += count
            size += count * int(bits or 8) // 8
        return Size(elements, size)

    def find(self, pattern: str) -> str | None:
        found = re.search(pattern, self.attributes)
        return found[1] if found else None


class Read(NamedTuple):
    array: Size
    bytes: int  # that are touched
    computed: bool  # whether an instruction made the array, or else it is an argument


class Module:
    def __init__(self, text: str):
        self.instructions: dict[str, Instruction] = {}
        self._bodies: dict[str, list[Instruction]] = {}
        self._tables: dict[str, dict[str, str]] = {}  # of source locations
        for line in text.splitlines():
            if found := INSTRUCTION.match(line):
                new = Instruction(*found.groups())
                self.instructions[new.name] = new
                next(reversed(self._bodies.values())).append(new)
            elif found := re.match(r"(?:ENTRY )?%(\S+) ", line):
                self._bodies[found[1]] = []
            elif re.fullmatch(r"File\w+|FunctionNames|StackFrames", line):
                self._tables[line] = {}
            elif found := re.match(r"(\d+) (.*)", line):
                next(reversed(self._tables.values()))[found[1]] = found[2]

    def source(self, instruction: Instruction) -> str:
        """Return the path of the Python file that an instruction came from."""
        if (entry := instruction.find(r"stack_frame_id=(\d+)")) is None:
            return ""
        for table in ("StackFrames", "FileLocations"):  # The first field points to the next table.
            entry = re.findall(r"=(\d+)", self._tables[table][entry])[0]
        return self._tables["FileNames"][entry].strip('"')

    def reads(self, instruction: Instruction) -> list[Read]:
        """A slice, a gather or an update counts only what it touches. A custom call counts all."""
        body = self._fused(instruction)
        operands = [self.instructions[name] for name in instruction.operands]
        inside = {int(x.arguments): x for x in body if x.kind == "parameter"}

        def touched(array: Instruction) -> int:
            total = 0
            for user in (x for x in body if array.name in x.operands):
                if user.kind == "bitcast":
                    total += touched(user)
                elif user.operands[0] != array.name or user.kind not in (*SLICING, *UPDATING):
                    total += array.size.bytes
                elif user.kind in SLICING:
                    total += user.size.bytes
            return min(total, array.size.bytes)

        return [
            Read(x.size, touched(inside[index]) if body else x.size.bytes, self._computed(x))
            for index, x in enumerate(operands)
        ]

    def _computed(self, array: Instruction) -> bool:
        while array.kind in ("bitcast", "get-tuple-element", "while"):
            array = self.instructions[array.operands[0]]
        return array.kind not in ("parameter", "tuple")

    def written(self, instruction: Instruction) -> Size:
        elements, size = instruction.size
        for inner in self._fused(instruction):
            if inner.kind in UPDATING:
                update = self.instructions[inner.operands[UPDATING[inner.kind]]].size
                elements -= inner.size.elements - update.elements
                size -= inner.size.bytes - update.bytes
        return Size(max(elements, 0), max(size, 0))

    def _fused(self, instruction: Instruction) -> list[Instruction]:
        return self._bodies.get(instruction.find(r"calls=%([\w.-]+)") or "", [])

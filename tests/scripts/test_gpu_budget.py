"""The budget's counting, on a launch list in XLA's format, and the stored rows."""

import json
from pathlib import Path

import budget
import pytest
from budget.hlo import Module
from budget.limits import problems
from budget.thunks import Assumptions, events, read_thunks

ROWS = json.loads((Path(budget.__file__).parent.parent / "gpu_budget.json").read_text())
HLO = """
FileNames
1 "/jspec/drafters/growth.py"
FileLocations
1 {file_name_id=1 function_name_id=1 line=9}
StackFrames
1 {file_location_id=1 parent_frame_id=1}

%update (pool: bf16[1000,8], new: bf16[2,8]) -> bf16[1000,8] {
  %pool = bf16[1000,8]{1,0} parameter(0)
  %new = bf16[2,8]{1,0} parameter(1)
  ROOT %put = bf16[1000,8]{1,0} dynamic-update-slice(%pool, %new)
}
ENTRY %main () -> f32[] {
  %write = bf16[1000,8]{1,0} fusion(%pool, %new), kind=kLoop, calls=%update
  %small = (f32[4]{0}, s8[4096]{0}) custom-call(%new)
  %large = f32[8]{0} custom-call(%new)
  %choice = f32[] conditional(%new), metadata={op_name="jit(f)/keys_up_to_256/cond"}
  %loop = f32[] while(%new), metadata={op_name="jit(f)/while" stack_frame_id=1}
}
"""
THUNKS = """
001: kWhile [source | sink]
condition:
    002: kCustomKernel [source | sink]
  body:
    000: kCommandBuffer [source | sink]
        003: kCustomKernel [source | sink]
    004: kConditional [source | sink]
      branch_0:
        002: kCustomKernel [source | sink]
      branch_1:
        005: kCustomKernel [source | sink]
        005: kCustomKernel [source | sink]
001: kWhile [source | sink]
condition:
    No thunks.  body:
    005: kCustomKernel [source | sink]
"""


def test_a_round_is_followed_through_loops_and_branches(tmp_path):
    names = enumerate(["loop", "small", "write", "choice", "large"], 1)
    metadata = "".join(f'profile_annotation: "{x}"\n thunk_id: {i}\n' for i, x in names)
    (tmp_path / "f.thunk_metadata.txt").write_text(metadata)
    (tmp_path / "f.thunk_sequence_after_thunk_passes.txt").write_text(THUNKS)
    module, thunks = Module(HLO), read_thunks(tmp_path)

    def follow(keys, turns):
        found = events(thunks[:1], module, Assumptions(turns, {"keys": keys}))
        return [(x and x.name, times) for x, times in found]

    assert [len(part) for part in thunks[1].parts] == [0, 1]
    start = [(None, 4), ("small", 4), ("write", 3), (None, 3)]
    assert follow(256, {"growth.py": 3}) == [*start, ("small", 3)]
    assert follow(257, {"growth.py": 3}) == [*start, ("large", 3), ("large", 3)]
    with pytest.raises(SystemExit, match="drives a loop from /jspec/drafters/growth"):
        follow(256, {})
    write, small = (module.instructions[x] for x in ("write", "small"))
    assert [x.bytes for x in module.reads(write)] == [0, 32]
    assert [module.written(x).bytes for x in (write, small)] == [32, 16]


def test_the_stored_rows_meet_their_targets_and_growth_is_refused():
    assert len(ROWS) == 104
    assert [found for row in ROWS for found in problems(row, row)] == []
    row = next(x for x in ROWS if x["card"] == "h100")
    assert list(problems(row | {"launches_per_layer": 15}, row)) == [
        "launches_per_layer is 15, over the target of 14",
        f"launches_per_layer grew from {row['launches_per_layer']} to 15",
    ]

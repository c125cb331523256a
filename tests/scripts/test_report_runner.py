"""The chip report keeps its results, and goes on, however a step ends. CI rehearses the steps."""

import json

import pytest
from report import runner
from report.runner import Step, run_part


def ending(how):
    return Step(how, "tests.scripts.steps:ends", {"how": how})


@pytest.fixture
def passing(tmp_path):
    log = {"log": tmp_path / "log"}
    return Step("passes", "tests.scripts.steps:passes", log, {"STEP_VALUE": "set"})


def test_a_failed_step_loses_nothing_and_a_second_run_repeats_only_that(tmp_path, passing):
    path, steps = tmp_path / "part.json", [*map(ending, ["raises", "crashes", "goes on"]), passing]
    assert run_part(path, steps, 120, tiny=True) == ["failed", "failed", "failed", "ok"]
    raises, crashes, goes_on, passes = json.loads(path.read_text())["steps"].values()
    assert raises["before"] == crashes["before"] == 1
    assert "no such layout" in raises["error"]
    assert "status -9" in crashes["error"]
    assert ("ZeroDivisionError" in goes_on["first"]["error"], goes_on["second"]) == (True, 2)
    assert passes["value"] == "set"

    mended = ending("well")._replace(name="raises")
    assert run_part(path, [mended, passing], 120, tiny=True) == ["ok", "ok"]
    assert (tmp_path / "log").read_text() == "ran\n"


def test_a_step_that_hangs_is_ended_and_leaves_time_for_the_next(tmp_path, passing, monkeypatch):
    monkeypatch.setattr(runner, "STEP_SHARE", 0.01)
    path = tmp_path / "part.json"
    assert run_part(path, [ending("hangs"), passing], 120, tiny=True) == ["unfinished", "ok"]
    assert run_part(path, [ending("well")._replace(name="hangs")], 120, tiny=True) == ["ok"]
    assert json.loads(path.read_text())["steps"]["hangs"]["earlier_attempt"]["seconds"] > 1


def test_no_step_starts_after_the_limit(tmp_path, passing):
    assert run_part(tmp_path / "part.json", [passing], 0, tiny=True) == ["unfinished"]
    assert not (tmp_path / "log").exists()


def test_a_rehearsal_is_never_mixed_with_a_real_run(tmp_path, passing):
    run_part(path := tmp_path / "part.json", [passing], 0, tiny=True)
    before = path.read_bytes()
    with pytest.raises(SystemExit, match="another --out"):
        run_part(path, [passing], 120, tiny=False)
    assert path.read_bytes() == before

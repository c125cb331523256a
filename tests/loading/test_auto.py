"""What "auto" drafts with, for tiny random weights. Each drafter's speed is simulated."""

import shutil

import pytest

from jspec import LLM
from jspec.api.llm import engine_of
from jspec.loading import candidates, own_heads
from tests import tiny


@pytest.fixture
def races(monkeypatch):
    """The last entrant has the speed in `races.speed`, and the others 100."""

    def race(setups):
        race.entrants.append([x.chosen.description.partition(" (")[0] for x in setups])
        return [100.0] * (len(setups) - 1) + [race.speed]

    race.entrants = []
    race.speed = 150.0
    monkeypatch.setattr("jspec.api.llm.race", race)
    return race


@pytest.fixture
def kept_head(model, trained_head, own_cache):
    setup = engine_of(LLM(model, drafter=None)).setup
    home = own_heads.folder_for(setup.checkpoint, setup.verifier, setup.reader.tokenizer)
    return shutil.copytree(trained_head, home, ignore=shutil.ignore_patterns("training"))


def tune(folder):
    tiny.edit_tensors(folder, lambda tensors: tensors["model.norm.weight"].__imul__(1.01))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("speed", "drafter"), [(150, "a relative's"), (105, "n-gram drafter")])
def test_a_fine_tune_keeps_its_bases_head_if_it_pays(model_copy, kept_head, races, speed, drafter):
    tune(model_copy)
    races.speed = speed
    first, second = (repr(LLM(model_copy)) for _ in range(2))
    assert drafter in first and "as measured now" in first
    assert second == first.replace("measured now", "measured at an earlier load")
    assert races.entrants == [["n-gram drafter", "EAGLE-3 head"]]


def test_a_head_that_is_trained_again_is_measured_again(model, kept_head, races):
    LLM(model)
    tiny.edit_config(kept_head)
    assert "EAGLE-3 head (from jspec train)" in repr(LLM(model))
    assert len(races.entrants) == 2


def test_another_tokenizer_makes_a_model_no_relative(model_copy, kept_head, races):
    tiny.write_letters(model_copy, "abc")
    assert "n-gram drafter" in repr(LLM(model_copy))
    assert not races.entrants


def test_no_clock_chooses_where_a_seeds_text_depends_on_the_drafter(model_copy, kept_head, races):
    assert "from jspec train" in repr(LLM(model_copy, num_draft_tokens=3))
    tune(model_copy)
    assert "n-gram drafter" in repr(LLM(model_copy, num_draft_tokens=3))
    assert not races.entrants


def test_a_damaged_head_in_the_cache_is_passed_over(model, kept_head, races):
    (kept_head / "model.safetensors").write_bytes(b"cut")
    with pytest.warns(UserWarning, match=r"Passing over a drafter \(from jspec train\)"):
        assert "n-gram drafter" in repr(LLM(model))


def test_a_copy_is_tried_only_where_memory_allows(model, races, monkeypatch):
    monkeypatch.setattr(candidates, "SMALLEST_COPIED_BYTES", 0)
    assert "a copy of the model in int4" in repr(LLM(model))
    monkeypatch.setattr(candidates, "spare_bytes", lambda *_: 1000)
    assert "n-gram drafter" in repr(LLM(model))
    assert len(races.entrants) == 1


def test_a_copy_that_leaves_too_little_for_the_cache_is_passed_over(model, races, monkeypatch):
    def spare(models, _):
        return 2**30 - 2**29 * bool(models.drafter.step_bytes)

    monkeypatch.setattr(candidates, "SMALLEST_COPIED_BYTES", 0)
    monkeypatch.setattr("jspec.loading.limits.spare_bytes", spare)
    with pytest.warns(UserWarning, match=r"Passing over a drafter \(self\): it leaves too little"):
        assert "n-gram drafter" in repr(LLM(model, kv_cache_memory_bytes=3 * 2**28))


@pytest.mark.slow
def test_a_real_race_times_every_entrant(model, kept_head, monkeypatch, caplog):
    monkeypatch.setattr(candidates, "SMALLEST_COPIED_BYTES", 0)
    with caplog.at_level("INFO", "jspec"):
        assert LLM(model).generate("a")[0].token_ids
    (line,) = (x for x in caplog.messages if x.startswith("Tokens a second"))
    assert all(f"with {name}" in line for name in ("n-grams", "from jspec train", "self"))

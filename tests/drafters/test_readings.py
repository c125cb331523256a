"""What a head's config leaves open is measured at its first load."""

import json
import shutil

import pytest

from jspec import LLM, JspecError, SamplingParams
from jspec.api.llm import engine_of
from jspec.api.outputs import total
from jspec.cli.main import run
from jspec.drafters.formats import remembered
from jspec.drafters.formats.checkpoint import DrafterCheckpoint
from jspec.drafters.formats.keys import BLOCK_SIZE, FROM_ANCHOR
from jspec.drafters.formats.overrides import NORM_KEYS
from jspec.drafters.formats.taps import BLOCK_TAPS, TAPS
from jspec.families.checkpoint import Checkpoint
from jspec.families.known_models import SMOLLM2_135M
from jspec.loading import head_trials
from jspec.tools.bench import BUILT_IN_PROMPTS
from tests import tiny
from tests.drafters.test_makers import HEADS
from tests.helpers import SMOLLM2, tiered
from tests.test_sharding import compare

NO_NORMS = dict.fromkeys(NORM_KEYS)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    def folder():
        (tmp_path / "cache").mkdir(exist_ok=True)
        return tmp_path / "cache"

    monkeypatch.setattr(remembered, "folder", folder)
    return tmp_path / "cache"


@pytest.fixture
def edited(tmp_path):
    def copy(head, **changes):
        folder = shutil.copytree(head, tmp_path / "head")
        tiny.edit_config(folder, **changes)
        return folder

    return copy


def config_of(llm):
    return engine_of(llm).setup.chosen.checkpoint.config


def forbid_trials(monkeypatch):
    monkeypatch.setattr(head_trials, "Search", lambda *_: pytest.fail("The load measured."))


@pytest.mark.parametrize(
    ("name", "changes", "overrides", "settings"),
    [
        ("eagle1", {}, {}, []),
        ("eagle3-deepspec", {}, {}, []),
        ("speculators", {}, {}, [TAPS]),
        ("speculators", {TAPS: [2, 4, 6]}, {}, []),
        ("speculators", {TAPS: [2, 4, 6], "captured_layers": [0, 3, 7]}, {}, [TAPS]),
        ("speculators", {TAPS: [1, 3, 5], **NO_NORMS}, {}, [TAPS, *NORM_KEYS]),
        ("speculators", NO_NORMS, {TAPS: [1, 3, 5], "norm_output": True}, ["norm_before_residual"]),
        ("specforge", {}, {}, [TAPS, *NORM_KEYS]),
        ("specforge", {"eagle_config": {TAPS: [1, 3, 5]}, "norm_output": True}, {}, [*NORM_KEYS]),
        ("dflash-sliding", {}, {}, []),
        ("dspark-deepspec", {}, {}, []),
        ("dspark-modelopt", {}, {}, []),
        ("dspark-speculators", {FROM_ANCHOR: None}, {}, [BLOCK_TAPS, FROM_ANCHOR]),
        ("dspark-speculators", {BLOCK_TAPS: [2, 4, 6]}, {}, []),
        ("dflash-torchspec", {}, {}, [BLOCK_TAPS, BLOCK_SIZE]),
    ],
)
def test_what_each_layout_leaves_open(edited, name, changes, overrides, settings):
    verifier = Checkpoint.open(HEADS / "verifier").config
    head = DrafterCheckpoint(edited(HEADS / name, **changes), verifier, overrides=overrides)
    assert head.open_settings == settings


def test_a_list_under_an_unknown_key_is_tried_as_inputs_and_as_outputs(edited):
    verifier = Checkpoint.open(HEADS / "verifier").config
    head = DrafterCheckpoint(edited(HEADS / "speculators", captured_layers=[0, 3, 7]), verifier)
    tried = [reading[TAPS] for reading in head.readings[0]]
    assert tried == [[2, 4, 6], [1, 3, 5], [3, 5, 7], [0, 3, 7], [1, 4, 8]]


def test_a_trained_head_is_not_measured(model, trained_head, monkeypatch, cache):
    forbid_trials(monkeypatch)
    assert "measur" not in repr(LLM(model, drafter=trained_head))
    assert not cache.exists()


def test_a_first_load_measures_and_later_ones_remember(
    model, trained_head, edited, cache, monkeypatch, tmp_path
):
    head = edited(trained_head, **NO_NORMS)
    first = LLM(model, drafter=head)
    assert config_of(first) == config_of(LLM(model, drafter=trained_head))
    assert "norm_before_residual, norm_output chosen by measuring now" in repr(first)

    (file,) = cache.iterdir()
    kept = file.read_text()
    for damaged in (kept[:20], kept.replace("true", '"yes"'), kept.replace(": 1", ": 2")):
        file.write_text(damaged)
        assert "by measuring now" in repr(LLM(model, drafter=head))
        assert file.read_text() == kept

    forbid_trials(monkeypatch)
    later = LLM(model, drafter=head)
    assert config_of(later) == config_of(first)
    assert "chosen by measuring at an earlier load" in repr(later)
    wrong = {"norm_before_residual": True, "norm_output": False}
    assert not config_of(LLM(model, drafter=head, drafter_overrides=wrong)).norm_output

    assert run(["export", f"--model={model}", f"--drafter={head}", f"--out={tmp_path}/out"]) == 0
    exported = json.loads((tmp_path / "out" / "config.json").read_text())
    assert [exported[key] for key in NORM_KEYS] == [False, True]


def test_another_head_or_model_has_a_memory_of_its_own(model, tmp_path):
    head = tiny.write_head(tmp_path / "head", range(9), **NO_NORMS)

    def memory(digest):
        return remembered.Remembered(DrafterCheckpoint(head, Checkpoint.open(model).config), digest)

    memory("a").write({"norm_output": True})
    assert (memory("a").read(), memory("b").read()) == ({"norm_output": True}, None)
    tiny.edit_tensors(head, lambda tensors: tensors["norm.weight"].fill(2))
    assert memory("a").read() is None


@pytest.mark.slow
def test_random_weights_keep_the_defaults_and_the_cache_may_be_unwritable(tmp_path, cache, caplog):
    """With this seed, another reading has more overlap, though no reading predicts anything."""
    cache.write_text("a file, where the folder should be")
    head = tiny.write_head(tmp_path / "head", range(tiny.VOCAB), **NO_NORMS, **{TAPS: None})
    llm = LLM(tiny.write_model(tmp_path / "model", seed=3), drafter=head)
    assert engine_of(llm).setup.chosen.checkpoint.overrides == {}
    assert "left as read by measuring now" in repr(llm)
    assert "measurement is not kept" in caplog.text


@pytest.mark.slow
def test_a_block_heads_offset_is_measured(model, trained_block, edited):
    head = edited(trained_block, **{FROM_ANCHOR: None})
    assert config_of(LLM(model, drafter=head, num_draft_tokens=4)).block.from_anchor
    with pytest.raises(JspecError, match="at most 4 tokens"):
        LLM(model, drafter=head, num_draft_tokens=5)


@pytest.mark.sweep
def test_two_processes_measure_alike(model, trained_head, edited, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    head = edited(trained_head, **NO_NORMS)
    compare(
        {"mesh": {"model": 4, "data": 2}}, processes=2, model=model, drafter=head, kernels="xla"
    )
    (file,) = (tmp_path / "jspec" / "head-readings").glob("*.json")
    assert json.loads(file.read_text())["overrides"]["norm_output"] is True


@pytest.mark.parametrize("taps", tiered([None, [1, 14, 26], [3, 16, 28]], slow=[[1, 14, 26]]))
def test_the_bundled_head_is_restored_with_its_keys_removed_or_shifted(edited, taps):
    head = edited(SMOLLM2_135M.head, **NO_NORMS, **{TAPS: taps})

    def load(drafter, **overrides):
        return LLM(SMOLLM2, drafter=drafter, num_draft_tokens=2, drafter_overrides=overrides)

    def acceptance(llm):
        params = SamplingParams(temperature=0, max_tokens=96)
        answers = llm.chat([prompt.messages for prompt in BUILT_IN_PROMPTS], params)
        return total(x.stats for x in answers).mean_acceptance_length

    measured = load(head)
    assert config_of(measured) == config_of(load(SMOLLM2_135M.head))
    defaults = {TAPS: taps or [2, 15, 27], "norm_before_residual": True, "norm_output": False}
    assert acceptance(measured) > acceptance(load(head, **defaults))

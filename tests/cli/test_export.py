import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from jspec import LLM
from jspec.api.llm import engine_of
from jspec.cli.main import run
from jspec.drafters.formats.checkpoint import DrafterCheckpoint
from jspec.families.checkpoint import Checkpoint
from tests import tiny
from tests.helpers import draft_logits


def export(model, head, out):
    return run(["export", f"--model={model}", f"--drafter={head}", f"--out={out}"])


@pytest.mark.parametrize("tied", [False, True])
def test_an_export_has_the_models_rows_for_the_draft_vocabulary(model_copy, tmp_path, tied):
    if tied:
        tiny.edit_config(model_copy, tie_word_embeddings=True)
        tiny.edit_tensors(model_copy, lambda tensors: tensors.pop("lm_head.weight"))
    ids, about = list(range(1, tiny.VOCAB, 3)), {"verifier": {"name_or_path": "elsewhere"}}
    head = tiny.write_head(
        tmp_path / "head", ids, speculators_config=about, norm_before_residual=None
    )
    assert export(model_copy, head, tmp_path / "out") == 0
    model, before, after = (
        load_file(x / "model.safetensors") for x in (model_copy, head, tmp_path / "out")
    )
    embedding = model["model.embed_tokens.weight"]
    added = {
        "embed_tokens.weight": embedding,
        "lm_head.weight": model.get("lm_head.weight", embedding)[ids],
    }
    np.testing.assert_equal(after, before | added)
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config["speculators_config"]["verifier"]["name_or_path"] == str(model_copy)
    assert config["norm_before_residual"] is True


def test_an_exported_head_drafts_as_before_and_keeps_its_own_rows(model, trained_head, tmp_path):
    assert (
        export(model, trained_head, tmp_path / "a")
        == export(model, tmp_path / "a", tmp_path / "b")
        == 0
    )
    heads = (engine_of(LLM(model, drafter=x)).models for x in (trained_head, tmp_path / "b"))
    np.testing.assert_array_equal(*(draft_logits(x, np.arange(12)[None], 10) for x in heads))
    own = tiny.write_head(tmp_path / "own", range(9), own_rows=True)
    assert export(model, own, tmp_path / "c") == 0
    np.testing.assert_equal(*(load_file(x / "model.safetensors") for x in (own, tmp_path / "c")))


@pytest.mark.parametrize("flat", [False, True])
def test_overrides_and_resolved_taps_are_written_out(model, tmp_path, flat):
    head, verifier = tiny.write_head(tmp_path / "head", range(9)), Checkpoint.open(model).config
    if flat:  # as AngelSlim saves it
        own = {"draft_vocab_size": 9, "aux_hidden_states_layer_ids": [0, 1, 2]}
        tiny.write_json(head / "config.json", tiny.llama_config(**own))
    overrides = {"rope_theta": 500, "norm_output": True}
    flags = [
        f"--model={model}",
        f"--drafter={head}",
        f"--drafter-overrides={json.dumps(overrides)}",
    ]
    assert run(["export", *flags, f"--out={tmp_path / 'out'}"]) == 0
    expected = DrafterCheckpoint(head, verifier, overrides=overrides).config
    assert DrafterCheckpoint(tmp_path / "out", verifier).config == expected
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config["eagle_aux_hidden_state_layer_ids"] == ([1, 2, 3] if flat else [0, 1, 2])


def test_an_eagle1_head_gets_every_row(model, tmp_path):
    assert export(model, tiny.write_eagle1(tmp_path / "head"), tmp_path / "out") == 0
    ours, theirs = (load_file(x / "model.safetensors") for x in (tmp_path / "out", model))
    np.testing.assert_array_equal(ours["lm_head.weight"], theirs["lm_head.weight"])


def test_what_cannot_be_exported_is_named_and_nothing_is_written(model, tmp_path, capsys):
    head, out = tiny.write_head(tmp_path / "head", range(9)), tmp_path / "out"
    before = (head / "model.safetensors").read_bytes()
    for drafter, folder, message in [
        (head, head, "already holds a model"),
        (head, head / "config.json" / "below", "Could not write"),
        (model, out, "whole model"),
        ("ngram", out, "no weights"),
        ("bundled", out, "bundled head is for"),
        ("eagle3", out, "Unknown drafter"),
    ]:
        assert export(model, drafter, folder) == 1
        assert message in capsys.readouterr().err
    assert (head / "model.safetensors").read_bytes() == before
    assert not out.exists()

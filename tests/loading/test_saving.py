"""`LLM.save_pretrained`. `test_gradients.py` loads each family's saved model in transformers."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from jspec import LLM, JspecError, functional
from jspec.api.llm import engine_of
from tests import tiny, tiny_hybrid
from tests.conftest import made_once
from tests.helpers import assert_same_weights, transformers_model

CHAT = [{"role": "user", "content": "Hi"}]


def contents(folder):
    return {x.relative_to(folder): x.is_file() and x.read_bytes() for x in folder.rglob("*")}


@pytest.mark.oracle
def test_shards_settings_and_the_tokenizer_outlast_the_loaded_folder(
    model_copy, tmp_path, monkeypatch
):
    monkeypatch.setattr("jspec.checkpoints.writing.SHARD_BYTES", 30_000)
    tiny.write_json(model_copy / "generation_config.json", {"do_sample": False})
    llm = LLM(model_copy, drafter=None, dtype="bfloat16", max_model_len=32)
    llm.update_weights({"model.norm.weight": np.linspace(1, 2, tiny.HIDDEN)})
    shutil.rmtree(model_copy)
    llm.save_pretrained(saved := tmp_path / "a" / "b")
    assert len(list(saved.glob("model-0000?-of-0000?.safetensors"))) > 2
    assert_same_weights(llm, again := LLM(saved, drafter=None, max_model_len=32))
    first, second = (x.chat(CHAT)[0] for x in (llm, again))
    assert (first.prompt_token_ids, first.token_ids) == (second.prompt_token_ids, second.token_ids)
    arrays = functional.get_arrays(llm)
    for name, parameter in transformers_model(saved).named_parameters():
        np.testing.assert_array_equal(parameter.detach(), arrays[name].astype("f4"))


def test_another_model_is_replaced_only_when_asked_and_only_whole(
    llm_with, model_copy, monkeypatch
):
    llm = llm_with("eagle3")
    (model_copy / "notes.txt").write_text("mine")
    (model_copy / "pytorch_model.bin").write_text("stale")
    before = contents(model_copy)
    with pytest.raises(JspecError, match="overwrite=True"):
        llm.save_pretrained(model_copy)
    rename = Path.rename

    def failing(path, target):
        if path.parts[-2:] == ("new", "config.json"):  # the last step of all
            raise OSError(28, "No space left on device")
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(JspecError, match="No space left"):
        patch.setattr(Path, "rename", failing)
        llm.save_pretrained(model_copy, overwrite=True)
    assert contents(model_copy) == before
    llm.save_pretrained(model_copy, overwrite=True)
    assert (model_copy / "notes.txt").exists() and not (model_copy / "pytorch_model.bin").exists()
    assert_same_weights(llm, again := LLM(model_copy))
    assert "saved with the model" in repr(again)
    llm_with(None).save_pretrained(model_copy, overwrite=True)
    assert "saved with the model" not in repr(LLM(model_copy))


def test_a_head_is_saved_with_its_own_tables_and_its_overrides(model, tmp_path):
    head = tiny.write_head(tmp_path / "head", range(0, tiny.VOCAB, 2), own_rows=True)
    llm = LLM(model, drafter=head, drafter_overrides={"norm_output": True, "rope_theta": 50.0})
    llm.save_pretrained(tmp_path / "saved")
    again = LLM(tmp_path / "saved")
    assert_same_weights(llm, again)
    assert len({engine_of(x).setup.chosen.checkpoint.config for x in (llm, again)}) == 1


@pytest.mark.oracle
@pytest.mark.parametrize("drafter", ["mtp", None])
def test_an_mtp_head_is_kept_whether_or_not_it_drafts(tmp_path, drafter):
    folder = made_once("hybrid", tiny_hybrid.write)
    LLM(folder, drafter=drafter).save_pretrained(tmp_path)
    saved, first = (load_file(x / "model.safetensors") for x in (tmp_path, folder))
    own = [{k: v for k, v in x.items() if k.startswith("mtp.")} for x in (saved, first)]
    assert own[1]
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-6), *own)

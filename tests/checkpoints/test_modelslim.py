"""msModelSlim's layout and QuaRot, on tiny random weights. `test_smollm2.py` has a real model."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jspec import LLM, JspecError
from jspec.api.llm import engine_of
from tests import quarot, tiny
from tests.helpers import draft_logits, model_logits

IDS = np.arange(30, 42)[None]


@pytest.fixture
def tied(model_copy):
    tiny.edit_tensors(model_copy, lambda tensors: tensors.pop("lm_head.weight"))
    tiny.edit_config(model_copy, tie_word_embeddings=True)
    return model_copy


def test_a_rotated_int8_model_gives_the_plain_ones_logits(model, tmp_path):
    llm = LLM(quarot.write(model, tmp_path / "slim"))
    expected = model_logits(engine_of(LLM(model)).models.verifier, IDS)
    assert (
        0
        < np.std(model_logits(engine_of(llm).models.verifier, IDS) - expected)
        < 0.02 * np.std(expected)
    )
    assert engine_of(llm).models.verifier.layers[0].mixer.qkv.matrices[0].kind == "int8"


@pytest.mark.parametrize(
    "options",
    [
        {"token_ids": range(0, tiny.VOCAB, 2), "fc_norm": True},
        {"token_ids": range(tiny.VOCAB), "norm_before_fc": True},
        {"token_ids": range(100), "own_rows": True},
    ],
)
def test_a_head_drafts_for_the_rotated_model_as_for_the_plain_one(tied, tmp_path, options):
    head = tiny.write_head(tmp_path / "head", **options)
    llm = LLM(quarot.write(tied, tmp_path / "slim", quantized=False), drafter=head)
    expected = draft_logits(engine_of(LLM(tied, drafter=head)).models, IDS, 10)
    np.testing.assert_allclose(draft_logits(engine_of(llm).models, IDS, 10), expected, atol=1e-3)
    assert "corrected for QuaRot" in repr(llm)


def test_a_head_that_was_trained_on_the_rotated_model_is_left_alone(model, tmp_path):
    slim, head = quarot.write(model, tmp_path / "slim"), tiny.write_head(tmp_path / "h", range(9))
    tiny.edit_config(head, jspec_verifier_digest=engine_of(LLM(slim)).models.verifier.digest())
    assert engine_of(LLM(slim, drafter=head)).models.drafter.rotation is None


def test_what_the_rotation_has_lost_is_refused_by_name(model, tmp_path):
    slim = quarot.write(model, tmp_path / "slim")
    with pytest.raises(JspecError, match=r"QuaRot, and its lm_head was not tied"):
        LLM(slim, drafter=tiny.write_head(tmp_path / "borrows", range(100)))
    with pytest.raises(JspecError, match=r"QuaRot, .* reads the final state"):
        LLM(slim, drafter=tiny.write_eagle1(tmp_path / "eagle1"))
    assert LLM(slim, drafter=tiny.write_head(tmp_path / "own", range(100), own_rows=True))


def pointing_at(file):
    optional = {"quarot": {"rotation_map": {"global_rotation": file}}}
    return lambda folder: tiny.edit_config(folder, quarot.DESCRIPTION, optional=optional)


def with_offsets(folder):
    tensors = load_file(folder / quarot.WEIGHTS)
    tensors["model.layers.0.mlp.up_proj.weight_offset"] += 1
    save_file(tensors, folder / quarot.WEIGHTS)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (pointing_at("lost.safetensors"), "has no lost.safetensors"),
        (pointing_at("../q.safetensors"), "must name a file in its folder"),
        (
            lambda x: save_file({"global_rotation": np.ones((32, 32))}, next(x.glob("optional/*"))),
            "not an orthogonal matrix",
        ),
        (
            lambda x: tiny.edit_config(x, quarot.DESCRIPTION, **{"lm_head.weight": "W4A8"}),
            "description.json: The kind of lm_head.weight .*W4A8",
        ),
        (with_offsets, "weight_offset in .* is not zero"),
    ],
)
def test_a_damaged_build_is_refused(model, tmp_path, damage, message):
    damage(slim := quarot.write(model, tmp_path / "slim"))
    with pytest.raises(JspecError, match=message):
        LLM(slim)

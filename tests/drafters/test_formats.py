"""A head's config is read as its makers meant it, or refused by name."""

import json
import warnings

import numpy as np
import pytest

from jspec import LLM, JspecError
from jspec.api.llm import engine_of
from jspec.drafters.formats.checkpoint import DrafterCheckpoint
from jspec.drafters.formats.config import head_config
from jspec.drafters.formats.layouts import HeadLayout
from jspec.drafters.formats.taps import TAPS, read_taps
from jspec.families import decoder_config
from tests import tiny
from tests.helpers import draft_logits


@pytest.fixture
def head(tmp_path):
    return tiny.write_head(tmp_path / "head", range(0, tiny.VOCAB, 2))


def nested(*ids):
    return {"eagle_config": {TAPS: list(ids)}}


@pytest.mark.parametrize(
    ("config", "depth", "taps", "warns"),
    [
        ({}, 32, (2, 16, 29), False),
        ({TAPS: None, "eagle_config": {}}, 62, (2, 31, 59), False),
        ({TAPS: [1, 23, 44]}, 48, (1, 23, 44), False),
        (nested(1, 46, 90), 94, (2, 47, 91), False),
        (nested(2, 30, 58), 61, (2, 30, 58), False),
        (nested(24, 30, 36), 36, (24, 30, 36), False),
        (nested(4, 10, 20), 36, (5, 11, 21), False),
        (nested(1, 5, 9) | {TAPS: [3, 4, 5]}, 36, (3, 4, 5), False),
        ({"aux_hidden_states_layer_ids": [3, 17, 30]}, 36, (4, 18, 31), False),
        ({"aux_hidden_states_layer_ids": [1, 14, 26], TAPS: [2, 15, 27]}, 30, (2, 15, 27), False),
        ({"target_layer_ids": [1, 9, 17, 25, 33]}, 36, (2, 10, 18, 26, 34), False),
        ({"eagle_config": {"layers_to_capture": [3, 17, 30]}}, 36, (2, 18, 33), False),
        *(
            ({key: ids}, 36, (2, 18, 33), True)
            for key, ids in [("extract_idx", [3]), ("aux_layers", "3,17"), ("low_layer", 3)]
        ),
        ({"mlp_only_layers": [1], "layer_types": ["a"], "eos_token_id": [1]}, 9, (2, 4, 6), False),
    ],
)
def test_tapped_layers_are_resolved_as_each_trainer_counts_them(config, depth, taps, warns):
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert read_taps(config, depth, []) == taps
    assert len(caught) == warns


def test_a_flat_config_is_a_plain_llama_layer_whatever_it_copied():
    verifier = decoder_config(tiny.llama_config(rope_theta=5e5))
    copied = {"model_type": "qwen2", "sliding_window": 4, "use_sliding_window": False}
    config, assumed = head_config(tiny.llama_config(**copied), HeadLayout.EAGLE3, verifier)
    layer = config.layer
    assert (layer.num_layers, layer.windows, layer.attention.qkv_bias) == (1, (None,), False)
    assert layer.attention.rope.frequencies == pytest.approx([1, 0.1, 0.01, 0.001])
    assert not config.norm_before_residual
    assert {line.split()[0] for line in assumed} == {
        *("rope_theta", "head_dim", "rms_norm_eps", "draft_vocab_size", TAPS),
        *("norm_before_residual", "norm_output"),
    }


@pytest.mark.parametrize(("listed", "window"), [(1, 4), (tiny.LAYERS, None)])
def test_a_flat_config_slides_if_its_layer_types_are_its_own(listed, window):
    written = tiny.llama_config(layer_types=["sliding_attention"] * listed, sliding_window=4)
    config, _ = head_config(written, HeadLayout.EAGLE3, decoder_config(tiny.llama_config()))
    assert config.layer.windows == (window,)


@pytest.mark.oracle
def test_a_partly_rotated_head_turns_as_transformers_does():
    import torch
    from transformers.models.gpt_neox import modeling_gpt_neox as neox

    from jspec.ops.attention import Rotary

    sizes = {"hidden_size": 32, "num_attention_heads": 2}
    x, positions = torch.randn(1, 2, 5, 16), torch.arange(5)[None]
    angles = neox.GPTNeoXRotaryEmbedding(neox.GPTNeoXConfig(**sizes, rotary_pct=0.5))(x, positions)
    config = decoder_config(tiny.llama_config(**sizes, partial_rotary_factor=0.5))
    ours = Rotary.at(positions.numpy(), config.attention.rope).apply(x.numpy())
    np.testing.assert_allclose(ours, neox.apply_rotary_pos_emb(x, x, *angles)[0], atol=1e-5)


def test_a_head_without_taps_reads_the_normed_final_state(model, head):
    """It equals a head that taps the last boundary, with the model's norm and an identity."""
    from safetensors.numpy import load_file

    def logits():
        return draft_logits(engine_of(LLM(model, drafter=head)).models, np.arange(12)[None], 10)

    norm = load_file(model / "model.safetensors")["model.norm.weight"]
    extra = {"fc.weight": np.eye(tiny.HIDDEN, dtype="float32"), "fc_norm.0.weight": norm}
    tiny.edit_tensors(head, lambda tensors: tensors.update(extra))
    tiny.edit_config(head, **{TAPS: [tiny.LAYERS]})
    expected = logits()
    tiny.edit_tensors(head, lambda tensors: [tensors.pop(name) for name in extra])
    tiny.edit_config(head, eagle_config={"use_aux_hidden_state": False})
    np.testing.assert_allclose(logits(), expected, atol=1e-5)


def test_a_tensor_that_the_config_does_not_mention_is_used_and_reported(model, tmp_path):
    head = tiny.write_head(tmp_path, range(100), fc_norm=True)
    tiny.edit_config(head, fc_norm=False)
    checkpoint = DrafterCheckpoint(head, decoder_config(tiny.llama_config()))
    assert checkpoint.config.fc_norm
    assert "fc_norm is not set, but fc_norm.0.weight exists: true" in checkpoint.assumed
    assert "lm_head is absent: the model's lm_head" in checkpoint.assumed


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({TAPS: [0, 1, 4]}, "config.json: For a model of 3 layers, each of .* 0 to 3"),
        ({TAPS: None, "aux_hidden_states_layer_ids": [0, 1, 3]}, "states_layer_ids .* 0 to 2"),
        ({TAPS: [0, 1]}, "fc.weight in .*model.safetensors has shape"),
        ({"fc_norm": True}, "lacks the tensor fc_norm.0"),
        ({"norm_output": "false"}, "norm_output must be true or false"),
        ({"target_hidden_size": 64}, "config.json: This head is for another model, of width 64"),
        ({"transformer_layer_config": tiny.llama_config(301)}, "another model, .* 301 tokens"),
        ({"transformer_layer_config": tiny.llama_config(model_type="qwen2")}, "model_type"),
        ({"transformer_layer_config": tiny.llama_config(rope_scaling={"type": "x"})}, "RoPE"),
        ({"jspec_format_version": 2}, "upgrade"),
        ({"speculators_model_type": "dflash2"}, "DFlash 2 drafters are not supported"),
        ({"architectures": ["DFlash2DraftModel"]}, "DFlash 2 drafters"),
        ({"dflash_config": {"projector_type": "domino"}}, "Domino drafters"),
        ({"architectures": ["Gemma4DSparkModel"]}, "Gemma 4 block drafters"),
        ({"speculators_model_type": "mtp"}, "MTP drafters"),
        ({"architectures": ["PEagleDraftModel"]}, "P-EAGLE drafters"),
        ({"kv_lora_rank": 512}, "MLA drafters"),
    ],
)
def test_a_miswired_head_config_is_refused(model, head, changes, message):
    tiny.edit_config(head, **changes)
    with pytest.raises(JspecError, match=message):
        LLM(model, drafter=head)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("d2t"), "lacks the tensor d2t"),
        (lambda t: t.update(d2t=np.flatnonzero(t["t2d"])), "offsets"),
        (lambda t: t.update(d2t=t["d2t"].astype("float16")), "d2t in .* is float16"),
        (lambda t: t.update(t2d=~t["t2d"]), "different tokens"),
        (lambda t: t.pop("layers.0.hidden_norm.weight"), "lacks the tensor layers.0.hidden_norm"),
        (lambda t: t.update({"fc.bias": np.zeros(3)}), "fc.bias"),
        (lambda t: t.update({"gate.weight": np.zeros(3)}), "does not explain .* gate.weight"),
        (lambda t: t.update({"mask_hidden": np.zeros(3)}), "P-EAGLE"),
        (lambda t: t.update({"layers.1.hidden_norm.weight": np.zeros(3)}), "later layers read"),
    ],
)
def test_miswired_head_tensors_are_refused(model, head, change, message):
    tiny.edit_tensors(head, change)
    with pytest.raises(JspecError, match=message):
        LLM(model, drafter=head)


def test_eagle1_needs_the_tensors_that_its_config_asks_for(model, tmp_path):
    head = tiny.write_eagle1(tmp_path)
    tiny.edit_config(head, bias=True)
    with pytest.raises(JspecError, match=r"lacks the tensor fc\.bias"):
        LLM(model, drafter=head)
    tiny.edit_tensors(head, lambda tensors: tensors.pop("fc.weight"))
    with pytest.raises(JspecError, match=r"lacks the tensor fc\.weight"):
        LLM(model, drafter=head)


def test_a_wrong_head_is_found_before_the_model_loads(model_copy, head):
    (model_copy / "model.safetensors").unlink()
    tiny.edit_config(head, target_hidden_size=64)
    with pytest.raises(JspecError, match="another model"):
        LLM(model_copy, drafter=head)


def test_a_head_that_jspec_trained_for_a_model_of_the_same_shape_warns(model, head):
    tiny.edit_config(head, jspec_verifier_digest="0" * 16)
    with pytest.warns(UserWarning, match="trained for another model"):
        LLM(model, drafter=head)


@pytest.mark.parametrize(
    ("drafter", "overrides", "message"),
    [
        ("eagle3", {"rope_base": 5}, "each key must be one of .*'rope_base'"),
        ("eagle3", {"norm_output": 1}, "drafter_overrides: norm_output must be true or false"),
        ("eagle3", {TAPS: []}, "drafter_overrides: .* must be a list"),
        ("eagle3", {"rope_theta": -1}, "drafter_overrides: rope_theta"),
        ("eagle3", ["rope_theta"], "drafter_overrides must be an object"),
        ("eagle1", {TAPS: [1]}, "must be one of rope_theta, rope_scaling"),
        ("model", {"rope_theta": 5}, "not to a whole model"),
        ("ngram", {"rope_theta": 5}, "needs a drafter with weights"),
    ],
)
def test_an_override_that_cannot_apply_is_refused(model, head, drafter, overrides, message):
    folders = {"eagle3": head, "eagle1": tiny.write_eagle1(head.parent / "1"), "model": model}
    with pytest.raises(JspecError, match=message):
        LLM(model, drafter=folders.get(drafter, drafter), drafter_overrides=overrides)


def test_a_load_reports_its_overrides(model, head):
    overrides = {TAPS: [1, 2, 3]}
    described = repr(LLM(model, drafter=head, drafter_overrides=overrides))
    assert f"layers [1, 2, 3] with {json.dumps(overrides)}" in described


def test_an_absent_rope_base_is_reported(model, tmp_path):
    llm = LLM(model, drafter=tiny.write_head(tmp_path, range(9)))
    assert "rope_theta is absent: 10000" in engine_of(llm).setup.chosen.checkpoint.assumed

"""Each layout's draft logits, against its makers' own code. See `tests/fixtures/make_heads.py`."""

import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from jspec import JspecError
from jspec.decoding.state import Models
from jspec.drafters.formats.checkpoint import DrafterCheckpoint
from jspec.drafters.formats.keys import FROM_ANCHOR
from jspec.drafters.formats.layouts import HeadLayout
from jspec.drafters.formats.taps import BLOCK_TAPS, TAPS
from jspec.drafters.unrolled.steps import Borrowed, Examples
from jspec.drafters.unrolled.unroll import unroll
from jspec.families.checkpoint import Checkpoint
from jspec.loading.head_trials import every_state
from tests import tiny
from tests.helpers import draft_logits, tiered

HEADS = Path(__file__).parents[1] / "fixtures" / "heads"
LAYOUTS = {
    "eagle1": HeadLayout.EAGLE1,
    "eagle1-two-layers": HeadLayout.EAGLE1,
    "eagle1-speculators": HeadLayout.EAGLE1_SPECULATORS,
    "specforge": HeadLayout.EAGLE3,
    "specforge-mrope": HeadLayout.EAGLE3,
    "specforge-narrow": HeadLayout.EAGLE3,
    "speculators": HeadLayout.EAGLE3_SPECULATORS,
    "speculators-3.1": HeadLayout.EAGLE3_SPECULATORS,
    "speculators-qwen3": HeadLayout.EAGLE3_SPECULATORS,
    "speculators-sliding": HeadLayout.EAGLE3_SPECULATORS,
    "eagle3-deepspec": HeadLayout.EAGLE3_DEEPSPEC,
}
BLOCKS = {
    "dflash": HeadLayout.DFLASH,
    "dflash-sliding": HeadLayout.DFLASH,
    "dflash-two-way": HeadLayout.DFLASH,
    "dflash-deepspec": HeadLayout.DEEPSPEC,
    "dspark-deepspec": HeadLayout.DEEPSPEC,
    "dspark-specforge": HeadLayout.DSPARK_SPECFORGE,
    "dflash-speculators": HeadLayout.BLOCK_SPECULATORS,
    "dspark-speculators": HeadLayout.BLOCK_SPECULATORS,
}
VARIANTS = {
    "dspark-modelopt": HeadLayout.DSPARK_SPECFORGE,
    "dflash-torchspec": HeadLayout.DFLASH,
    "dflash-angelslim": HeadLayout.DFLASH,
    "dflash-deepspec-mrope": HeadLayout.DEEPSPEC,
}
QUICK = [*LAYOUTS, *BLOCKS, "dspark-modelopt"]
LAYOUTS |= BLOCKS | VARIANTS


@pytest.fixture(scope="module")
def verifier():
    return Checkpoint.open(HEADS / "verifier").load()


def error(verifier, folder, overrides=None):
    """Return the largest difference from the makers' logits, over the largest of them."""
    expected = json.loads((folder / "expected.json").read_text())
    drafter = DrafterCheckpoint(folder, verifier.config, overrides=overrides).load(verifier)
    ids, wanted = np.array([expected["ids"]]), np.array(expected["logits"])
    logits = draft_logits(Models(verifier, drafter), ids, expected["prompt_length"], capacity=48)
    assert np.isneginf(np.delete(logits, expected["kept"], axis=1)).all()
    return np.abs(logits[: len(wanted), expected["kept"]] - wanted).max() / np.abs(wanted).max()


@pytest.mark.parametrize("name", tiered(LAYOUTS, quick=QUICK, slow=list(VARIANTS)))
def test_logits_match_at_depths_1_to_3(verifier, name):
    assert DrafterCheckpoint(HEADS / name, verifier.config).layout is LAYOUTS[name]
    assert error(verifier, HEADS / name) < 2e-5


@pytest.mark.oracle
def test_the_original_eagle3_layout_is_specforges_in_a_pickle(verifier, tmp_path):
    import torch
    from safetensors.torch import load_file

    head = shutil.copytree(HEADS / "specforge-mrope", tmp_path / "head")
    torch.save(load_file(head / "model.safetensors"), head / "pytorch_model.bin")
    (head / "model.safetensors").unlink()
    tiny.edit_config(head, architectures=["LlamaForCausalLM"], rope_parameters=None, rope_theta=100)
    assert error(verifier, head) < 2e-5


def test_older_names_of_the_feature_norms_read(verifier, tmp_path):
    def rename(tensors):
        for index, name in enumerate(["low", "mid", "high"]):
            tensors[f"aux_norm_{name}.weight"] = tensors.pop(f"fc_norm.{index}.weight")

    head = shutil.copytree(HEADS / "specforge-narrow", tmp_path / "head")
    tiny.edit_tensors(head, rename)
    tiny.edit_config(head, fc_norm=None, use_aux_norm=True)
    assert error(verifier, head) < 2e-5


def test_overrides_undo_a_spoiled_config(verifier, tmp_path):
    head = shutil.copytree(HEADS / "specforge", tmp_path / "head")
    rope = json.loads((head / "config.json").read_text())["rope_parameters"]
    flags = ("norm_before_residual", "norm_output")
    spoiled = {"eagle_config": None, "rope_parameters": {"rope_type": "linear", "factor": 2}}
    tiny.edit_config(head, **spoiled, **dict.fromkeys(flags, True))
    assert error(verifier, head) > 0.1
    right = {TAPS: [2, 3, 7], "rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    assert error(verifier, head, right | dict.fromkeys(flags, False)) < 2e-5


@pytest.mark.parametrize("name", ["dflash-sliding", "dspark-speculators"])
def test_each_of_a_block_heads_two_silent_mistakes_shows(verifier, name):
    config = DrafterCheckpoint(HEADS / name, verifier.config).config
    shifted = {BLOCK_TAPS: [tap - 1 for tap in config.taps]}
    assert error(verifier, HEADS / name, shifted) > 0.02
    assert error(verifier, HEADS / name, {FROM_ANCHOR: not config.block.from_anchor}) > 0.02


@pytest.mark.parametrize("name", tiered(BLOCKS | VARIANTS, BLOCKS, ["dspark-modelopt"]))
def test_the_pass_that_trains_and_diagnoses_a_block_head_matches_too(verifier, name):
    expected = json.loads((HEADS / name / "expected.json").read_text())
    drafter = DrafterCheckpoint(HEADS / name, verifier.config).load(verifier)
    ids, slot = np.array([expected["ids"]]), expected["prompt_length"] - 2

    @jax.jit
    def predictions(models):
        states = every_state(models, ids[:, :-1])[:, :, list(drafter.taps)]
        examples = Examples(states, ids[:, 1:], np.ones_like(ids[:, 1:]), ids[:, 1:] >= 0)
        head, borrowed = models.drafter.head, Borrowed.of(models.drafter, verifier.norm)
        return [
            (x.logits(head, borrowed), x.confidence) for x in unroll(head, borrowed, examples, 3)
        ]

    logits, confidence = zip(*predictions(Models(verifier, drafter)), strict=True)
    np.testing.assert_allclose([x[0, slot] for x in logits], expected["logits"], atol=2e-4)
    if name.startswith("dspark"):
        np.testing.assert_allclose(
            [x[0, slot] for x in confidence], expected["confidence"], atol=2e-4
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_target_layers": 36}, "another model, of 36 layers"),
        ({"architectures": ["DFlareDraftModel"]}, "DFlareDraftModel.* is unknown"),
        ({"dflash_config": {}}, "mask_token_id must be"),
        ({"target_num_hidden_layers": 36}, "another model, of 36 layers"),
        ({"dflash_config": {"use_swa": True, "mask_token_id": 1}}, "With use_swa, swa_window_size"),
        ({"dflash_config": {"causal": "false"}}, "causal must be true or false"),
        ({"dflash_config": {"attention_sink_bias": True}}, "attention_sink_bias = True is not"),
        ({"dflash_config": {"attention_value_scale": 0.6}}, "attention_value_scale = 0.6 is not"),
        ({"logit_scale": 0.5}, "logit_scale = 0.5 is not"),
    ],
)
def test_a_block_head_that_cannot_be_read_rightly_is_refused(verifier, tmp_path, changes, message):
    tiny.edit_config(head := shutil.copytree(HEADS / "dflash", tmp_path / "head"), **changes)
    with pytest.raises(JspecError, match=message):
        DrafterCheckpoint(head, verifier.config)


def test_a_block_head_turns_all_its_channels_whatever_its_config_copied(verifier, tmp_path):
    head = shutil.copytree(HEADS / "dflash", tmp_path / "head")
    tiny.edit_config(head, partial_rotary_factor=0.5)
    assert error(verifier, head) < 2e-5


def respelled(tmp_path, name, inner=(), **changes):
    """Return a copy of a head, with other keys in its config and in `dflash_config`."""
    head = shutil.copytree(HEADS / name, tmp_path / "head")
    before = json.loads((head / "config.json").read_text()).get("dflash_config")
    tiny.edit_config(head, **changes, dflash_config=before and before | dict(inner))
    return head


@pytest.mark.parametrize(
    ("name", "inner", "changes"),
    [
        ("dflash-two-way", {"causal": False}, {"is_causal": None}),
        ("dflash-two-way", {"causal": True}, {}),  # `is_causal` wins.
        ("dflash-sliding", {"swa_window_size": 3, "use_swa": True}, {"sliding_window": None}),
        ("dspark-modelopt", {"swa_window_size": None, "causal": None}, {"layer_types": None}),
        ("dspark-modelopt", {}, {"sliding_window": 100}),
        ("dflash", {}, {"is_neox_style": True, "logit_scale": 1.0, "num_target_layers": None}),
        ("dflash-angelslim", {}, {"num_target_layers": 3, "target_layer_ids": None}),
        ("dspark-deepspec", {}, {"architectures": ["DFlashDraftModel"], "model_type": "dflash"}),
        ("dspark-deepspec", {}, {"dspark_bonus_anchor": False}),
    ],
)
def test_other_spellings_of_a_config_mean_the_same(verifier, tmp_path, name, inner, changes):
    head = respelled(tmp_path, name, inner, **changes)
    ours, theirs = (DrafterCheckpoint(x, verifier.config).config for x in (head, HEADS / name))
    assert ours == theirs


@pytest.mark.parametrize(
    ("name", "inner", "changes", "causal", "from_anchor"),
    [
        ("dspark-speculators", {}, {FROM_ANCHOR: None}, (True, False), False),
        ("dspark-deepspec", {}, {"dspark_bonus_anchor": True}, (False, False), False),
        ("dspark-modelopt", {"shift_label": False, "causal": True}, {}, (True, True), False),
        ("dflash", {"shift_label": True}, {}, (False, False), True),
    ],
)
def test_the_keys_that_shape_a_block(verifier, tmp_path, name, inner, changes, causal, from_anchor):
    head = respelled(tmp_path, name, inner, **changes)
    block = DrafterCheckpoint(head, verifier.config).config.block
    assert (block.causal, block.from_anchor) == (causal, from_anchor)


@pytest.mark.parametrize("name", tiered(["dflash", "specforge"], ["dflash"], ["specforge"]))
def test_rope_that_pairs_neighbouring_channels(verifier, tmp_path, name):
    """Channels `i` and `i + D/2` of the makers' head are moved to `2i` and `2i + 1`."""
    order = np.arange(12).reshape(2, 6).T.ravel()

    def interleave(tensors):
        for key, x in tensors.items():
            if re.search(r"[qk]_(proj|norm)", key):
                tensors[key] = x.reshape(-1, 12, *x.shape[1:])[:, order].reshape(x.shape).copy()

    head = respelled(tmp_path, name, is_neox_style=False)
    tiny.edit_tensors(head, interleave)
    assert error(verifier, head) < 2e-5


def test_a_mask_embedding_beside_the_head_is_not_skipped(verifier, tmp_path):
    head = respelled(tmp_path, "dflash")
    (head / "mask_embedding.pt").touch()
    with pytest.raises(JspecError, match=r"own mask_embedding\.pt is not supported"):
        DrafterCheckpoint(head, verifier.config)

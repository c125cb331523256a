"""A checkpoint either loads as it was meant, or is refused by name."""

import numpy as np
import pytest

from jspec import LLM, JspecError
from jspec.checkpoints.config import rope_frequencies
from jspec.checkpoints.verifier import Checkpoint
from tests import tiny


def test_flat_and_nested_rotary_settings_agree():
    flat = {"rope_theta": 100.0, "rope_scaling": {"type": "linear", "factor": 2.0}}
    nested = {"rope_parameters": {"rope_theta": 100.0, "rope_type": "linear", "factor": 2.0}}
    assert rope_frequencies(flat, 4) == rope_frequencies(nested, 4) == pytest.approx((0.5, 0.05))


def test_end_tokens_come_from_the_generation_config(model_copy):
    tiny.write_json(model_copy / "generation_config.json", {"eos_token_id": [5, 9]})
    assert Checkpoint.open(model_copy).end_token_ids == {5, 9}


def test_a_config_with_a_byte_order_mark_reads(model_copy):
    path = model_copy / "config.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    assert Checkpoint.open(model_copy).config.hidden_size == tiny.HIDDEN


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "spiral"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "fp8"}}, "Quantized"),
        ({"hidden_size": None}, "hidden_size"),
        ({"intermediate_size": 64}, "gate_proj.weight .* shape"),
        ({"num_hidden_layers": 4}, "lacks the tensor model.layers.3"),
        ({"num_hidden_layers": 2}, "does not explain, such as model.layers.2"),
    ],
)
def test_a_model_that_does_not_fit_its_config_is_refused(model_copy, changes, message):
    tiny.edit_config(model_copy, **changes)
    with pytest.raises(JspecError, match=message):
        LLM(model_copy)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_cut_or_missing_file_is_named(model_copy, name):
    path = model_copy / name
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(JspecError, match=f"Could not read .*{path.stem}"):
        LLM(model_copy)
    path.unlink()
    with pytest.raises(JspecError, match=f"has no {name}"):
        LLM(model_copy)


@pytest.fixture
def head(tmp_path):
    return tiny.write_head(tmp_path / "head", range(0, tiny.VOCAB, 2))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eagle_aux_hidden_state_layer_ids": [0, 1, 4]}, "tapped layer .* 0 to 3"),
        ({"eagle_aux_hidden_state_layer_ids": [0, 1]}, "fc.weight .* shape"),
        ({"fc_norm": True}, "lacks the tensor fc_norm.0"),
        ({"target_hidden_size": 64}, "width 64"),
        ({"speculators_model_type": None}, "speculators layout"),
        ({"jspec_format_version": 2}, "upgrade"),
        ({"quantization_config": {"quant_method": "fp8"}}, "Quantized"),
        ({"transformer_layer_config": tiny.llama_config(rope_scaling={"type": "x"})}, "RoPE"),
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
        (lambda t: t.update(t2d=~t["t2d"]), "different tokens"),
        (lambda t: t.pop("layers.0.hidden_norm.weight"), "lacks the tensor layers.0.hidden_norm"),
        (lambda t: t.update({"fc.bias": np.zeros(3)}), "fc.bias"),
    ],
)
def test_miswired_head_tensors_are_refused(model, head, change, message):
    tiny.edit_tensors(head, change)
    with pytest.raises(JspecError, match=message):
        LLM(model, drafter=head)

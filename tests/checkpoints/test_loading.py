"""A checkpoint either loads as it was meant, or is refused by name."""

import copy

import pytest

from jspec import LLM, JspecError, SamplingParams
from jspec.api.llm import engine_of
from jspec.families import FAMILIES, model_config
from jspec.families.checkpoint import Checkpoint
from jspec.families.common.rope import ORIGINAL_LENGTH, read_rope
from tests import tiny
from tests.checkpoints.test_weight_files import hub  # noqa: F401


def test_flat_and_nested_rotary_settings_agree():
    flat = {"rope_theta": 100.0, "rope_scaling": {"type": "linear", "factor": 2.0}}
    nested = {"rope_parameters": {"rope_theta": 100.0, "rope_type": "linear", "factor": 2.0}}
    assert read_rope(flat, 4, 64) == read_rope(nested, 4, 64)
    assert read_rope(flat, 4, 64)[0].frequencies == pytest.approx((0.5, 0.05))


SAVED = {"rope_type": "default", "rope_theta": 100.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize("kind", ["yarn", "linear"])
@pytest.mark.parametrize("key", ["type", "rope_type"])
def test_every_spelling_of_a_scaling_applies_keeps_the_base_and_lengthens_the_context(kind, key):
    typed = {key: kind, "factor": 4.0}
    expected = model_config(
        tiny.llama_config(rope_parameters=SAVED | {"rope_type": kind, "factor": 4})
    )
    assert expected.max_positions == 4096
    unscaled = model_config(tiny.llama_config(rope_parameters=SAVED))
    assert expected.attention.rope.frequencies[-1] < unscaled.attention.rope.frequencies[-1]
    for written in [
        {"rope_theta": 100, "rope_scaling": typed},
        {"rope_theta": 100, "rope_parameters": typed | {"rope_theta": None}},
        {"rope_parameters": SAVED, "rope_scaling": typed},
        {"rope_parameters": SAVED, "rope_scaling": typed | {key: kind.upper()}},
        {"rope_parameters": SAVED | typed, "rope_scaling": None},
        {"rope_parameters": SAVED | typed, "rope_scaling": {"type": "default"}},
        {"rope_parameters": SAVED | LLAMA3 | {ORIGINAL_LENGTH: 64}, "rope_scaling": typed},
        {"rope_parameters": {"full_attention": SAVED | typed}},
        {"text_config": tiny.llama_config(rope_parameters=SAVED), "rope_scaling": typed},
    ]:
        assert model_config(tiny.llama_config(**written)) == expected, written


@pytest.mark.oracle
def test_dynamic_rope_is_scaled_only_for_a_longer_context(model_copy):
    from transformers import AutoConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    tiny.edit_config(model_copy, rope_scaling={"type": "dynamic", "factor": 2.0})
    for asked, allowed in ((None, 1024), (1024, 1024), (1500, 2048)):
        theirs = ROPE_INIT_FUNCTIONS["dynamic"](
            AutoConfig.from_pretrained(model_copy), seq_len=asked or 1024
        )
        config = engine_of(LLM(model_copy, max_model_len=asked)).setup.checkpoint.config
        assert config.max_positions == allowed
        assert config.attention.rope.frequencies == pytest.approx(theirs[0].tolist())


def test_keys_that_only_vllm_reads():
    yarn = {"type": "yarn", "factor": 4.0, "extrapolation_factor": 1.0}
    plain, scaled = (
        read_rope({"rope_scaling": yarn | x}, 4, 64)[0] for x in ({}, {"attn_factor": 0.5})
    )
    assert scaled.scale == plain.scale / 2
    chunks = {"chunk_size": 512, "local_size": 12}
    assert model_config(tiny.llama_config(dual_chunk_attention_config=chunks)).max_positions == 500


def test_only_a_call_without_params_follows_the_generation_config(model_copy):
    tiny.write_json(
        model_copy / "generation_config.json", {"top_k": 1.0, "top_p": None, "num_beams": 4}
    )
    with pytest.warns(UserWarning, match="sets num_beams, which jspec does not apply"):
        llm = LLM(model_copy, drafter=None, max_num_seqs=4)
    assert "top_k 1" in repr(llm)
    greedy, free = (
        llm.generate("a", SamplingParams(**x))[0] for x in ({"temperature": 0}, {"seed": 0})
    )
    assert llm.generate("a")[0].token_ids == greedy.token_ids != free.token_ids
    tiny.write_json(model_copy / "generation_config.json", {"do_sample": False, "temperature": 2})
    assert Checkpoint.open(model_copy).sampling == {"temperature": 0}
    tiny.write_json(model_copy / "generation_config.json", {"top_p": 2})
    (model_copy / "model.safetensors").unlink()
    with pytest.raises(JspecError, match=r"generation_config\.json: top_p must be"):
        LLM(model_copy)


def test_gguf_is_refused_with_what_is_read(hub, model, tmp_path):  # noqa: F811
    hub |= {"a/b-GGUF": tmp_path, "a/both-gguf": model}
    assert Checkpoint.open("a/both-gguf").config.hidden_size == tiny.HIDDEN
    (tmp_path / "a.Q4_0.GGUF").touch()
    (tmp_path / "b.gguf").touch()
    for name in (tmp_path, tmp_path / "a.Q4_0.GGUF", "a/b-GGUF", "a/b-GGUF:Q4_0", "a/b/c.gguf"):
        with pytest.raises(JspecError, match=r"does not read GGUF.* safetensors"):
            LLM(name)


@pytest.mark.oracle
@pytest.mark.parametrize("family", FAMILIES)
def test_absent_keys_mean_what_they_do_in_transformers(family):
    from transformers import AutoConfig

    sizes = {"vocab_size": 9, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 30}
    sizes |= {"num_attention_heads": 32, "use_sliding_window": True}
    if family == "qwen2_5_vl":  # Its default sections need heads of 128 channels.
        sizes = {"text_config": sizes | {"hidden_size": 4096}}
    elif f"{family}_text" in FAMILIES or family in ("idefics3", "qwen3_vl", "qwen3_vl_moe"):
        sizes = {"text_config": sizes}
    whole = AutoConfig.for_model(family, **copy.deepcopy(sizes)).to_dict()
    assert model_config({"model_type": family, **sizes}) == model_config(whole)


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
        ({"model_type": "gpt2"}, "config.json: The architecture .*gpt2"),
        ({"model_type": "qwen2"}, "lacks the tensor model.layers.0.self_attn.q_proj.bias"),
        ({"model_type": "qwen3", "head_dim": 8}, "lacks the tensor .*q_norm"),
        ({"model_type": "mistral", "layer_types": ["full_attention"]}, "must list 3 layers"),
        ({"model_type": "mistral", "layer_types": ["linear_attention"] * 3}, "linear_attention"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "spiral"),
        ({"rope_scaling": {"factor": 2}}, "no type of scaling"),
        ({"rope_scaling": {"type": "yarn", "facter": 2}}, "'facter' is not supported"),
        ({"rope_scaling": {"type": "yarn", "rope_type": "linear"}}, "two types"),
        ({"logit_scale": 0.5}, "logit_scale"),
        ({"is_causal": False}, "Bidirectional"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "no LM head"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"draft_vocab_size": 100}, "pass it as the drafter"),
        ({"hidden_size": None}, "hidden_size"),
        ({"intermediate_size": 64}, "gate_proj.weight in .*model.safetensors has shape"),
        ({"num_hidden_layers": 4}, "model.safetensors lacks the tensor model.layers.3"),
        ({"num_hidden_layers": 2}, "not explain .* model.layers.2.* in .*model.safetensors"),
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

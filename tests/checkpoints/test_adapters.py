"""LoRA adapters that peft wrote, against its unmerged model. Tiny random weights."""

import shutil

import jax
import numpy as np
import pytest
from huggingface_hub import errors

from jspec import LLM, JspecError, SamplingParams
from jspec.api.llm import engine_of
from jspec.families.checkpoint import Checkpoint
from jspec.text.prompts import PromptReader
from tests import tiny
from tests.checkpoints.test_weight_files import downloaded, hub  # noqa: F401
from tests.families.configs import save_with_transformers
from tests.helpers import model_logits, tiered, transformers_model

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore::UserWarning:peft")]
IDS = np.arange(3, 15)[None]
QUERIES = {"target_modules": ["q_proj"]}
PATTERNS = {"rank_pattern": {r"1\.mlp\.up_proj": 2}, "alpha_pattern": {"v_proj": 3, "proj": 99}}
CASES = {
    "all": (
        "biases",
        {"target_modules": "all-linear", "bias": "all", "use_rslora": True} | PATTERNS,
    ),
    "dora": ("qwen2", {"target_modules": "all-linear", "use_dora": True, "lora_alpha": 20}),
    "tied embedding": ("qwen3", {"target_modules": ["embed_tokens"], "modules_to_save": ["norm"]}),
    "tied head": ("qwen3", {"target_modules": ["lm_head"]}),
    "both tied": ("qwen3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved head": ("qwen3", QUERIES | {"modules_to_save": ["lm_head"]}),
    "saved embedding": ("qwen3", QUERIES | {"modules_to_save": ["embed_tokens"]}),
    "grown": ("qwen2", QUERIES | {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "grown and tied": ("qwen3", QUERIES),
    "grown with a saved head": ("qwen3", QUERIES | {"modules_to_save": ["lm_head"]}),
    "grown with a saved embedding": ("qwen3", QUERIES | {"modules_to_save": ["embed_tokens"]}),
    "pickled": ("qwen2", QUERIES),
}


def write_adapter(base, folder, settings=QUERIES, vocab=None, pickled=False):
    """Return the logits of peft's model."""
    import peft
    import torch

    torch.manual_seed(0)
    model = transformers_model(base)
    if vocab:
        model.resize_token_embeddings(vocab, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **settings))
    with torch.no_grad():
        for weight in (x for x in model.parameters() if x.requires_grad):
            weight += 0.1 * torch.randn_like(weight)
        model.save_pretrained(folder, safe_serialization=not pickled)
        return model.eval()(torch.tensor(IDS)).logits


def logits(name, **options):
    return model_logits(Checkpoint.open(name, **options).load(), IDS)


@pytest.mark.parametrize("case", tiered(CASES, quick=["all"], slow=CASES))
def test_merged_logits_are_pefts_alone_and_beside_the_weights(tmp_path, case):
    family, settings = CASES[case]
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    save_with_transformers(base, family)
    vocab = tiny.VOCAB + 4 if "grown" in case else None
    expected = write_adapter(base, adapter, settings, vocab, pickled=case == "pickled")
    assert np.abs(logits(base) - expected[..., : tiny.VOCAB].numpy()).max() > 0.01
    np.testing.assert_allclose(logits(adapter), expected, atol=2e-4)
    shutil.copytree(adapter, base, dirs_exist_ok=True)
    tiny.edit_config(base, "adapter_config.json", base_model_name_or_path="./absent")
    np.testing.assert_allclose(logits(base), expected, atol=2e-4)


@pytest.fixture
def adapter(model_copy, tmp_path):
    write_adapter(model_copy, tmp_path / "adapter")
    return tmp_path / "adapter"


def test_an_adapter_on_the_hub_names_its_base_and_brings_its_own_settings(hub, model, tmp_path):  # noqa: F811
    expected = write_adapter(model, adapter := tmp_path / "adapter")
    tiny.edit_config(adapter, "adapter_config.json", base_model_name_or_path="a/base")
    tiny.write_json(adapter / "generation_config.json", {"temperature": 0.0})
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    hub |= {"a/base": model, "a/adapter": adapter}
    llm = LLM("a/adapter", drafter=None, max_num_seqs=4)
    assert "a/adapter" in repr(llm) and "LoRA" in repr(llm)
    assert llm.generate(IDS[0])[0].token_ids[0] == expected[0, -1].argmax()
    (result,) = llm.chat([{"role": "user", "content": "a"}], SamplingParams(max_tokens=1))
    assert llm.tokenizer.decode(result.prompt_token_ids) == "a!"

    shutil.copy(model / "config.json", adapter)  # Trainers often leave a copy, with no weights.
    tiny.write_tokenizer(adapter)
    tiny.add_tokens(adapter, special=["<new>"])
    np.testing.assert_allclose(logits("a/adapter"), expected, atol=2e-4)
    assert PromptReader(Checkpoint.open("a/adapter")).text("<new>").ids == [258]


def test_weights_beside_an_adapter_on_the_hub_are_only_the_last_resort(hub, model, tmp_path):  # noqa: F811
    expected = write_adapter(model, adapter := tmp_path / "adapter")
    notes = {"unsloth_training_method": "lora", "base_model_name_or_path": "a/base"}
    tiny.edit_config(adapter, "adapter_config.json", **notes)
    hub |= {"a/base": model, "a/merged": tiny.write_model(adapter, seed=1)}
    np.testing.assert_allclose(logits("a/merged"), expected, atol=2e-4)
    assert not list(tmp_path.glob("cache/a/merged/*/model.safetensors"))
    hub |= {"a/base": errors.RepositoryNotFoundError, "a/plain": tiny.write_model(adapter)}
    with pytest.warns(UserWarning, match="Taking the weights beside the adapter"):
        np.testing.assert_allclose(logits("a/plain"), expected, atol=2e-4)


def test_an_adapters_own_configs_add_to_its_bases(adapter, model_copy):
    scaled = tiny.llama_config(rope_scaling={"type": "linear", "factor": 4})
    tiny.write_json(adapter / "config.json", scaled)
    tiny.write_json(adapter / "generation_config.json", {"temperature": 0.5})
    tiny.write_json(model_copy / "generation_config.json", {"eos_token_id": [5, 9]})
    checkpoint = Checkpoint.open(adapter)
    assert (checkpoint.config.max_positions, checkpoint.end_token_ids) == (4096, {5, 9})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type must be one of LORA, not 'IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"alora_invocation_tokens": [1]}, "with alora_invocation_tokens"),
        ({"a_later_variant": True}, "with a_later_variant"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path in .*adapter_config.json"),
        ({"rank_pattern": {"(?i)q_proj": 4}}, "is not a pattern"),
        ({"r": 5}, r"lora_B.weight in .* has shape \(32, 4\)"),
        ({"use_dora": True}, "lacks the tensor .*lora_magnitude_vector"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(adapter, changes, message):
    tiny.edit_config(adapter, "adapter_config.json", **changes)
    with pytest.raises(JspecError, match=message):
        logits(adapter)


def test_a_draft_model_may_be_an_adapter_too(adapter):
    models = engine_of(LLM(adapter, drafter=adapter)).models
    jax.tree.map(np.testing.assert_array_equal, models.verifier.layers, models.drafter.model.layers)


def test_a_tensor_that_matches_nothing_is_an_error(adapter, model_copy):
    tiny.edit_config(model_copy, num_hidden_layers=2)
    tiny.edit_tensors(model_copy, lambda x: [x.pop(name) for name in list(x) if ".2." in name])
    with pytest.raises(
        JspecError, match=r"layers\.2\.self_attn\.q_proj\.lora_A.* matches no tensor"
    ):
        logits(adapter)


def test_a_quantized_base_is_refused_before_any_download(hub, adapter, model_copy, tmp_path):  # noqa: F811
    tiny.edit_config(model_copy, quantization_config={"quant_method": "bitsandbytes"})
    tiny.edit_config(adapter, "adapter_config.json", base_model_name_or_path="a/base")
    hub |= {"a/base": model_copy, "a/adapter": adapter}
    with pytest.raises(JspecError, match=r"base is quantized .* cannot take a merge"):
        LLM("a/adapter")
    assert not downloaded(tmp_path)

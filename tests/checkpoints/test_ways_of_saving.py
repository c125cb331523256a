"""However transformers or safetensors saved a model, jspec loads what transformers does."""

import copy
import json
import shutil

import jax
import numpy as np
import pytest

from jspec import LLM, JspecError, functional
from jspec.families.checkpoint import Checkpoint
from tests import tiny, tiny_vision
from tests.families.configs import CONFIGS
from tests.helpers import model_logits, tiered

pytestmark = pytest.mark.oracle
NAMES = ["llama 3", "mistral", "qwen2", "qwen3", "qwen3 experts", "minimax", "vision"]


def new_model(family, tied):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    if family == "vision":
        model = tiny_vision.new_model()
        model.config.tie_word_embeddings = tied
        model.tie_weights()
        return model
    torch.manual_seed(0)
    sizes = tiny.llama_config(**copy.deepcopy(CONFIGS[family]) | {"tie_word_embeddings": tied})
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**sizes)).requires_grad_(False)
    for weight in model.parameters():
        weight += 0.2 * torch.randn_like(weight)
    return model


def save_in_every_way(model, root):
    import torch
    from safetensors.torch import save_file, save_model

    state = {name: x.clone() for name, x in model.state_dict().items()}
    value_head = {"v_head.summary.weight": torch.ones(1, tiny.HIDDEN)}
    ways = {
        "save_pretrained": model.save_pretrained,
        "sharded": lambda x: model.save_pretrained(x, max_shard_size="20KB"),
        "as in memory": lambda x: model.save_pretrained(x, save_original_format=False),
        "as in memory, sharded": lambda x: model.save_pretrained(
            x, save_original_format=False, max_shard_size="20KB"
        ),
        "save_model": lambda x: save_model(model, x / "model.safetensors"),
        "save_file": lambda x: save_file(state, x / "model.safetensors"),
        "with a value head": lambda x: save_file(state | value_head, x / "model.safetensors"),
        "under another name": lambda x: save_file(state, x / "own.safetensors"),
        "in a wrapper": lambda x: save_model(
            torch.nn.ModuleDict({"model": model}), x / "model.safetensors"
        ),
        "torch.save": lambda x: torch.save(model.state_dict(), x / "pytorch_model.bin"),
    }
    if model.config.tie_word_embeddings:
        ways["base model"] = model.model.save_pretrained
        ways["base model, as in memory"] = lambda x: model.model.save_pretrained(
            x, save_original_format=False
        )
    if hasattr(model.model, "visual"):
        del ways["in a wrapper"]  # transformers does not load that either.
    for name, save in ways.items():
        model.config.save_pretrained(root / name)
        save(root / name)
    tiny.edit_config(root / "under another name", transformers_weights="own.safetensors")
    return {name: root / name for name in ways}


def weights(decoder):
    parts = (decoder.embedding, decoder.lm_head, decoder.layers, decoder.norm, decoder.vision)
    return jax.tree.leaves(parts)


CASES = [(family, tied) for family in NAMES for tied in (True, False)]


@pytest.mark.parametrize(
    ("family", "tied"),
    tiered(CASES, quick=[("qwen3 experts", True), ("minimax", False)], slow=CASES),
)
def test_every_way_of_saving_gives_transformers_logits(tmp_path, family, tied):
    import torch

    model, ids = new_model(family, tied), np.arange(3, 15)[None]
    folders = save_in_every_way(model, tmp_path)
    expected, first = model(torch.tensor(ids)).logits.detach(), None
    for way, folder in folders.items():
        theirs = type(model).from_pretrained(folder)(torch.tensor(ids)).logits.detach()
        np.testing.assert_allclose(theirs, expected, atol=1e-5, err_msg=way)
        decoder = Checkpoint.open(folder).load()
        first = first or decoder
        for ours, usual in zip(weights(decoder), weights(first), strict=True):
            np.testing.assert_array_equal(ours, usual, err_msg=way)
    np.testing.assert_allclose(model_logits(first, ids), expected, atol=1e-4)


@pytest.mark.parametrize("stored", ["bfloat16", "float16", "float32"])
def test_without_a_dtype_in_the_config_the_weights_decide(tmp_path, stored):
    import torch

    new_model("minimax", False).to(getattr(torch, stored)).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["dtype"]
    tiny.write_json(tmp_path / "config.json", config)
    assert Checkpoint.open(tmp_path).dtype == ("float32" if stored == "float32" else "bfloat16")
    assert Checkpoint.open(tmp_path, "float32").dtype == "float32"


def test_fused_fp8_experts_equal_separate_ones(tmp_path):
    import torch
    from safetensors.torch import load_file, save_file

    new_model("qwen3 experts", False).save_pretrained(apart := tmp_path / "apart")
    tiny.edit_config(
        apart, quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]}
    )
    tensors = load_file(apart / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        tensors[f"{name}_scale_inv"] = torch.rand([size // 8 for size in tensors[name].shape])
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
    save_file(tensors, apart / "model.safetensors")
    for layer in (f"model.layers.{i}.mlp.experts" for i in (0, 2)):
        for kinds, end in [(x, end) for x in ("gate_up", "down") for end in ("", "_scale_inv")]:
            names = [
                [f"{layer}.{i}.{x}_proj.weight{end}" for x in kinds.split("_")] for i in range(8)
            ]
            stack = torch.stack([torch.cat([tensors.pop(name) for name in own]) for own in names])
            tensors[f"{layer}.{kinds}_proj{end}"] = stack
    save_file(tensors, shutil.copytree(apart, tmp_path / "fused") / "model.safetensors")
    separate, fused = (Checkpoint.open(tmp_path / name).load() for name in ("apart", "fused"))
    assert all(map(np.array_equal, weights(separate), weights(fused)))
    assert Checkpoint.open(apart).scheme.label == "FP8"


def test_new_weights_may_be_fused_or_hold_one_of_two_tied_tensors(tmp_path):
    model = new_model("qwen3 experts", True)
    model.save_pretrained(tmp_path)
    tiny.write_tokenizer(tmp_path)
    old = functional.get_weights(LLM(tmp_path, drafter=None))
    arrays = {name: x.numpy() for name, x in model.state_dict().items() if "embed" not in name}
    new = functional.update_weights(old, arrays)
    assert all(map(np.array_equal, jax.tree.leaves(old), jax.tree.leaves(new)))


def test_an_untied_model_with_only_an_lm_head_is_still_refused(model_copy):
    tiny.edit_tensors(model_copy, lambda tensors: tensors.pop("model.embed_tokens.weight"))
    with pytest.raises(JspecError, match=r"lacks the tensor model\.embed_tokens"):
        LLM(model_copy)

"""Gemma 4's assistant, and its multimodal checkpoints, on tiny random weights."""

import copy
import shutil

import numpy as np
import pytest

from jspec import LLM, JspecError, SamplingParams, functional
from jspec.api.llm import engine_of
from jspec.drafters.formats.assistant import POSITION
from jspec.loading import head_trials
from tests import tiny
from tests.checkpoints.test_adapters import write_adapter
from tests.families.configs import GEMMA, save_with_transformers
from tests.helpers import (
    assert_same_weights,
    draft_logits,
    tiered,
    transformers_model,
    variant,
    with_tree,
)
from tests.sharded import compare
from tests.tiny_vision import chat, noise

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore:The drafter's first token")]
IDS = np.random.default_rng(0).integers(256, size=(1, 23))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_with_transformers(folder := tmp_path_factory.mktemp("gemma"), "gemma 4")
    tiny.write_tokenizer(folder)
    return folder


def write_assistant(folder, clustered=False, **changes):
    import torch
    from transformers import AutoConfig, Gemma4AssistantForCausalLM

    text = tiny.llama_config(**copy.deepcopy(GEMMA)) | {"hidden_size": 16, "num_hidden_layers": 2}
    text |= {
        "layer_types": ["sliding_attention", "full_attention"],
        "vocab_size_per_layer_input": 0,
    }
    keys = {"backbone_hidden_size": tiny.HIDDEN, "use_ordered_embeddings": clustered}
    keys |= {"num_centroids": 10, "centroid_intermediate_top_k": 4}
    torch.manual_seed(1)
    config = AutoConfig.for_model("gemma4_assistant", text_config=text | changes, **keys)
    model = Gemma4AssistantForCausalLM(config).requires_grad_(False).eval()
    for name, weight in model.state_dict().items():
        weight += (
            torch.randperm(tiny.VOCAB) - weight
            if "order" in name
            else 0.2 * torch.randn_like(weight)
        )
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("clustered", "offset", "kernels"),
    tiered(cases := [(True, 0, "cpu"), (False, -1, "xla")], quick=cases[:1], slow=cases[1:]),
)
def test_each_step_of_a_draft_is_a_pass_of_transformers(
    folder, tmp_path, clustered, offset, kernels
):
    import torch

    assistant = write_assistant(tmp_path, clustered)
    llm = LLM(folder, drafter=tmp_path, drafter_overrides={POSITION: offset}, kernels=kernels)
    ours = draft_logits(engine_of(llm).models, IDS, 21)

    model, ids = transformers_model(folder).model, torch.tensor(IDS)
    output = model(ids[:, :20], return_shared_kv_states=True, use_cache=False)
    state = output.last_hidden_state[:, -1:]
    for step, own in enumerate(ours):
        inputs = torch.cat([model.embed_tokens(ids[:, 20 + step, None]), state], -1)
        theirs = assistant(
            inputs_embeds=inputs,
            position_ids=torch.tensor([[20 + offset]]),
            shared_kv_states=output.shared_kv_states,
        )
        state, logits = theirs.last_hidden_state, theirs.logits[0, 0].numpy()
        scored = logits > logits.min() if clustered else np.full(tiny.VOCAB, True)
        assert (np.isfinite(own) == scored).all()
        np.testing.assert_allclose(own[scored], logits[scored], atol=2e-4)


@pytest.mark.slow
def test_a_load_measures_the_position_and_drafts_leave_the_text(folder, tmp_path, monkeypatch):
    write_assistant(tmp_path, clustered=True)
    overlaps, score = {}, head_trials.Search._score

    def noted(search, checkpoint):
        overlaps[checkpoint.config.position_offset] = (trial := score(search, checkpoint)).overlap
        return trial

    monkeypatch.setattr(head_trials.Search, "_score", noted)
    llm = LLM(folder, drafter=tmp_path, max_num_seqs=2, max_model_len=128)
    assert f"{POSITION} left as read by measuring now" in engine_of(llm).setup.description
    assert not np.allclose(overlaps[0], overlaps[-1])
    few = {"logit_bias": dict.fromkeys(range(64, 72), 20.0), "max_tokens": 60, "seed": 0}
    params = [
        SamplingParams(**few),
        SamplingParams(**few, structured_outputs={"regex": "[a-h]{9}, so [a-h]+"}),
    ]
    prompts = [IDS[0].tolist(), [5]]
    plain = variant(llm, plans=engine_of(llm).without_drafter().setup.plans).generate(
        prompts, params
    )
    for drafting in (with_tree(llm), variant(llm, plans=[engine_of(llm).plan])):
        ours = drafting.generate(prompts, params)
        assert [x.token_ids for x in ours] == [x.token_ids for x in plain]
        assert all(x.stats.num_accepted_tokens for x in ours)


@pytest.mark.sweep
def test_two_devices_draft_as_one_does(folder, tmp_path):
    write_assistant(tmp_path, clustered=True)
    options = {"model": folder, "drafter": tmp_path, "drafter_overrides": {POSITION: 0}}
    compare({"tensor_parallel_size": 2}, **options)


def test_an_assistant_serves_only_its_own_model(model, folder, tmp_path):
    write_assistant(tmp_path, global_head_dim=32)
    for verifier in (model, folder):
        with pytest.raises(JspecError, match="This assistant is for another model"):
            LLM(verifier, drafter=tmp_path)
    with pytest.raises(JspecError, match="pass it as the drafter"):
        LLM(tmp_path)


def test_a_multimodal_checkpoint_refuses_images_and_audio(tmp_path):
    save_with_transformers(tmp_path, "gemma 4 experts")
    tiny.write_tokenizer(tmp_path)
    llm = LLM(tmp_path, drafter=None)
    with pytest.raises(JspecError, match="reads no images, only text"):
        llm.chat(chat(noise(9, 9)))
    with pytest.raises(JspecError, match="Each content part"):
        llm.chat(chat({"type": "audio", "audio": "a.wav"}))


@pytest.mark.slow
def test_unread_tensors_are_taken_and_a_model_outlives_its_folder(folder, tmp_path):
    llm = LLM(shutil.copytree(folder, tmp_path / "gone"), drafter=None)
    last = engine_of(llm).models.verifier.config.num_layers - 1
    llm.update_weights(
        functional.get_arrays(llm) | {f"model.layers.{last}.self_attn.k_proj.weight": np.ones(1)}
    )
    shutil.rmtree(tmp_path / "gone")
    llm.save_pretrained(tmp_path / "saved")
    assert_same_weights(llm, LLM(tmp_path / "saved", drafter=None), atol=1e-6)


@pytest.mark.slow
def test_an_adapter_is_merged_into_the_saved_tower_too(tmp_path):
    save_with_transformers(base := tmp_path / "base", "gemma 4 experts")
    tiny.write_tokenizer(base)
    write_adapter(base, tmp_path / "lora", {"target_modules": r".*vision_tower.*q_proj\.linear"})
    LLM(tmp_path / "lora", drafter=None).save_pretrained(tmp_path / "saved")
    old, new = (transformers_model(x).state_dict() for x in (base, tmp_path / "saved"))
    (changed,) = [name for name in old if not np.allclose(old[name], new[name], atol=1e-5)]
    assert "vision_tower" in changed

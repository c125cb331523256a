"""The images of Qwen3-VL and Qwen3.5 against transformers, on tiny random weights."""

import numpy as np
import pytest

from jspec import LLM, SamplingParams
from jspec.api.llm import engine_of
from jspec.drafters.formats.checkpoint import DrafterCheckpoint
from jspec.families.checkpoint import Checkpoint
from jspec.loading import head_trials
from tests import tiny, tiny_hybrid, tiny_vision
from tests.families.configs import CONFIGS
from tests.helpers import after_rounds, model_logits, tiered
from tests.sharded import compare
from tests.tiny_vision import chat, noise, transformers_inputs

pytestmark = pytest.mark.oracle
PARAMS = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
BEFORE = "taps_before_deepstack"
MODELS = {name: CONFIGS[name] for name in ("qwen3-vl", "qwen3-vl experts")}
MODELS["qwen3.5"] = tiny_vision.qwen3("qwen3_5", **tiny_hybrid.COMMON)
del MODELS["qwen3.5"]["vision_config"]["deepstack_visual_indexes"]


@pytest.mark.parametrize(
    ("name", "kernels"),
    tiered(
        cases := [("qwen3-vl", "cpu"), ("qwen3-vl experts", "xla"), ("qwen3.5", "cpu")],
        quick=cases[:1],
        slow=cases[1:],
    ),
)
def test_ids_and_logprobs_match_transformers(tmp_path, name, kernels):
    import torch

    reference = tiny_vision.new_model(keys=MODELS[name]).requires_grad_(False)
    llm = LLM(tiny_vision.save(reference, tmp_path), num_draft_tokens=3, kernels=kernels)
    prompts = [("What is ", noise(40, 30), " to ", noise(17, 50), "?"), (noise(300, 200), "Hi")]
    for parts, ours in zip(prompts, llm.chat([chat(*x) for x in prompts], PARAMS), strict=True):
        options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
        inputs = transformers_inputs(tmp_path, *parts)
        output = reference.generate(**inputs, max_new_tokens=12, do_sample=False, **options)
        assert ours.prompt_token_ids + ours.token_ids == output.sequences[0].tolist()
        best = torch.cat(output.logits).log_softmax(-1).max(-1).values
        np.testing.assert_allclose([x.logprob for x in ours.logprobs], best, atol=2e-4)


def test_experts_load_transposed_as_they_were_published(tmp_path):
    import torch
    from safetensors.torch import save_file

    reference = tiny_vision.new_model(keys=MODELS["qwen3-vl experts"]).requires_grad_(False)
    tiny_vision.save(reference, tmp_path)
    ids = np.random.default_rng(0).integers(256, size=(1, 9))
    for turn in (lambda x: x, lambda x: x.mT):
        stored = {k: turn(x) if ".experts." in k else x for k, x in reference.state_dict().items()}
        save_file(
            {k: x.contiguous().clone() for k, x in stored.items()}, tmp_path / "model.safetensors"
        )
        ours = model_logits(Checkpoint.open(tmp_path).load(), ids)
        np.testing.assert_allclose(ours, reference(torch.tensor(ids)).logits, atol=1e-4)


@pytest.mark.slow
def test_a_head_gets_its_features_at_image_slots_in_either_reading(tmp_path):
    """transformers records a layer's output before the image's features are added to it."""
    import torch

    from tests.drafters.test_eagle3 import greedy_draft, reference_draft

    reference = tiny_vision.new_model(keys=MODELS["qwen3-vl"]).requires_grad_(False)
    folder = tiny_vision.save(reference, tmp_path / "model")
    head = tiny.write_head(tmp_path / "head", range(tiny.VOCAB))
    inputs = transformers_inputs(folder, *(parts := ("a", noise(48, 32), "b")))
    entering = []
    for layer in reference.model.language_model.layers:
        layer.register_forward_pre_hook(lambda _, given: entering.append(given[0].clone()))
    recorded = reference(**inputs, output_hidden_states=True).hidden_states
    drafts = []
    for before, hidden in ((True, recorded), (False, entering)):
        llm = LLM(folder, drafter=head, drafter_overrides={BEFORE: before})
        engine = engine_of(llm)
        request = engine.requests.build(engine.setup.reader.chat(chat(*parts)), PARAMS)
        state, tokens = after_rounds(llm, request, 0)
        with torch.no_grad():
            expected = reference_draft(reference, head, tokens, [x[:, :-1] for x in hidden])
        drafts.append(greedy_draft(engine.models, state).probs[0])
        np.testing.assert_allclose(drafts[-1], expected, rtol=2e-3, atol=1e-7)
    assert not np.allclose(*drafts, rtol=2e-2)


@pytest.mark.slow
def test_a_load_measures_both_readings_of_early_taps_on_pictures(tmp_path, monkeypatch):
    folder = tiny_vision.save(tiny_vision.new_model(keys=MODELS["qwen3-vl"]), tmp_path / "model")
    head = tiny.write_head(tmp_path / "head", range(tiny.VOCAB))
    overlaps, score = {}, head_trials.Search._score

    def noted(search, checkpoint):
        trial = score(search, checkpoint)
        overlaps.setdefault(checkpoint.config.taps_before_deepstack, trial.overlap)
        return trial

    monkeypatch.setattr(head_trials.Search, "_score", noted)
    assert BEFORE in engine_of(LLM(folder, drafter=head)).setup.description
    assert 0.05 < np.mean(overlaps[True] != overlaps[False]) < 0.9  # Only pictures differ.
    late = {"eagle_aux_hidden_state_layer_ids": [0, 0, 0]}
    assert (
        BEFORE
        not in DrafterCheckpoint(head, Checkpoint.open(folder).config, None, late).open_settings
    )


@pytest.mark.sweep
def test_images_reach_a_sharded_model(tmp_path):
    model = tiny_vision.save(tiny_vision.new_model(keys=MODELS["qwen3-vl"]), tmp_path / "model")
    noise(60, 40).save(path := tmp_path / "a.png")
    compare({"tensor_parallel_size": 2}, image=path, model=model, drafter="ngram")

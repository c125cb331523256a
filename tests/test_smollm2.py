"""The real model and its bundled head. The first run downloads 270 MB."""

import functools
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from oracles.reference import exact_law
from oracles.sampling import chi_square_p, sample_outputs

from jspec import LLM, SamplingParams
from jspec.api.llm import engine_of, llm_over
from jspec.api.outputs import total
from jspec.cli.main import run
from jspec.families.checkpoint import Checkpoint
from jspec.families.known_models import KNOWN_MODELS, SMOLLM2_135M
from jspec.tools.bench import BUILT_IN_PROMPTS
from tests import quantizers, quarot, tiny
from tests.helpers import (
    SMOLLM2,
    assert_bfloat16_logits,
    blinded,
    model_logits,
    tiered,
    transformers_model,
)

pytestmark = pytest.mark.optimised
CHATS = [prompt.messages for prompt in BUILT_IN_PROMPTS]
ACCEPTANCE_FLOOR = 1.7


@pytest.fixture(scope="module")
def in_float32():
    return functools.cache(lambda drafter: LLM(SMOLLM2, drafter=drafter, dtype="float32"))


@pytest.fixture(scope="module")
def reference():
    return transformers_model(SMOLLM2)


@pytest.fixture(scope="module")
def greedy_answers(reference):
    """Return (prompt ids, new ids, their logprobs, text) from transformers, for two chats."""
    from transformers import AutoTokenizer

    tokenizer, answers = AutoTokenizer.from_pretrained(SMOLLM2), []
    for chat in CHATS[1:3]:
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        output = reference.generate(
            **inputs, max_new_tokens=48, output_logits=True, return_dict_in_generate=True
        )
        prompt = inputs["input_ids"][0].tolist()
        ids = output.sequences[0, len(prompt) :].tolist()
        values = [float(x[0].log_softmax(-1)[i]) for x, i in zip(output.logits, ids, strict=True)]
        answers.append((prompt, ids, values, tokenizer.decode(ids, skip_special_tokens=True)))
    return answers


@pytest.mark.oracle
@pytest.mark.parametrize("drafter", tiered([None, "ngram", "bundled", "auto"], quick=["auto"]))
def test_greedy_output_equals_transformers(in_float32, greedy_answers, drafter):
    params = SamplingParams(temperature=0, max_tokens=48, logprobs=0)
    results = in_float32(drafter).chat(CHATS[1:3], params)
    for result, (prompt, ids, logprobs, text) in zip(results, greedy_answers, strict=True):
        assert (result.prompt_token_ids, result.token_ids, result.text) == (prompt, ids, text)
        np.testing.assert_allclose([x.logprob for x in result.logprobs], logprobs, atol=1e-3)
    assert drafter is None or total(x.stats for x in results).num_accepted_tokens > 0


@pytest.mark.oracle
@pytest.mark.slow
def test_bfloat16_logits_match_transformers(greedy_answers):
    (prompt, answer, *_), decoder = greedy_answers[0], Checkpoint.open(SMOLLM2).load()
    ids = np.array([prompt + answer])
    assert_bfloat16_logits(SMOLLM2, ids, model_logits(decoder, ids))


@pytest.mark.oracle
@pytest.mark.sweep
def test_sampled_output_follows_transformers_joint_law(in_float32, reference):
    llm = in_float32("bundled")
    prompt = engine_of(llm).requests.encode("The best way to learn is")
    params = SamplingParams(temperature=0.9, top_k=4, top_p=0.9, max_tokens=3, ignore_eos=True)
    counts, accepted = sample_outputs(llm, prompt, params, rows=128, batches=5)
    assert accepted > 200
    assert chi_square_p(counts, exact_law(reference, prompt, params)) > 1e-3


def with_head(model, drafter="bundled"):
    return LLM(model, drafter=drafter, num_draft_tokens=4, max_num_seqs=len(CHATS))


def acceptance(llm):
    results = llm.chat(CHATS, SamplingParams(temperature=0, max_tokens=64))
    return total(result.stats for result in results).mean_acceptance_length


@pytest.fixture(scope="module")
def on_the_same_text():
    """Return a measure of acceptance by short continuations of the plain model's answers.

    A quantized copy soon writes another answer, which may be far easier or harder to draft.
    """
    answers = with_head(SMOLLM2).chat(CHATS, SamplingParams(temperature=0, max_tokens=96))
    prompts = [
        x.prompt_token_ids + x.token_ids[:cut]
        for x in answers
        for cut in range(0, len(x.token_ids), 16)
    ]

    def measure(llm):
        results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=16))
        return total(result.stats for result in results).mean_acceptance_length

    return measure


@pytest.mark.slow
@pytest.mark.wheel
def test_the_bundled_head_holds_a_floor_that_needs_its_features():
    llm = with_head(SMOLLM2)
    assert acceptance(llm) > ACCEPTANCE_FLOOR > acceptance(blinded(llm)) + 0.2


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:The (drafter's first token|head in)")
def test_the_bundled_head_serves_a_quarot_build_only_when_corrected(on_the_same_text, tmp_path):
    plain = with_head(SMOLLM2)
    slim = quarot.write(engine_of(plain).setup.checkpoint.source.folder, tmp_path / "slim")
    before, corrected = on_the_same_text(plain), on_the_same_text(with_head(slim))
    tiny.edit_config(slim, quarot.DESCRIPTION, optional=None)
    uncorrected = on_the_same_text(with_head(slim, SMOLLM2_135M.head))
    print(f"acceptance length {before:.2f}; rotated {corrected:.2f}, uncorrected {uncorrected:.2f}")
    assert corrected > 0.9 * before
    assert uncorrected < 1.1


@pytest.mark.sweep
@pytest.mark.oracle
def test_the_bundled_head_serves_an_fp8_copy_of_its_model(on_the_same_text, tmp_path):
    original = Checkpoint.open(SMOLLM2)
    original.load()
    fp8, _ = quantizers.quantize(original.source.folder, tmp_path / "fp8", "fp8 dynamic")
    before, after = on_the_same_text(with_head(SMOLLM2)), on_the_same_text(with_head(fp8))
    print(f"acceptance length {before:.2f}; FP8 {after:.2f}")
    assert after > 0.9 * before


@pytest.mark.sweep
def test_doctor_recovers_a_spoiled_copy_of_the_bundled_head(tmp_path, capsys):
    head = shutil.copytree(SMOLLM2_135M.head, tmp_path / "head")
    right = {"eagle_aux_hidden_state_layer_ids": [2, 15, 27], "norm_before_residual": False}
    layer = json.loads((head / "config.json").read_text())["transformer_layer_config"]
    layer["rope_parameters"]["rope_theta"] = 10.0
    spoiled = {"eagle_aux_hidden_state_layer_ids": [1, 14, 26], "norm_before_residual": True}
    tiny.edit_config(head, transformer_layer_config=layer, **spoiled)
    assert run(["doctor", "--model", SMOLLM2, "--drafter", str(head)]) == 0
    out = capsys.readouterr().out
    assert "by measuring" in out  # The load doubts the taps, and trusts the rest.
    advice = re.search("--drafter-overrides '(.*)'", out)
    # On answers this short, the head does equally well with its own base and with 10,000.
    assert json.loads(advice[1]) in [right | {"rope_theta": base} for base in (10_000, 100_000)]


@pytest.mark.slow
def test_the_bundled_head_serves_a_fine_tune_with_a_warning(in_float32, tmp_path, monkeypatch):
    tuned = shutil.copytree(
        engine_of(in_float32(None)).setup.checkpoint.source.folder, tmp_path / "tuned"
    )
    tiny.edit_tensors(tuned, lambda tensors: tensors["model.norm.weight"].__imul__(2))
    with pytest.warns(UserWarning, match="trained for another model"):
        assert "EAGLE-3 head (bundled)" in repr(LLM(tuned, drafter="bundled"))
    monkeypatch.setattr("jspec.api.llm.race", lambda setups: [1, 2, 1][: len(setups)])
    assert "EAGLE-3 head (bundled, a relative's, int8)" in repr(LLM(tuned))


def test_the_bundled_head_is_small_and_has_a_card():
    assert sum(path.stat().st_size for path in SMOLLM2_135M.head.iterdir()) < 16e6
    assert "jspec train" in (SMOLLM2_135M.head / "README.md").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.wheel
def test_the_command_answers_without_torch(tmp_path):
    code = "import sys; sys.modules['torch'] = None; from jspec.cli.main import main; main()"
    arguments = ["generate", "What is the capital of France?", "--temperature", "0"]
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert "Paris" in done.stdout, done.stderr
    assert "EAGLE-3 head (bundled" in done.stderr
    assert "PyTorch" not in done.stderr


@pytest.mark.parametrize("quantization", tiered([None, "int8"], slow=[None, "int8"]))
def test_the_cpu_kernels_give_plain_decodings_bits_with_any_draft_or_batch(quantization):
    llm = LLM(SMOLLM2, quantization=quantization, kernels="cpu", max_num_seqs=3)
    plain, params = (
        llm_over(engine_of(llm).without_drafter()),
        SamplingParams(temperature=0, max_tokens=40, logprobs=0),
    )

    def bits(results):
        return [[(x.token_id, x.logprob) for x in result.logprobs] for result in results]

    expected = bits(plain.chat(chat, params)[0] for chat in CHATS)
    assert bits(llm.chat(CHATS, params)) == expected
    alone = [llm.chat(chat, params)[0] for chat in CHATS]
    assert bits(alone) == expected
    assert total(x.stats for x in alone).num_accepted_tokens > 40
    assert total(x.stats for x in alone).num_cached_tokens > 0


@pytest.mark.slow
def test_auto_drafts_for_the_360m_with_the_135m_or_else_with_ngrams(monkeypatch):
    larger, params = SMOLLM2.replace("135M", "360M"), SamplingParams(temperature=0, max_tokens=24)
    llm = LLM(larger, num_draft_tokens=3)
    assert f"draft model ({SMOLLM2}, int8)" in repr(llm)
    (drafted,) = llm.chat(CHATS[0], params)
    assert drafted.stats.mean_acceptance_length > 2
    assert "n-gram drafter" in repr(LLM(larger, quantization="int8", num_draft_tokens=3))
    known = [x._replace(draft_model="./absent") for x in KNOWN_MODELS]
    monkeypatch.setattr("jspec.families.known_models.KNOWN_MODELS", known)
    with pytest.warns(UserWarning, match=r"Passing over a drafter \(./absent\): .* does not exist"):
        llm = LLM(larger, num_draft_tokens=3)
    assert "n-gram drafter" in repr(llm)
    assert llm.chat(CHATS[0], params)[0].token_ids == drafted.token_ids

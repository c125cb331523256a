"""SmolVLM's images against transformers' own processor and model, on tiny random weights."""

import json

import numpy as np
import pytest

from jspec import LLM, JspecError, SamplingParams
from jspec.cli.main import run
from tests import tiny, tiny_vision
from tests.families.configs import save_with_transformers
from tests.helpers import tiered, transformers_model
from tests.sharded import compare
from tests.tiny_vision import chat, noise

pytestmark = pytest.mark.oracle

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
TEMPLATE = tiny_vision.TEMPLATE.replace("<v><i></v>", "<image>")
SIZES = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smolvlm")
    save_with_transformers(folder, "smolvlm")
    tiny.write_tokenizer(folder)
    tiny.add_tokens(folder, ["<image>", "<fake_token_around_image>", "<global-img>"], ["\n\n"])
    tiny.write_json(folder / "chat_template.json", {"chat_template": TEMPLATE})
    tiny.write_json(folder / "preprocessor_config.json", SIZES)
    return folder


def expected(folder, options, *parts):
    from transformers import Idefics3ImageProcessorPil, Idefics3Processor, PreTrainedTokenizerFast

    processor = Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(folder, **options),
        tokenizer := PreTrainedTokenizerFast.from_pretrained(folder, chat_template=TEMPLATE),
        image_seq_len=9,
    )
    text = tokenizer.apply_chat_template(chat(*parts), tokenize=False, add_generation_prompt=True)
    images = [[x for x in parts if not isinstance(x, str)]]
    inputs = processor(text=text, images=images, return_tensors="pt")
    output = transformers_model(folder).generate(
        **inputs,
        do_sample=False,
        max_new_tokens=12,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return output.sequences[0].tolist(), [float(x.log_softmax(-1).max()) for x in output.logits]


@pytest.mark.parametrize(
    ("options", "kernels"),
    tiered(
        cases := [
            ({}, "cpu"),
            ({"do_image_splitting": False}, "xla"),
            ({"size": {"longest_edge": 60}}, "cpu"),
            ({"size": {"longest_edge": 20}}, "cpu"),
        ],
        quick=cases[:1],
        slow=cases[1:3],
    ),
)
def test_ids_and_logprobs_match_transformers(folder, options, kernels):
    llm = LLM(folder, num_draft_tokens=3, kernels=kernels, mm_processor_kwargs=options)
    prompts = [(noise(50, 37), "Hi"), ("a\n", noise(9, 70), "\n", noise(33, 33), "b")]
    for parts, ours in zip(prompts, llm.chat([chat(*x) for x in prompts], GREEDY), strict=True):
        ids, logprobs = expected(folder, options, *parts)
        assert ours.prompt_token_ids + ours.token_ids == ids
        np.testing.assert_allclose([x.logprob for x in ours.logprobs], logprobs, atol=2e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_pixels": 9}, "must be one of size, do_image_splitting"),
        ({"do_image_splitting": "false"}, "true or false"),
        ({"size": 512}, "size must be an object"),
        ({"size": {"longest_edge": 0}}, "longest_edge must be"),
    ],
)
def test_a_wrong_option_is_named(folder, options, message):
    with pytest.raises(JspecError, match=f"mm_processor_kwargs: .*{message}"):
        LLM(folder, mm_processor_kwargs=options)


def test_a_text_model_refuses_the_options(model):
    with pytest.raises(JspecError, match="mm_processor_kwargs is for images"):
        LLM(model, mm_processor_kwargs={"do_image_splitting": False})


@pytest.mark.slow
def test_the_command_line_sets_the_splitting(folder, tmp_path):
    noise(50, 37).save(tmp_path / "a.png")
    tiny.write_json(prompts := tmp_path / "in.jsonl", {"prompt": "Hi", "image": "a.png"})
    flags = [f"--model={folder}", f"--prompts={prompts}", "--temperature=0", "--max-tokens=12"]
    flags += [f"--output={tmp_path / 'out.jsonl'}", "--ignore-eos"]
    options = {"do_image_splitting": False}
    assert run(["generate", *flags, f"--mm-processor-kwargs={json.dumps(options)}"]) == 0
    ids, _ = expected(folder, options, noise(50, 37), "Hi")
    assert json.loads((tmp_path / "out.jsonl").read_text())["token_ids"] == ids[-12:]
    assert run(["generate", *flags]) == 1  # Other pixels would give other answers.


@pytest.mark.slow
def test_the_tower_runs_on_the_cpu_kernels_over_a_mesh(folder, tmp_path):
    noise(50, 37).save(path := tmp_path / "a.png")
    compare({"tensor_parallel_size": 2}, image=path, model=folder, drafter="ngram", kernels="cpu")

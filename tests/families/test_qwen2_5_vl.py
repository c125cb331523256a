"""Qwen2.5-VL against transformers, on tiny random weights."""

import base64
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from jspec import LLM, JspecError, SamplingParams
from jspec.api.llm import engine_of
from jspec.cli.main import run
from jspec.families.checkpoint import Checkpoint
from jspec.text.prompts import PromptReader
from tests import tiny, tiny_vision
from tests.helpers import after_rounds, assert_no_page_is_held, compilations, tiered, variant
from tests.tiny_vision import chat, noise, transformers_inputs

pytestmark = pytest.mark.oracle
PARAMS = SamplingParams(
    temperature=0, max_tokens=12, ignore_eos=True, logprobs=5, prompt_logprobs=0
)


@pytest.fixture(scope="module")
def reference():
    return tiny_vision.new_model().requires_grad_(False)


@pytest.fixture(scope="module")
def folder(reference, tmp_path_factory):
    return tiny_vision.save(reference, tmp_path_factory.mktemp("vl"))


@pytest.fixture(scope="module")
def plain(folder):
    return LLM(folder, drafter=None, max_num_seqs=4)


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    files = tmp_path_factory.mktemp("images")
    noise(40, 30, "RGBA").save(files / "alpha.png")
    noise(17, 50, "L").save(files / "grey.png")
    exif = Image.Exif()
    exif[0x0112] = 6  # turned by a quarter
    noise(64, 24).save(files / "turned.jpg", exif=exif)
    return [
        ("What is ", files / "alpha.png", " to ", files / "grey.png", "?"),
        ("Only text.",),
        (noise(300, 200), "It is scaled down, and spans chunks of the prompt."),
        (files / "turned.jpg", noise(3, 90)),
    ]


def mrope_head(folder):
    return tiny.write_head(folder, range(tiny.VOCAB), layer={"rope_parameters": tiny_vision.ROPE})


@pytest.mark.parametrize(
    "drafter", tiered([None, "ngram", "head", "model"], quick=[None], slow=["head"])
)
def test_a_mixed_batch_matches_transformers(reference, folder, plain, prompts, tmp_path, drafter):
    import torch

    chosen = {"head": mrope_head(tmp_path), "model": folder}.get(drafter, drafter)
    llm = LLM(folder, drafter=chosen, max_num_seqs=4) if drafter else plain
    for parts, result in zip(prompts, llm.chat([chat(*x) for x in prompts], PARAMS), strict=True):
        inputs = transformers_inputs(folder, *parts)
        prompt = inputs["input_ids"][0]
        assert result.prompt_token_ids == prompt.tolist()
        expected = reference(**inputs).logits[0, :-1].log_softmax(-1).gather(1, prompt[1:, None])
        ours = [x.logprob for x in result.prompt_logprobs[1:]]
        np.testing.assert_allclose(ours, expected[:, 0], atol=1e-4)

        options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
        output = reference.generate(**inputs, max_new_tokens=12, do_sample=False, **options)
        assert result.token_ids == output.sequences[0, len(prompt) :].tolist()
        best = torch.cat(output.logits).log_softmax(-1).topk(5).values
        np.testing.assert_allclose(
            [[y.logprob for y in x.top] for x in result.logprobs], best, atol=1e-4
        )


@pytest.mark.parametrize("rounds", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_heads_positions_follow_the_images_at_every_depth(reference, folder, tmp_path, rounds):
    """SpecForge gives a head with M-RoPE the model's positions for the shifted ids."""
    import torch
    from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLRotaryEmbedding

    from tests.drafters.test_eagle3 import DEPTH, greedy_draft, reference_draft

    head, parts = mrope_head(tmp_path), ("a", noise(48, 32), "b", noise(16, 40))
    llm = LLM(folder, drafter=head)
    request = engine_of(llm).requests.build(engine_of(llm).setup.reader.chat(chat(*parts)), PARAMS)
    state, tokens = after_rounds(llm, request, rounds)

    inputs, ids = transformers_inputs(folder, *parts), torch.tensor([tokens + [0] * DEPTH])
    inputs |= {"input_ids": ids, "mm_token_type_ids": (ids == tiny_vision.PAD).int()}
    hidden = [
        x[:, : len(tokens) - 1]
        for x in reference(**inputs, output_hidden_states=True).hidden_states
    ]
    shifted = (inputs[key][:, 1:] for key in ("input_ids", "mm_token_type_ids"))
    positions, _ = reference.model.get_rope_index(*shifted, inputs["image_grid_thw"])
    rotary = Qwen2_5_VLRotaryEmbedding(reference.config.text_config)
    expected = reference_draft(
        reference, head, tokens, hidden, lambda x: rotary(x, positions[..., : x.shape[1]])
    )
    draft = greedy_draft(engine_of(llm).models, state)
    np.testing.assert_allclose(draft.probs[0], expected, rtol=2e-3, atol=1e-7)


def test_the_flat_config_of_the_released_models_reads_alike(folder, plain, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "flat")
    config = json.loads((copy / "config.json").read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    text |= {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": {"type": "mrope", "mrope_section": [1, 2, 1]},
    }
    tiny.write_json(copy / "config.json", text | config)
    ours, theirs = (
        engine_of(LLM(copy, drafter=None)).setup.checkpoint,
        engine_of(plain).setup.checkpoint,
    )
    assert (ours.config, ours.vision, ours.end_token_ids) == (
        theirs.config,
        theirs.vision,
        {tiny.END},
    )


def test_a_data_url_a_path_and_the_command_line_give_the_same_text(folder, plain, tmp_path, capsys):
    noise(40, 30).save(path := tmp_path / "a.png")
    url = "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
    forms = [str(path), path, Image.open(path), url]
    parts = [{"type": "image", "image": x} for x in forms[:3]]
    parts.append({"type": "image_url", "image_url": {"url": url}})
    params = SamplingParams(temperature=0, max_tokens=8)
    (text,) = {x.text for x in plain.chat([chat(part, "Hi") for part in parts], params)}
    flags = ["--image", str(path), "--temperature", "0", "--max-tokens", "8", "--drafter", "none"]
    assert run(["generate", "Hi", "--model", str(folder), *flags]) == 0
    assert capsys.readouterr().out == text + "\n"


def test_no_size_of_image_compiles_after_warm_up(folder):
    llm = LLM(folder, drafter=None, max_num_seqs=1)
    llm.warmup()
    sizes = [(16, 16), (96, 96), (16, 400), (70, 30)]
    with compilations() as events:
        results = llm.chat([chat(noise(*x), "Hi") for x in sizes], SamplingParams(max_tokens=2))
    assert (events, len({len(x.prompt_token_ids) for x in results})) == ([], 4)


def test_pages_are_reused_only_for_the_same_image(folder, tmp_path):
    llm, image = LLM(folder, drafter=mrope_head(tmp_path)), noise(48, 48)
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=0)
    chats = [chat("a" * 20, x, "b" * 30) for x in (image, image.rotate(90), image.copy())]
    ours, fresh = (x.chat(chats, params) for x in (llm, variant(llm, prefix_caching=False)))
    assert len({tuple(x.prompt_token_ids) for x in ours}) == 1
    assert [x.stats.num_cached_tokens for x in ours] == [0, 16, 80]
    assert ours[0].cumulative_logprob != pytest.approx(ours[1].cumulative_logprob, abs=1e-3)
    for own, other in zip(ours, fresh, strict=True):
        assert own.cumulative_logprob == pytest.approx(other.cumulative_logprob, abs=1e-4)


def test_an_image_that_changes_while_it_waits_fails_only_its_request(plain, tmp_path):
    noise(41, 30).save(path := tmp_path / "a.png")
    stream = plain.stream(chat({"type": "image", "image": path}, "Hi"))
    noise(41, 30).rotate(180).save(path)
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    usual = plain.generate("abc" * 9, params)[0].token_ids
    other = plain.stream("abc" * 9, params)
    first = next(other)
    (chunk,) = stream
    assert [token for x in (first, *other) for token in x.token_ids] == usual
    assert "changed while its request was waiting" in chunk.error
    assert_no_page_is_held(engine_of(plain))


def png(width, height):
    file = io.BytesIO()
    (Image.new("1", (width, height)) if width > 100 else noise(width, height)).save(file, "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: None, "x.png could not be read: No such file"),
        (lambda: b"not an image", "x.png is not a PNG"),
        (lambda: png(40, 40)[:900], "x.png could not be read: .*truncated"),
        (lambda: png(10_000, 9_000), "x.png has over 80,000,000 pixels"),
        (lambda: png(20_000, 10_000), "x.png has over 80,000,000 pixels"),
        (lambda: png(1000, 2), "x.png does not fit the model: .*aspect ratio"),
    ],
)
def test_a_bad_image_is_named_before_anything_runs(plain, tmp_path, content, message):
    if data := content():
        (tmp_path / "x.png").write_bytes(data)
    with pytest.raises(JspecError, match=rf"prompts\[1\]: The image .*{message}"):
        plain.chat([chat("fine"), chat(tmp_path / "x.png")])


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([{"type": "image", "image": "https://example.com/a.png"}], "fetches no URL"),
        ([{"type": "image_url", "image_url": {"url": "a.png"}}], "must be a data URL"),
        ([{"type": "image_url", "image_url": "data:image/png;base64,?"}], "must look like data:"),
        ([{"type": "video", "video": "a.mp4"}], "Each content part"),
        ([noise(96, 96)] * 8, "scale down its images, which take 1152"),
    ],
)
def test_a_bad_message_is_refused(plain, parts, message):
    with pytest.raises(JspecError, match=message):
        plain.chat(chat(*parts))


def test_a_spelled_placeholder_is_text_and_a_dropped_image_is_an_error(plain):
    (result,) = plain.chat(chat(noise(20, 20), "<i>"), SamplingParams(max_tokens=1))
    assert plain.tokenizer.decode(result.prompt_token_ids, skip_special_tokens=True) == "u<i>a"
    with pytest.raises(JspecError, match=r"1 image.* 0 placeholder"):
        plain.chat(chat(noise(20, 20)), chat_template="{{ messages[0].role }}")


def test_a_text_model_refuses_images(llm_with):
    with pytest.raises(JspecError, match="reads no images"):
        llm_with(None).chat(chat(noise(20, 20)))


def test_an_images_tokens_are_counted_before_it_is_decoded(tmp_path, monkeypatch):
    folder = tiny_vision.save(tiny_vision.new_model(), tmp_path / "model")
    reader = PromptReader(Checkpoint.open(folder))
    tiny_vision.noise(60, 40).save(path := tmp_path / "a.png")
    reader.limit = (count := len(reader.chat(tiny_vision.chat(path)).ids)) - 1
    monkeypatch.setattr(Image.Image, "load", None)
    with pytest.raises(JspecError, match=f"has {count} tokens.* scale down its images"):
        reader.chat(tiny_vision.chat(path))

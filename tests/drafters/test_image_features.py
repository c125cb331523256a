"""A head learns of a picture only through the tapped features, so its acceptance shows them."""

import json

import numpy as np
import pytest
from PIL import Image

from jspec import LLM, SamplingParams
from jspec.api.outputs import total
from jspec.cli.main import run
from tests import tiny, tiny_vision
from tests.helpers import blinded

pytestmark = [pytest.mark.oracle, pytest.mark.slow, pytest.mark.optimised]
COLOURS = 200 * np.indices((2, 2, 2)).reshape(3, -1).T
# Each colour has its own word, in only two letters, so one letter says little of the next.
ANSWERS = np.random.default_rng(0).integers(64, 66, size=(len(COLOURS), 16))
FLOOR = 3.0


def picture(colour, seed):
    speckles = np.random.default_rng(seed).integers(56, size=(16, 24, 3))
    return Image.fromarray((COLOURS[colour] + speckles).astype(np.uint8))


def train_verifier(folder):
    import torch

    model = tiny_vision.new_model(noise=0.05)
    tiny_vision.save(model, folder)
    each = [tiny_vision.transformers_inputs(folder, picture(i % 8, i), "?") for i in range(16)]
    batch = {key: torch.cat([inputs[key] for inputs in each]) for key in each[0]}
    answers = torch.tensor([[*ANSWERS[i % 8], tiny.END] for i in range(16)])
    labels = torch.cat([torch.full_like(batch["input_ids"], -100), answers], 1)
    batch["input_ids"] = ids = torch.cat([batch["input_ids"], answers], 1)
    batch["mm_token_type_ids"] = (ids == tiny_vision.PAD).int()
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(300):
        optimizer.zero_grad()
        model(**batch, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return tiny_vision.save(model, folder)


def test_a_head_distilled_on_images_needs_its_features(tmp_path):
    model, head, prompts = (
        train_verifier(tmp_path / "model"),
        tmp_path / "head",
        tmp_path / "p.jsonl",
    )
    lines = []
    for number in range(64):
        picture(number // 8, 100 + number).save(tmp_path / f"{number}.png")
        part = {"type": "image", "image": f"{number}.png"}  # beside the prompts file
        lines.append(json.dumps({"messages": tiny_vision.chat(part, "?")}))
    prompts.write_text("\n".join(lines))
    flags = ["--max-length", "40", "--epochs", "40", "--max-num-seqs", "16"]
    assert run(["train", f"--model={model}", f"--prompts={prompts}", f"--out={head}", *flags]) == 0

    llm = LLM(model, drafter=head, num_draft_tokens=3)
    chats = [tiny_vision.chat(picture(colour, 500 + colour), "?") for colour in range(8)]
    lengths = []
    for each in (llm, blinded(llm)):
        results = each.chat(chats, SamplingParams(temperature=0, max_tokens=16))
        assert [x.token_ids for x in results] == ANSWERS.tolist()
        lengths.append(total(x.stats for x in results).mean_acceptance_length)
    print(f"acceptance length {lengths[0]:.2f}, and {lengths[1]:.2f} without features")
    assert lengths[0] > FLOOR > lengths[1] + 0.5

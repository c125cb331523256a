"""A checkpoint's own MTP head, against transformers' `MtpModel`."""

import shutil

import numpy as np
import pytest

from jspec import LLM, JspecError, SamplingParams
from jspec.api.llm import engine_of
from jspec.cli.main import run
from jspec.decoding.state import Models
from jspec.drafters.formats.mtp import MtpCheckpoint
from jspec.families.checkpoint import Checkpoint
from tests import tiny, tiny_hybrid
from tests.conftest import made_once
from tests.helpers import draft_logits, tiered

pytestmark = pytest.mark.oracle

LETTERS, FLOOR = 6, 0.8
SHUFFLE = np.array([3, 0, 4, 1, 5, 2])


def step(head, hidden, ids):
    import torch

    return head.forward_layer(0, hidden, torch.arange(ids.shape[1])[None], None, input_ids=ids)


@pytest.mark.parametrize("family", tiered(tiny_hybrid.FAMILIES, quick=["moe"], slow=["dense"]))
def test_draft_logits_match_transformers_at_three_depths(tmp_path, family):
    import torch

    model, head = tiny_hybrid.random_models(family)
    checkpoint = Checkpoint.open(tiny_hybrid.save(tmp_path, model, head))
    ids, length = np.random.default_rng(0).integers(tiny.VOCAB, size=(1, 14)), 12
    hidden, expected = model.model(torch.tensor(ids[:, : length - 1])).last_hidden_state, []
    for end in range(length, 15):  # Each further step reads the head's own last output.
        last = step(head, hidden, torch.tensor(ids[:, 1:end]))[:, -1:]
        expected.append(model.lm_head(last)[0, 0])
        hidden = torch.cat([hidden, last], dim=1)
    verifier = checkpoint.load()
    models = Models(verifier, MtpCheckpoint(checkpoint).load(verifier))
    ours = draft_logits(models, ids, length)
    np.testing.assert_allclose(ours, torch.stack(expected), atol=2e-4, equal_nan=False)


def toy_text(rng, rows, length):
    """Each token follows from the two before it, so the head needs both of its inputs."""
    text = list(rng.integers(LETTERS, size=(2, rows)))
    while len(text) < length:
        text.append((SHUFFLE[text[-2]] + text[-1]) % LETTERS)
    return np.stack(text, axis=1)


def train(folder):
    import torch
    from torch.nn.functional import cross_entropy

    kinds = ["linear_attention", "full_attention"]
    model, head = tiny_hybrid.new_models("dense", num_hidden_layers=2, layer_types=kinds)
    for name, weight in head.layers.named_parameters():
        if "norm" in name:  # From zero they all grow alike, and w would only be a smaller 1 + w.
            torch.nn.init.uniform_(weight, -0.8, 0.4)
    optimizer = torch.optim.Adam([*model.parameters(), *head.layers.parameters()], 0.01)
    rng = np.random.default_rng(0)
    for _ in range(200):
        ids = torch.tensor(toy_text(rng, 16, 16))
        hidden = model.model(ids[:, :-1], use_cache=False).last_hidden_state
        drafted = step(head, hidden[:, :-1], ids[:, 1:-1])
        logits = [model.lm_head(x).mT for x in (hidden[:, 1:], drafted)]
        optimizer.zero_grad()
        sum(cross_entropy(x, ids[:, 2:]) for x in logits).backward()
        optimizer.step()
    tiny_hybrid.save(folder, model, head)


def swap_the_inputs(tensors):
    tensors["mtp.fc.weight"] = np.roll(tensors["mtp.fc.weight"], tiny.HIDDEN, axis=1)


def scale_by_w(tensors):
    """The same as reading the head's norms as w, where they are 1 + w."""
    tensors |= {name: x - 1 for name, x in tensors.items() if "mtp." in name and "norm" in name}


@pytest.mark.slow
@pytest.mark.parametrize("fault", [None, swap_the_inputs, scale_by_w])
def test_a_trained_head_is_accepted_unless_it_is_miswired(tmp_path, fault):
    folder = shutil.copytree(made_once("toy mtp", train), tmp_path / "model")
    tiny.edit_tensors(folder, fault or (lambda _: None))
    texts = toy_text(np.random.default_rng(1), 8, 14)
    llm = LLM(folder, drafter="mtp", num_draft_tokens=1)
    results = llm.generate(texts[:, :3].tolist(), SamplingParams(temperature=0, max_tokens=11))
    assert [x.token_ids for x in results] == texts[:, 3:].tolist()
    accepted = np.mean([x.stats.acceptance_by_position[0] for x in results])
    print(f"{accepted:.0%} of drafts were accepted")
    assert (accepted > FLOOR) == (fault is None)


@pytest.mark.parametrize(
    ("drafter", "described"),
    [("auto", "MTP head (the model's own)"), ("ngram", "n-gram drafter"), (None, "no drafter")],
)
def test_a_checkpoint_with_a_head_loads_with_any_drafter(drafter, described):
    llm = LLM(made_once("hybrid", tiny_hybrid.write), drafter=drafter)
    assert described in engine_of(llm).setup.description


def test_an_unreadable_head_is_an_error_only_if_it_was_asked_for(tmp_path):
    folder = shutil.copytree(made_once("hybrid", tiny_hybrid.write), tmp_path / "model")
    tiny.edit_tensors(folder, lambda tensors: tensors.pop("mtp.norm.weight"))
    with pytest.warns(UserWarning, match=r"over a drafter .*own.: .* lacks the tensor mtp"):
        LLM(folder)
    with pytest.raises(JspecError, match="lacks the tensor mtp"):
        LLM(folder, drafter="mtp")


def test_a_model_without_a_head_says_so(model):
    with pytest.raises(JspecError, match="has no MTP head"):
        LLM(model, drafter="mtp")


@pytest.mark.slow
def test_doctor_reports_its_acceptance(capsys):
    assert run(["doctor", "--model", str(made_once("hybrid", tiny_hybrid.write))]) == 0
    assert "MTP, in the model's own checkpoint" in (out := capsys.readouterr().out)
    assert "mean acceptance length" in out

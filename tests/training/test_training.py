import itertools
import json
import re
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from filelock import FileLock
from safetensors.numpy import load_file

from jspec import LLM, SamplingParams
from jspec.api.llm import engine_of
from jspec.api.outputs import total
from jspec.cli.main import run
from jspec.distillation import batches, losses
from jspec.drafters.unrolled import unroll
from jspec.drafters.unrolled.steps import Borrowed
from jspec.text.templates import NO_OPTIONS
from jspec.training import own_prompts
from jspec.training.answers import AnswerStore
from tests import tiny
from tests.helpers import tiered, train_arguments

GREEDY = range(0, 20, 2)  # prompts that training answers greedily


@pytest.fixture(scope="module")
def parts(llm_with, trained_head):
    verifier, drafter = engine_of(llm_with("eagle3", kernels="xla")).models
    borrowed = Borrowed.of(drafter, verifier.norm)
    return drafter.head, borrowed, AnswerStore(trained_head / "training")


def test_validation_counts_what_decoding_accepts(llm_with, parts):
    head, borrowed, store = parts
    rows = batches.pack({number: store.lengths[number] for number in GREEDY}, 100)
    examples = batches.load(store, rows, len(rows), 100)
    accepted = jax.jit(unroll.accepted_drafts, static_argnums=3)(head, borrowed, examples, 3)
    replayed = 1 + np.mean(unroll.replay(np.asarray(accepted), examples))

    prompts = [store.read(number, "prompt").tolist() for number in GREEDY]
    params = [SamplingParams(temperature=0, max_tokens=48 - len(prompt)) for prompt in prompts]
    results = llm_with("eagle3").generate(prompts, params)
    assert [x.token_ids for x in results] == [store.read(n, "answer").tolist() for n in GREEDY]
    assert replayed == pytest.approx(
        total(x.stats for x in results).mean_acceptance_length, abs=0.05
    )
    assert replayed > 1.8


def cross_entropy(p, q):
    return -(p * jnp.log(q)).sum(-1)


def hybrid(p, q):
    acceptance = jnp.minimum(p, q).sum(-1)
    share = jnp.exp(-3 * jax.lax.stop_gradient(acceptance))
    return share * cross_entropy(p, q) + (1 - share) * (1 - acceptance)


FORMULAS = {
    "cross-entropy": cross_entropy,
    "acceptance": lambda p, q: -jnp.log(jnp.minimum(p, q).sum(-1)),
    "hybrid": hybrid,
}


@pytest.mark.parametrize("kind", tiered(FORMULAS, slow=["hybrid"]))
def test_each_loss_and_its_gradient_are_those_of_its_formula(parts, kind):
    head, borrowed, store = parts
    examples = batches.load(store, [[1, 2]], 1, 100)

    def plain(head):
        final = borrowed.norm(jnp.asarray(examples.features[:, :, -1]))
        target = jax.nn.softmax(final @ borrowed.lm_head.weight.T)
        means = []
        for step, (hidden, valid, *_) in enumerate(unroll.unroll(head, borrowed, examples, 2)):
            draft = jax.nn.softmax(hidden @ borrowed.lm_head.weight.T)
            means.append(FORMULAS[kind](jnp.roll(target, -1 - step, 1), draft).mean(where=valid))
        return (means[0] + 0.8 * means[1]) / 1.8

    ours = jax.jit(jax.value_and_grad(lambda x: losses.loss(x, borrowed, examples, 2, kind)))(head)
    expected = jax.jit(jax.value_and_grad(plain))(head)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), ours, expected)


@pytest.mark.slow
@pytest.mark.wheel
def test_a_run_can_start_from_an_earlier_head(model, prompts_file, trained_head, tmp_path, capsys):
    brief = [*train_arguments(model, prompts_file, tmp_path), "--epochs", "0.1", "--loss", "Hybrid"]
    assert run([*brief, "--init", str(trained_head)]) == 0
    out, err = capsys.readouterr()
    assert float(out.split()[-1].rstrip(".")) > 1.5
    assert "warning" not in err
    assert run(brief) == 1
    assert "init digest" in capsys.readouterr().err
    assert run([*brief, "--init", str(tiny.write_head(tmp_path / "other", range(9)))]) == 1
    assert "that jspec train made" in capsys.readouterr().err


@pytest.mark.slow
def test_one_command_leaves_a_head_that_auto_finds(model, own_cache, monkeypatch, capsys):
    """The clock gains a tenth of a second at each reading, however long the work takes."""
    ticks = itertools.count(step=0.1)
    monkeypatch.setattr("jspec.training.clock.time", SimpleNamespace(monotonic=ticks.__next__))
    command = ["train", "--model", str(model), "--minutes", "0.5", "--max-length", "96"]
    command += ["--max-num-seqs", "16", "--batch-size", "2"]
    assert run(command) == 0
    first = capsys.readouterr()
    prompts = int(re.search(r"tokens from (\d+) prompts", first.err)[1])
    assert 50 < prompts < 135 and next(ticks) < 31  # Answering may take 13.5 of the 30 seconds.
    (head,) = (own_cache / "heads").glob("*/*")
    assert sorted(x.name for x in head.iterdir()) == ["config.json", "model.safetensors"]
    assert f"Saved the head in {head};" in first.out
    assert "EAGLE-3 head (from jspec train)" in repr(LLM(model, num_draft_tokens=2))
    assert run(command) == 0
    assert f"Starting from the head in {head}" in capsys.readouterr().err
    assert run([*command, "--init", "none"]) == 1
    assert "would replace; give --out, or delete" in capsys.readouterr().err


@pytest.mark.slow
def test_the_model_makes_up_prompts_with_every_opening(llm_with, monkeypatch):
    monkeypatch.setattr(own_prompts, "LONGEST", 400)  # Random weights seldom end a text.
    left = iter(range(39, -1, -1))
    texts = own_prompts.write_prompts(engine_of(llm_with(None)), NO_OPTIONS, 0, left.__next__, 500)
    assert sum(any(x.startswith(y) for x in texts) for y in own_prompts.OPENINGS) > 5


def test_packing_keeps_every_answer_once():
    lengths = dict(enumerate(np.random.default_rng(0).integers(1, 65, 200).tolist()))
    rows = batches.pack(lengths, 64)
    assert sorted(number for row in rows for number in row) == list(lengths)
    assert max(sum(lengths[number] for number in row) for row in rows) <= 64
    assert len(rows) < 1.1 * sum(lengths.values()) / 64


def test_the_head_is_saved_in_the_speculators_layout(trained_head):
    config = json.loads((trained_head / "config.json").read_text())
    tensors = load_file(trained_head / "model.safetensors")
    assert (config["speculators_model_type"], config["jspec_format_version"]) == ("eagle3", 1)
    assert (tensors["d2t"].dtype, tensors["t2d"].dtype) == (np.int64, bool)
    assert np.array_equal(np.flatnonzero(tensors["t2d"]), np.arange(250) + tensors["d2t"])
    assert not {"embed_tokens.weight", "lm_head.weight"} & tensors.keys()


@pytest.mark.slow
def test_an_eagle1_head_drafts_as_well_as_it_validated(model, prompts_file, tmp_path, capsys):
    assert run(train_arguments(model, prompts_file, tmp_path, ("--method", "eagle1"))) == 0
    validated = float(capsys.readouterr().out.split()[-1].rstrip("."))
    assert {name.rpartition(".")[0] for name in load_file(tmp_path / "model.safetensors")} == {
        "fc",
        "layers.0.post_attention_layernorm",
        *(f"layers.0.self_attn.{x}_proj" for x in "qkvo"),
        *(f"layers.0.mlp.{x}_proj" for x in ("gate", "up", "down")),
    }
    store = AnswerStore(tmp_path / "training")
    prompts = [store.read(number, "prompt").tolist() for number in range(0, 60, 10)]
    params = [SamplingParams(temperature=0, max_tokens=48 - len(prompt)) for prompt in prompts]
    results = LLM(model, drafter=tmp_path, num_draft_tokens=4).generate(prompts, params)
    length = total(x.stats for x in results).mean_acceptance_length
    assert length == pytest.approx(validated, abs=0.1)
    assert length > 1.5


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_head(model, prompts_file, tmp_path):
    """Every run is a process of its own, since this one compiles with other rounding."""
    killed, whole = tmp_path / "killed", tmp_path / "whole"

    def command(out):
        return [sys.executable, "-m", "jspec", *train_arguments(model, prompts_file, out)]

    with subprocess.Popen([*command(killed), "--save-every", "0"]) as process:
        while process.poll() is None and not (killed / "config.json").exists():
            time.sleep(0.01)
        process.kill()
    assert process.returncode != 0
    report = subprocess.run(command(killed), capture_output=True, text=True, check=True).stderr
    assert "Resuming at step" in report
    assert "validation acceptance length" in report
    subprocess.run(command(whole), check=True)
    saved = (x / "model.safetensors" for x in (killed, whole))
    np.testing.assert_equal(*map(load_file, saved))


def test_answering_resumes_after_a_failed_write(
    model, prompts_file, trained_head, tmp_path, monkeypatch, capsys
):
    arguments = [*train_arguments(model, prompts_file, tmp_path), "--epochs", "0.1"]
    monkeypatch.setattr("jspec.training.answers.SHARD_BYTES", 100_000)
    with monkeypatch.context() as patch:

        def sync(_):
            if len(list(tmp_path.glob("training/answers-*"))) == 2:
                raise OSError(28, "No space left on device")

        patch.setattr("os.fsync", sync)
        assert run(arguments) == 1
    assert 0 < len(AnswerStore(tmp_path / "training").lengths) < 60
    assert run(arguments) == 0
    assert re.search("warning: .* will only slow decoding.*--epochs", capsys.readouterr().err)
    resumed, whole = (AnswerStore(x / "training") for x in (tmp_path, trained_head))
    assert resumed.lengths == whole.lengths
    assert all(
        np.array_equal(resumed.read(n, "answer"), whole.read(n, "answer")) for n in range(60)
    )


def test_nothing_is_overwritten(model_copy, prompts_file, trained_head, tmp_path, capsys):
    out = shutil.copytree(trained_head, tmp_path / "out")
    before = [(x / "model.safetensors").read_bytes() for x in (out, model_copy)]
    other = tiny.write_model(tmp_path / "other", seed=1)

    def refusal(*changes):
        assert run([*train_arguments(model_copy, prompts_file, out), *changes]) == 1
        return capsys.readouterr().err

    assert "already holds a model" in refusal("--out", str(model_copy))
    assert "drafts every token" in refusal("--method", "eagle1")
    assert "max length was 48" in refusal("--max-length", "40")
    assert "model digest" in refusal("--model", str(other))
    with FileLock(out / "training" / "lock"):
        assert "Another run" in refusal()
    tiny.edit_config(out, "training/run.json", format_version=2)
    assert "upgrade" in refusal()
    assert [(x / "model.safetensors").read_bytes() for x in (out, model_copy)] == before

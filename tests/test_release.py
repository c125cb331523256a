"""What users wrote and stored with earlier releases still works."""

import json
import shutil
from pathlib import Path

import pytest

from jspec import Chunk, Completion
from jspec.cli.main import run
from tests import tiny
from tests.checkpoints.test_weight_files import hub  # noqa: F401

RELEASED = Path(__file__).parent / "fixtures" / "release-1a330ef"
COUNTS = ["num_output_tokens", "num_drafts", "num_accepted_tokens", "acceptance_by_position"]


@pytest.mark.slow
def test_its_head_drafts_as_it_did_and_the_benchmark_keeps_every_key(model, capsys):
    flags = [f"--model={model}", f"--drafter={RELEASED / 'head'}", "--json", "--max-tokens=20"]
    assert (
        run(["bench", *flags, f"--prompts={RELEASED / 'prompts.txt'}", "--num-draft-tokens=3"]) == 0
    )
    now, then = map(json.loads, (capsys.readouterr().out, (RELEASED / "bench.json").read_text()))
    assert then["num_accepted_tokens"] > 20
    assert [now[key] for key in COUNTS] == [then[key] for key in COUNTS]
    assert all(type(now[key]) is type(value) for key, value in then.items())
    assert now["sampling"].items() >= then["sampling"].items()


@pytest.mark.slow
def test_its_training_run_resumes(model, tmp_path, capsys):
    out = shutil.copytree(RELEASED / "head", tmp_path / "head")
    flags = [f"--model={model}", f"--prompts={RELEASED / 'prompts.txt'}", f"--out={out}"]
    assert run(["train", *flags, "--max-length=32", "--draft-vocab-size=100", "--epochs=204"]) == 0
    assert "Resuming at step 125 of 128" in capsys.readouterr().err
    assert len(list(out.glob("training/answers-*"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("version", [{}, {"text_version": 2}])
def test_its_training_run_resumes_where_the_same_prompts_now_have_other_ids(
    model, tmp_path, capsys, version
):
    out, prompts = shutil.copytree(RELEASED / "head", tmp_path / "head"), tmp_path / "prompts.txt"
    tiny.edit_config(out / "training", "run.json", prompts_digest="0" * 16, **version)
    flags = [f"--model={model}", f"--prompts={prompts}", f"--out={out}", "--max-length=32"]
    released = (RELEASED / "prompts.txt").read_text()
    for text, status in [(f"x{released}", 1), (f"{released}more\n", 1), (released, 0)]:
        prompts.write_text(text)
        assert run(["train", *flags, "--draft-vocab-size=100", "--epochs=204"]) == status
        assert ("prompts digest" if status else "Resuming at step 125") in capsys.readouterr().err


def test_results_can_be_built_from_their_released_fields():
    shared = {"text": "Hi", "token_ids": [1], "logprobs": None, "stats": None}
    failed = Completion(**shared, prompt_token_ids=[0], finish_reason="error", error="Why")
    assert (failed.text, failed.origins, Chunk(**shared).origins) == ("Hi", [], [])


def test_version_1_of_the_results_resumes_with_the_settings_that_it_began_with(
    hub,  # noqa: F811
    model_copy,
    tmp_path,
):
    released, out = RELEASED.with_name("release-8cae1ab"), tmp_path / "results.jsonl"
    hub["a/model"] = model_copy
    tiny.write_json(model_copy / "generation_config.json", {"top_k": 1})  # It did not read this.
    flags = ["--model=a/model", f"--prompts={released / 'prompts.jsonl'}", f"--output={out}"]
    flags += ["--drafter=none", "--seed=1", "--max-tokens=6"]
    *kept, last = (released / "results.jsonl").read_text().splitlines(keepends=True)
    out.write_text("".join(kept))
    for _ in range(2):
        assert run(["generate", *flags]) == 0
        *old, new = out.read_text().splitlines(keepends=True)
        assert (old, json.loads(new)["token_ids"]) == (kept, json.loads(last)["token_ids"])

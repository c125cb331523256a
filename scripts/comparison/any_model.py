"""The sections on models that have no head made for them, and on predicted outputs."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.numpy import load_file, save_file

from comparison.inputs import GREEDY, MEDIUM_MODEL, SIDE_PROMPTS, Inputs, load
from comparison.timing import Answers, Json, Mode, Prompts, alone, race, summary, with_and_without
from jspec import LLM
from jspec.api.llm import engine_of, llm_over
from jspec.drafters.copy_first import CopyFirstDrafter
from jspec.families.checkpoint import Checkpoint
from jspec.loading.own_heads import fitting_heads

HEADLESS_MODEL = "HuggingFaceTB/SmolLM3-3B"
MOVED_BY = 0.01
CHANGED_LINES = 0.1


def _against_plain(llm: LLM, prompts: Prompts) -> Json:
    runs = race(with_and_without(llm, GREEDY), alone(prompts))
    return summary(llm, runs, [("speculative", "plain")])


def fine_tune(inputs: Inputs) -> Json:
    """The 360M, with each weight moved at random by 1% of its size."""
    rng = np.random.default_rng(0)
    with TemporaryDirectory() as scratch:
        folder = shutil.copytree(
            Checkpoint.open(MEDIUM_MODEL).files()[0].parent, f"{scratch}/tuned"
        )
        path = Path(folder, "model.safetensors")
        moved = {
            name: (x * (1 + MOVED_BY * rng.standard_normal(x.shape, np.float32))).astype(x.dtype)
            for name, x in load_file(path).items()
        }
        save_file(moved, path)
        llm = load(folder)
    return _against_plain(llm, inputs.prompts(llm)[:: inputs.every])


def no_relative(inputs: Inputs) -> Json:
    llm = load(HEADLESS_MODEL)
    return _against_plain(llm, inputs.prompts(llm)[:: inputs.every])


def no_weights(inputs: Inputs) -> Json:
    """It starts with nothing learned, and sees each prompt once."""
    llm = load(MEDIUM_MODEL, drafter="ngram")
    return _against_plain(llm, inputs.prompts(llm)[:: inputs.every])


def own_head(inputs: Inputs) -> Json:
    """The head that `jspec train` has left in the cache for the 360M, as "auto" would use it."""
    setup = engine_of(load(MEDIUM_MODEL, drafter=None)).setup
    if not (
        heads := fitting_heads(setup.checkpoint, setup.verifier, lambda: setup.reader.tokenizer)
    ):
        print(f"Run `jspec train --model {MEDIUM_MODEL}` for that section.", file=sys.stderr)
        return {}
    engine = engine_of(load(MEDIUM_MODEL, drafter=heads[0].folder, drafter_quantization="int8"))
    chosen = engine.setup.chosen
    llm = llm_over(engine.variant(chosen=chosen._replace(drafter=CopyFirstDrafter(chosen.drafter))))
    return _against_plain(llm, inputs.prompts(llm)[:: inputs.every])


def predictions(inputs: Inputs) -> Json:
    """The 360M's own answer is the prediction, as it is or with lines replaced, added or removed.

    Each answer has a tenth of its lines changed, and at least one.
    """
    llm = load(MEDIUM_MODEL)
    rng = np.random.default_rng(0)
    prompts = inputs.prompts(llm, count=SIDE_PROMPTS)
    others = inputs.texts("gsm8k")
    modes = with_and_without(llm, GREEDY)
    answers = modes["plain"](prompts).token_ids
    right = [llm.tokenizer.decode(ids, skip_special_tokens=True) for ids in answers]

    def changed(text: str) -> str:
        lines = text.splitlines(keepends=True)
        written = [index for index, line in enumerate(lines) if line.strip()]
        for index in rng.choice(written, max(round(CHANGED_LINES * len(written)), 1), False):
            new = others[rng.integers(len(others))][: len(lines[index]) - 1] + "\n"
            lines[index] = (new, new + lines[index], "")[rng.integers(3)]
        return "".join(lines)

    kinds = {"right": right, "changed": list(map(changed, right)), "wrong": right[::-1]}
    for name, texts in kinds.items():  # Each has an engine of its own, which learns from no other.
        modes[name] = _following(llm_over(engine_of(llm).variant()), prompts, texts)
    runs = race(modes, alone(prompts))
    return summary(llm, runs, [(name, "plain") for name in ("speculative", *kinds)])


def _following(llm: LLM, prompts: Prompts, texts: list[str]) -> Mode:
    by_prompt = dict(zip(map(tuple, prompts), texts, strict=True))

    def answer(group: Prompts) -> Answers:
        params = replace(GREEDY, prediction=by_prompt.get(tuple(group[0]), "For the warm-up"))
        (result,) = llm.generate(group, params)
        return Answers([result.token_ids], [result.stats])

    llm.warmup()
    return answer

"""Prompts for a run that was given none: built-in ones, and those that the model makes up."""

import tomllib
from collections.abc import Callable
from contextlib import closing
from itertools import cycle, takewhile
from pathlib import Path

from jspec.api.llm_engine import LLMEngine
from jspec.api.params import SamplingParams
from jspec.checkpoints.hub import read_json
from jspec.checkpoints.writing import write_json
from jspec.text.conversations import user_turn
from jspec.text.prompt_files import FilePrompt
from jspec.text.templates import ChatOptions
from jspec.training.folder import FORMAT_VERSION

GENERAL = Path(__file__).with_name("general_prompts.toml")
MORE = GENERAL.with_name("more_prompts.toml")
OPENINGS = (
    "What",
    "How",
    "Why",
    "Write",
    "Explain",
    "Describe",
    "Can you",
    "Imagine",
    "Given",
    "I",
)
LONGEST = 64  # tokens of a prompt that the model makes up
MOST = 20_000


def from_templates(path: Path) -> list[str]:
    prompts = []
    for table in tomllib.loads(path.read_text(encoding="utf-8")).values():
        subjects = table["subjects"]
        if isinstance(subjects, str):
            subjects = [" ".join(subject.split()) for subject in subjects.split(",")]
        prompts += [form.format(subject) for form in table["forms"] for subject in subjects]
    return prompts


def built_in() -> list[FilePrompt]:
    return _as_prompts("Built-in prompt", from_templates(GENERAL) + from_templates(MORE))


def made_up(
    engine: LLMEngine, chat: ChatOptions, seed: int, work: Path, go_on: Callable[[], bool]
) -> list[FilePrompt]:
    """Return the prompts that the model wrote for the run in `work`. It writes them only once."""
    if not (path := work / "made-up-prompts.json").exists():
        texts = write_prompts(engine, chat, seed, go_on)
        write_json(path, {"format_version": FORMAT_VERSION, "prompts": texts})
    return _as_prompts("Made-up prompt", read_json(path)["prompts"])


def write_prompts(
    engine: LLMEngine, chat: ChatOptions, seed: int, go_on: Callable[[], bool], most: int = MOST
) -> list[str]:
    """An instruction-tuned model that is given the start of a user's turn writes the rest of it."""
    reader = engine.setup.reader
    two = [reader.from_file(x, chat).ids for x in _as_prompts("Prompt", ["A", "b"])]
    # The template, up to the user's text
    before = [x for x, _ in takewhile(lambda x: x[0] == x[1], zip(*two, strict=False))]
    openings = {x: before + reader.tokenizer.encode(x, special_tokens=False) for x in OPENINGS}
    chosen = [opening for opening, _ in zip(cycle(OPENINGS), range(most), strict=False)]
    # With one limit for all, the engine keeps their order, in which the openings take turns.
    limit = min(len(before) + LONGEST, engine.setup.limits.max_model_len)
    requests = []
    for number, ids in enumerate(map(openings.__getitem__, chosen)):
        params = SamplingParams(top_p=0.95, max_tokens=limit - len(ids), seed=seed << 32 | number)
        requests.append(engine.requests.build(ids, params))
    texts: dict[str, None] = {}
    with closing(engine.complete(requests)) as ended:
        for index, result in ended:
            if result.finish_reason == "stop":
                texts[chosen[index] + result.text] = None
            if not go_on():
                break
    return list(texts)


def _as_prompts(label: str, texts: list[str]) -> list[FilePrompt]:
    return [FilePrompt(f"{label} {number}", user_turn(x)) for number, x in enumerate(texts, 1)]

"""Write the prompts that the bundled head is trained on.

Public prompt sets lean towards maths and code, so this takes some rows of each. It adds general
requests from `general_prompts.toml`, and requests that the model makes up itself.
"""

import json
import random
import tomllib
from pathlib import Path
from typing import Annotated

import typer

import jspec
from jspec.engine.drafter_choice import BUNDLED_MODEL

GENERAL = Path(__file__).with_name("general_prompts.toml")
ROWS_BY_SOURCE = {
    "gsm8k_train": 350,
    "gpteacher_codegen": 400,
    "gpteacher_roleplay": 700,
    "self_instruct_seed": 200,
    "self_instruct_user": 300,
}
# An instruction-tuned model that is given the start of a user's turn writes the rest of it.
USER_TURN = "<|im_start|>user\n"
OPENINGS = [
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
]
TRIES_BY_OPENING = 80


def general_prompts() -> list[str]:
    prompts = []
    for table in tomllib.loads(GENERAL.read_text(encoding="utf-8")).values():
        subjects = table["subjects"]
        if isinstance(subjects, str):
            subjects = [" ".join(subject.split()) for subject in subjects.split(",")]
        prompts += [form.format(subject) for form in table["forms"] for subject in subjects]
    return prompts


def made_up_prompts() -> list[str]:
    llm = jspec.LLM(BUNDLED_MODEL, drafter=None, max_num_seqs=32)
    params = jspec.SamplingParams(top_p=0.95, max_tokens=64, seed=0, n=TRIES_BY_OPENING)
    results = llm.generate([USER_TURN + opening for opening in OPENINGS], params)
    whole = (
        OPENINGS[index // TRIES_BY_OPENING] + result.text
        for index, result in enumerate(results)
        if result.finish_reason == "stop"
    )
    return list(dict.fromkeys(whole))


def main(
    public: Annotated[Path, typer.Argument(help="JSONL with `source` and `prompt`.")], out: Path
) -> None:
    pool = [json.loads(line) for line in public.read_bytes().splitlines()]
    rows = [{"source": "model_written", "prompt": text} for text in general_prompts()]
    rows += [{"source": "made_up", "prompt": text} for text in made_up_prompts()]
    for source, count in ROWS_BY_SOURCE.items():
        rows += [row for row in pool if row["source"] == source][-count:]
    random.Random(0).shuffle(rows)
    out.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


if __name__ == "__main__":
    typer.run(main)

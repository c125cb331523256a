"""Write the prompts that the bundled head is trained on.

Public prompt sets lean towards maths and code, so this takes some rows of each. It adds general
requests from `general_prompts.toml`, and requests that the model makes up itself. With `--second`,
it writes those of the head's second run: `more_prompts.toml`, and public rows that the first left.
"""

import json
import random
import tomllib
from pathlib import Path
from typing import Annotated

import typer

import jspec
from jspec.families.known_models import SMOLLM2_135M

GENERAL = Path(__file__).with_name("general_prompts.toml")
MORE = GENERAL.with_name("more_prompts.toml")
SECOND_ROWS = {"gsm8k_train": 150, "gpteacher_codegen": 250, "gpteacher_roleplay": 450}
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


def written_prompts(path: Path) -> list[str]:
    prompts = []
    for table in tomllib.loads(path.read_text(encoding="utf-8")).values():
        subjects = table["subjects"]
        if isinstance(subjects, str):
            subjects = [" ".join(subject.split()) for subject in subjects.split(",")]
        prompts += [form.format(subject) for form in table["forms"] for subject in subjects]
    return prompts


def made_up_prompts() -> list[str]:
    llm = jspec.LLM(SMOLLM2_135M.name, drafter=None, max_num_seqs=32)
    params = jspec.SamplingParams(top_p=0.95, max_tokens=64, seed=0, n=TRIES_BY_OPENING)
    results = llm.generate([USER_TURN + opening for opening in OPENINGS], params)
    whole = (
        OPENINGS[index // TRIES_BY_OPENING] + result.text
        for index, result in enumerate(results)
        if result.finish_reason == "stop"
    )
    return list(dict.fromkeys(whole))


def main(
    public: Annotated[Path, typer.Argument(help="JSONL with `source` and `prompt`.")],
    out: Path,
    second: bool = False,
) -> None:
    pool = [json.loads(line) for line in public.read_bytes().splitlines()]
    written = written_prompts(MORE if second else GENERAL)
    rows = [{"source": "model_written", "prompt": text} for text in written]
    if not second:
        rows += [{"source": "made_up", "prompt": text} for text in made_up_prompts()]
    for source, count in (SECOND_ROWS if second else ROWS_BY_SOURCE).items():
        own = [row for row in pool if row["source"] == source]
        rows += own[:count] if second else own[-count:]
    random.Random(0).shuffle(rows)
    out.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


if __name__ == "__main__":
    typer.run(main)

"""Write the prompts that the bundled head is trained on.

Public prompt sets lean towards maths and code, so this takes a few rows of each, and adds general
requests from `general_prompts.toml`.
"""

import json
import random
import tomllib
from pathlib import Path
from typing import Annotated

import typer

GENERAL = Path(__file__).with_name("general_prompts.toml")
GENERAL_ROWS = 850
ROWS_BY_SOURCE = {
    "gsm8k_train": 230,
    "gpteacher_codegen": 250,
    "gpteacher_roleplay": 300,
    "self_instruct_seed": 200,
    "self_instruct_user": 300,
}


def general_prompts() -> list[str]:
    return [
        form.format(subject.strip())
        for table in tomllib.loads(GENERAL.read_text(encoding="utf-8")).values()
        for form in table["forms"]
        for subject in table["subjects"].split(",")
    ]


def main(
    public: Annotated[Path, typer.Argument(help="JSONL with `source` and `prompt`.")], out: Path
) -> None:
    random.seed(0)
    pool = [json.loads(line) for line in public.read_bytes().splitlines()]
    general = random.sample(general_prompts(), GENERAL_ROWS)
    rows = [{"source": "model_written", "prompt": text} for text in general]
    for source, count in ROWS_BY_SOURCE.items():
        rows += [row for row in pool if row["source"] == source][:count]
    random.shuffle(rows)
    out.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


if __name__ == "__main__":
    typer.run(main)

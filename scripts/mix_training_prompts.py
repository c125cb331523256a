"""Write the prompts that the bundled head is trained on.

Public prompt sets lean towards maths and code, so this takes some rows of each. It adds general
requests from `general_prompts.toml`, and requests that the model makes up itself. With `--second`,
it writes those of the head's second run: `more_prompts.toml`, and public rows that the first left.
"""

import json
import random
from pathlib import Path
from typing import Annotated

import typer

import jspec
from jspec.api.llm import engine_of
from jspec.families.known_models import SMOLLM2_135M
from jspec.text.templates import NO_OPTIONS
from jspec.training.own_prompts import GENERAL, MORE, from_templates, write_prompts

SECOND_ROWS = {"gsm8k_train": 150, "gpteacher_codegen": 250, "gpteacher_roleplay": 450}
ROWS_BY_SOURCE = {
    "gsm8k_train": 350,
    "gpteacher_codegen": 400,
    "gpteacher_roleplay": 700,
    "self_instruct_seed": 200,
    "self_instruct_user": 300,
}


def made_up_prompts() -> list[str]:
    llm = jspec.LLM(SMOLLM2_135M.name, drafter=None, max_num_seqs=32)
    return write_prompts(engine_of(llm), NO_OPTIONS, 0, lambda: True, most=800)


def main(
    public: Annotated[Path, typer.Argument(help="JSONL with `source` and `prompt`.")],
    out: Path,
    second: bool = False,
) -> None:
    pool = [json.loads(line) for line in public.read_bytes().splitlines()]
    written = from_templates(MORE if second else GENERAL)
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

"""Write the prompts that the bundled head is trained on.

Public prompt sets lean towards maths and code, so this takes a few rows of each and adds requests
that the model writes itself: given its chat template up to the start of a user turn, an
instruction-tuned model samples a plausible user message.
"""

import json
import random
from pathlib import Path
from typing import Annotated

import typer
from tqdm import tqdm

from jspec.checkpoints.tokenizer import Tokenizer
from jspec.checkpoints.verifier import Checkpoint
from jspec.training.answers import Question, answer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
USER_TURN = "<|im_start|>user\n"
ROWS_BY_SOURCE = {
    "gsm8k_train": 550,
    "gpteacher_codegen": 650,
    "gpteacher_roleplay": 800,
    "self_instruct_seed": 200,
    "self_instruct_user": 300,
}
# Most requests start freely; the rest start with one of these, which widens the mix.
OPENINGS = [""] * 12 + [
    *("Write a", "Write an", "Explain", "Describe", "What are", "What is", "How do", "Why"),
    *("Imagine", "Can you", "Create a", "Compare", "Summarize", "List", "Given the", "If"),
]


def model_written(count: int) -> list[str]:
    """Return `count` different user messages that the model finished by itself."""
    checkpoint = Checkpoint.open(MODEL)
    tokenizer = Tokenizer(checkpoint.folder)
    starts = [tokenizer.encode(USER_TURN + opening) for opening in OPENINGS]
    questions = [Question(n, random.choice(starts), n, temperature=0.9) for n in range(10 * count)]
    ends = checkpoint.end_token_ids
    found: dict[str, None] = {}
    with tqdm(total=count, unit="prompt") as progress:
        for _, (start, rest, _) in answer(checkpoint.load(), (), questions, ends, 64, 64):
            data = b"".join(tokenizer.token_bytes(int(i)) for i in [*start, *rest[:-1]])
            text = data.decode(errors="ignore").removeprefix(USER_TURN).strip()
            if rest[-1] in ends and len(text.split()) >= 5:
                found[text] = None
            progress.update(len(found) - progress.n)
            if len(found) == count:
                break
    return list(found)


def main(
    public: Annotated[Path, typer.Argument(help="JSONL with `source` and `prompt`.")],
    out: Path,
    written: Annotated[int, typer.Option(help="Prompts for the model to write.")] = 2600,
) -> None:
    random.seed(0)
    pool = [json.loads(line) for line in public.read_bytes().splitlines()]
    rows = [{"source": "model_written", "prompt": text} for text in model_written(written)]
    for source, count in ROWS_BY_SOURCE.items():
        rows += [row for row in pool if row["source"] == source][:count]
    random.shuffle(rows)
    out.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


if __name__ == "__main__":
    typer.run(main)

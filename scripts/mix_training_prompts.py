"""Write the prompts that the bundled head is trained on.

Public prompt sets lean towards maths and code, so this takes a few rows of each and adds requests
that the model writes itself: given its chat template up to the start of a user turn, an
instruction-tuned model samples a plausible user message. Needs the `test` extra, for torch.
"""

import json
import random
from pathlib import Path
from typing import Annotated

import torch
import typer
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    found: dict[str, None] = {}
    with tqdm(total=count, unit="prompt") as progress:
        while len(found) < count:
            start = tokenizer("<|im_start|>user\n" + random.choice(OPENINGS), return_tensors="pt")
            rows = model.generate(
                **start, do_sample=True, top_k=100, max_new_tokens=56, num_return_sequences=64
            )
            for row in rows.tolist():
                text = tokenizer.decode(row, skip_special_tokens=True).removeprefix("user\n")
                if tokenizer.eos_token_id in row and len(text.split()) >= 5:
                    found[text.strip()] = None
            progress.update(len(found) - progress.n)
    return list(found)[:count]


def main(
    public: Annotated[Path, typer.Argument(help="JSONL with `source` and `prompt`.")],
    out: Path,
    written: Annotated[int, typer.Option(help="Prompts for the model to write.")] = 2000,
) -> None:
    random.seed(0)
    torch.manual_seed(0)
    pool = [json.loads(line) for line in public.read_text(encoding="utf-8").splitlines()]
    rows = [{"source": "model_written", "prompt": text} for text in model_written(written)]
    for source, count in ROWS_BY_SOURCE.items():
        rows += [row for row in pool if row["source"] == source][:count]
    random.shuffle(rows)
    out.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


if __name__ == "__main__":
    typer.run(main)

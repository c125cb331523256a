"""The prompts and settings that the sections share."""

import json
import shutil
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from comparison.timing import Prompts
from jspec import LLM, SamplingParams
from jspec.api.llm import engine_of
from jspec.text.prompt_files import read_prompts

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TOKENS = 128
GREEDY = SamplingParams(temperature=0, max_tokens=TOKENS)
SAMPLED = SamplingParams(top_k=40, top_p=0.95, max_tokens=TOKENS)
SIDE_PROMPTS = 10  # for each figure at batch 1 that is not a headline

# The peers reuse no prefix, so neither does jspec.
load = partial(LLM, max_num_seqs=1, max_model_len=1024, enable_prefix_caching=False)


@dataclass(frozen=True)
class Inputs:
    folder: Path
    every: int
    llama_server: str | None
    baseline: Path | None  # another checkout of jspec

    @property
    def llama_program(self) -> str | None:
        if not (program := self.llama_server or shutil.which("llama-server")):
            print("llama-server was not found, and is left out.", file=sys.stderr)
        return program

    def texts(self, name: str) -> list[str]:
        return [x.messages[-1]["content"] for x in read_prompts(self.folder / f"{name}.jsonl")]

    def prompts(self, llm: LLM, name: str = "mt_bench", count: int | None = None) -> Prompts:
        """Return all, or `count` that are evenly spread."""
        found = read_prompts(self.folder / f"{name}.jsonl")
        return [
            engine_of(llm).setup.reader.chat(x.messages).ids
            for x in found[:: max(len(found) // (count or len(found)), 1)]
        ]

    @property
    def categories(self) -> list[str]:
        lines = (self.folder / "mt_bench.jsonl").read_bytes().splitlines()
        return [json.loads(line).get("category", "") for line in lines if line.strip()]

"""Measure SmolVLM's bundled head and vision tower, on the held-out pictures of draw_pictures.py.

Decoding is greedy, at batch 1, with splitting off. The modes take turns. This needs torch.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from oracles.reference import transformers_model
from oracles.variants import blinded

from jspec import LLM, SamplingParams
from jspec.api.llm import engine_of, llm_over
from jspec.api.outputs import total
from jspec.text.prompt_files import read_prompts
from jspec.tools.bench import in_turns

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
GREEDY = SamplingParams(temperature=0, max_tokens=128)
TOWER_TURNS = 7


def tower_seconds(llm: LLM) -> dict[str, float]:
    import torch

    verifier = engine_of(llm).models.verifier
    assert verifier.vision is not None
    tile = verifier.vision.blank()
    tile = tile._replace(patches=np.random.default_rng(0).standard_normal(tile.patches.shape, "f"))

    def timed(encode: Callable[[], object], _: object) -> float:
        started = time.perf_counter()
        with torch.inference_mode():
            encode()
        return time.perf_counter() - started

    modes = {"jspec": partial(timed, partial(engine_of(llm).core.runner.encode_image, tile))}
    for dtype in ("bfloat16", "float32"):
        model = transformers_model(MODEL, dtype).model
        pixels = torch.randn(1, 1, 3, 512, 512, dtype=model.dtype)
        modes[f"transformers {dtype}"] = partial(timed, partial(model.get_image_features, pixels))
    turns = in_turns(modes, range(1 + TOWER_TURNS))
    return {name: statistics.median(seconds[1:]) for name, seconds in turns.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, help="held_out.jsonl")
    prompts = read_prompts(parser.parse_args().prompts)
    options = {"do_image_splitting": False}
    load = partial(
        LLM,
        MODEL,
        max_num_seqs=1,
        max_model_len=512,
        enable_prefix_caching=False,
        mm_processor_kwargs=options,
    )
    default = load()
    chain = load(drafter="bundled", num_draft_tokens=4)
    llms = {
        "plain": llm_over(engine_of(default).without_drafter()),
        "default": default,
        "head, 4 drafts": chain,
        "head, 4 drafts, zeroed features": blinded(chain),
    }
    for llm in llms.values():
        llm.warmup()
    modes = {name: partial(llm.chat, params=GREEDY) for name, llm in llms.items()}
    results = in_turns(modes, [prompt.messages for prompt in prompts])
    plain = [x for (x,) in results["plain"]]
    report: dict[str, Any] = {"tower_seconds": tower_seconds(default)}
    for name, answers in results.items():
        for kind in ("photograph", "drawing", "all"):
            chosen = [i for i, x in enumerate(prompts) if kind in ("all", x.columns["kind"])]
            stats = total(answers[i][0].stats for i in chosen)
            report[f"{name}; {kind}"] = {
                "acceptance_length": stats.mean_acceptance_length,
                "tokens_per_second_after_prefill": stats.num_output_tokens / stats.decode_seconds,
                "tokens_per_second": stats.tokens_per_second,
                "tokens": stats.num_output_tokens,
                "plain_ids": sum(answers[i][0].token_ids == plain[i].token_ids for i in chosen),
            }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()

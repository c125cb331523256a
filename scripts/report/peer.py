"""transformers with a static cache, on random bfloat16 weights in the same shapes."""

import math
import statistics
import time
from itertools import pairwise
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from report.runner import Json, Results

NEW_TOKENS = 24
CHUNK_TOKENS = 16_384  # of prefill, over all rows, which bounds its memory


def measure(config: dict[str, Any], rows: int, context: int, tiny: bool, mode: str) -> Results:
    gpu = torch.cuda.is_available()
    if not gpu and not tiny:
        raise RuntimeError("torch finds no GPU here. To rehearse on the CPU, pass --tiny.")
    yield {"device": torch.cuda.get_device_name() if gpu else "cpu"}
    # Prefill comes in equal chunks, since each other length would be compiled too.
    chunks = 2 if tiny else math.ceil(rows * context / CHUNK_TOKENS)
    chunk = (context - NEW_TOKENS) // chunks
    with torch.device("cuda" if gpu else "cpu"):
        settings = AutoConfig.for_model(**config, bos_token_id=None, eos_token_id=None)
        model = AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).eval()
        prompts = torch.randint(config["vocab_size"], (rows, chunks * chunk))
    width = config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    if gpu and 4 * width * rows * context > (free := torch.cuda.mem_get_info()[0]):
        yield {"does_not_fit": f"The device has {free:,} bytes beside the weights."}
        return
    # With a static cache on a GPU, `generate` compiles unless told not to, with CUDA graphs.
    size = chunk if chunks > 1 else None
    yield _time(model, prompts, disable_compile=mode == "eager", prefill_chunk_size=size)


def _time(model: Any, prompts: torch.Tensor, **options: Any) -> Json:
    """Generate greedily twice. Whatever the first call takes longer counts as compile time."""
    rows, length = prompts.shape

    def generate() -> list[float]:
        """Return when the call began, and when each token's logits were ready."""
        times = [time.perf_counter()]

        def note(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            logits[
                0, 0
            ].item()  # This waits for the device, as `generate` does at each step anyway.
            times.append(time.perf_counter())
            return logits

        model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=False,
            max_new_tokens=NEW_TOKENS,
            cache_implementation="static",
            logits_processor=[note],
            **options,
        )
        return times

    first = generate()
    second = generate()
    return {
        "step_seconds": statistics.median(b - a for a, b in pairwise(second[1:])),
        "prefill_tokens_per_second": rows * length / (second[1] - second[0]),
        "compile_seconds": max((first[-1] - first[0]) - (second[-1] - second[0]), 0),
        "peak_bytes": torch.cuda.max_memory_allocated() if prompts.is_cuda else None,
    }

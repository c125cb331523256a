"""Measuring speculative against plain decoding."""

import os
import platform
import statistics
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from typing import Any, TypeVar

import jax
from tqdm.auto import tqdm

from jspec.api.llm_engine import LLMEngine
from jspec.api.outputs import Completion, total
from jspec.api.params import SamplingParams
from jspec.api.requests import Request
from jspec.errors import JspecError
from jspec.loading.plans import choose_plans
from jspec.ops.attention import pages_for
from jspec.text.conversations import user_turn
from jspec.text.prompt_files import FilePrompt
from jspec.text.templates import NO_OPTIONS, ChatOptions

Key = TypeVar("Key")
Item = TypeVar("Item")
Result = TypeVar("Result")

FORMAT_VERSION = 1
DRAFT_LENGTHS = (1, 2, 3, 4, 6)
BUILT_IN_PROMPTS = [
    FilePrompt(f"Built-in prompt {number}", user_turn(text))
    for number, text in enumerate(
        [
            "Explain why the seasons change, for a curious ten-year-old.",
            "Write a Python function that merges two sorted lists.",
            "A shop sells pens at $3 and notebooks at $7. What do 4 pens and 3 notebooks cost?",
            "Write a short, polite email that moves a meeting from Monday to Thursday.",
            "What are the main differences between a virus and a bacterium?",
        ],
        start=1,
    )
]


def requests_for(
    engine: LLMEngine,
    prompts: Sequence[FilePrompt],
    params: SamplingParams,
    options: ChatOptions = NO_OPTIONS,
) -> list[Request]:
    """Check every prompt, so that a bad one is found before any is timed."""
    return [engine.requests.from_file(prompt, params, options) for prompt in prompts]


def warm_up(engine: LLMEngine, requests: Sequence[Request]) -> None:
    """Run the shortest and the longest prompt, since a program's first call is slow."""
    for choose in (min, max):
        request = choose(requests, key=lambda x: len(x.prompt))
        # Under a salt of its own, it teaches the drafter nothing about the prompts that are timed.
        request = request._replace(params=replace(request.params, cache_salt="warm-up"))
        next(engine.run([engine.job(request, streaming=True)]))
        while engine.busy:
            engine.step()


def in_turns(
    modes: Mapping[Key, Callable[[Item], Result]], items: Sequence[Item]
) -> dict[Key, list[Result]]:
    """Run every mode on each item. They take turns to go first, so that noise favours none."""
    names = deque(modes)
    results: dict[Key, list[Result]] = {name: [] for name in names}
    for item in tqdm(items, "Benchmarking"):
        for name in names:
            results[name].append(modes[name](item))
        names.rotate()
    return results


def with_chain(engine: LLMEngine, length: int) -> LLMEngine:
    """Return `engine` as if it were loaded with `num_draft_tokens=length`."""
    if not length:
        return engine.without_drafter()
    rule = "auto" if engine.plan.shape.ends_early else engine.plan.verification
    return engine.variant(plans=choose_plans(length, rule, engine.plan.kernels))


def benchmark(
    engine: LLMEngine,
    prompts: Sequence[FilePrompt],
    params: SamplingParams,
    lengths: Sequence[int] = (),
    options: ChatOptions = NO_OPTIONS,
) -> dict[str, Any]:
    """Run each prompt alone with and without drafts, and with chains of `lengths`."""
    if engine.plan.shape.nodes == 0:
        raise JspecError("The benchmark compares drafting with plain decoding; give a drafter.")
    requests = requests_for(engine, prompts, params, options)
    # Each mode has a cache, just large enough. Reuse would flatter a prompt that was warmed up.
    pages = 1 + pages_for(longest := max(request.limit for request in requests))
    limits = replace(engine.setup.limits, max_model_len=longest, pages=pages, first_pages=pages)
    engine = engine.variant(limits=limits, prefix_caching=False)
    modes: dict[int | None, LLMEngine] = {None: engine}
    most = engine.models.drafter.most_drafts
    modes |= {n: with_chain(engine, n) for n in (0, *lengths) if most is None or n <= most}
    for mode in modes.values():
        warm_up(mode, requests)

    def run(mode: LLMEngine, index: int) -> Completion:
        request = requests[index]
        request = request if mode.plan.shape.nodes else request._replace(prediction=())
        ((_, result),) = mode.complete([request])
        if result.error:
            raise JspecError(f"{prompts[index].where}: {result.error}")
        return result

    results = in_turns(
        {key: partial(run, mode) for key, mode in modes.items()}, range(len(prompts))
    )
    speculative = results.pop(None)
    plain = results[0]
    fast, slow = (total(result.stats for result in results) for results in (speculative, plain))
    pairs = list(zip(speculative, plain, strict=True))
    return {
        "format_version": FORMAT_VERSION,
        "setup": engine.setup.description,
        "sampling": asdict(params),
        "environment": environment(),
        "num_prompts": len(prompts),
        "num_output_tokens": fast.num_output_tokens,
        "num_drafts": fast.num_drafts,
        "num_draft_tokens": fast.num_draft_tokens,
        "num_accepted_tokens": fast.num_accepted_tokens,
        "mean_acceptance_length": fast.mean_acceptance_length,
        "acceptance_by_position": fast.acceptance_by_position,
        "num_rounds_by_draft_size": fast.num_rounds_by_draft_size,
        "tokens_per_second": fast.tokens_per_second,
        "tokens_per_second_by_draft_length": {
            length: total(x.stats for x in completions).tokens_per_second
            for length, completions in results.items()
        },
        "plain_num_output_tokens": slow.num_output_tokens,
        "plain_tokens_per_second": slow.tokens_per_second,
        "speedup": fast.tokens_per_second / slow.tokens_per_second,
        "median_speedup": statistics.median(
            a.stats.tokens_per_second / b.stats.tokens_per_second for a, b in pairs
        ),
        "num_identical_outputs": sum(a.token_ids == b.token_ids for a, b in pairs),
    }


def environment() -> dict[str, Any]:
    return {
        "device": jax.devices()[0].device_kind,
        "machine": platform.machine(),
        "cpu_count": os.cpu_count(),
        "python": platform.python_version(),
        "jax": jax.__version__,
        "jspec": version("jspec"),
    }

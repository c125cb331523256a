"""Timing several ways to answer the same prompts, in one interleaved run."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from jspec import LLM, SamplingParams
from jspec.api.llm import engine_of, llm_over
from jspec.api.outputs import Stats, total
from jspec.tools.bench import in_turns

Prompts = list[list[int]]  # that are given together
Json = dict[str, Any]


class Answers(NamedTuple):
    token_ids: list[list[int]]
    stats: Sequence[Stats] = ()
    seconds: float = 0.0

    @property
    def tokens(self) -> int:
        return sum(map(len, self.token_ids))


Mode = Callable[[Prompts], Answers]


def ours(llm: LLM, params: SamplingParams) -> Mode:
    """Each prompt has a seed of its own, which is the same in every mode.

    A prompt that comes again gets another salt, so that the drafter has not learned its answer.
    """
    seen = Counter[tuple[int, ...]]()

    def answer(prompts: Prompts) -> Answers:
        seen.update(map(tuple, prompts))
        each = [replace(params, seed=sum(x), cache_salt=str(seen[tuple(x)])) for x in prompts]
        results = llm.generate(prompts, each)
        return Answers([x.token_ids for x in results], [x.stats for x in results])

    llm.warmup()
    return answer


def with_and_without(llm: LLM, params: SamplingParams) -> dict[str, Mode]:
    return {
        "speculative": ours(llm, params),
        "plain": ours(llm_over(engine_of(llm).without_drafter()), params),
    }


def race(modes: Mapping[str, Mode], groups: Sequence[Prompts]) -> dict[str, list[Answers]]:
    """Times are the caller's, so they include prefill and all work on the host."""

    def timed(mode: Mode, prompts: Prompts) -> Answers:
        started = time.perf_counter()
        return mode(prompts)._replace(seconds=time.perf_counter() - started)

    for mode in modes.values():
        mode([list(range(1000, 1032))])  # These stray words teach a drafter nothing of use.
    return in_turns({name: partial(timed, mode) for name, mode in modes.items()}, groups)


def speed(run: Sequence[Answers]) -> float:
    return sum(x.tokens for x in run) / sum(x.seconds for x in run)


def all_stats(run: Sequence[Answers]) -> Stats:
    return total(stats for answers in run for stats in answers.stats)


def compared(fast: Sequence[Answers], slow: Sequence[Answers]) -> Json:
    pairs = list(zip(fast, slow, strict=True))
    stats = all_stats(fast)
    texts = [pair for a, b in pairs for pair in zip(a.token_ids, b.token_ids, strict=True)]
    return {
        "num_prompts": len(texts),
        "tokens_per_second": speed(fast),
        "other_tokens_per_second": speed(slow),
        "ratio": speed(fast) / speed(slow),
        "median_ratio": statistics.median(speed([a]) / speed([b]) for a, b in pairs),
        "mean_acceptance_length": stats.mean_acceptance_length,
        "num_rounds_by_draft_size": stats.num_rounds_by_draft_size,
        "num_identical_outputs": sum(a == b for a, b in texts),
    }


def summary(
    llm: LLM, runs: Mapping[str, Sequence[Answers]], pairs: Sequence[tuple[str, str]]
) -> Json:
    """Return each mode's speed, the ratio of each pair, and where jspec's own modes spend time."""
    own = {name: all_stats(run) for name, run in runs.items() if run[0].stats}
    return {
        "setup": engine_of(llm).setup.description,
        "tokens_per_second": {name: speed(run) for name, run in runs.items()},
        "ratios": {f"{a} / {b}": compared(runs[a], runs[b]) for a, b in pairs},
        "round_seconds": {name: round_seconds(stats) for name, stats in own.items()},
        "prefill_seconds": {name: x.prefill_seconds / len(runs[name]) for name, x in own.items()},
    }


def round_seconds(stats: Stats) -> float:
    return stats.decode_seconds / sum(stats.num_rounds_by_draft_size.values())


def against_plain(modes: Mapping[str, Mode], groups: Sequence[Prompts]) -> Json:
    runs = race(modes, groups)
    return compared(runs["speculative"], runs["plain"])


def alone(prompts: Prompts) -> list[Prompts]:
    return [[prompt] for prompt in prompts]

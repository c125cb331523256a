"""Timing engines on a few built-in questions, with which a load chooses its drafter."""

import warnings
from collections.abc import Sequence

from jspec.api.llm_engine import LLMEngine
from jspec.api.outputs import Stats, total
from jspec.api.params import SamplingParams
from jspec.loading.compilation import announcing_compilation
from jspec.loading.head_trials import questions
from jspec.loading.setup import Setup

TOKENS = 48
ENOUGH_SECONDS = 15.0  # after which no further question is begun


@announcing_compilation("a round for each drafter")
def race(setups: Sequence[Setup]) -> list[float]:
    """Return the tokens a second of each. They take turns, since a machine's speed drifts."""
    engines = [LLMEngine(setup) for setup in setups]
    room = setups[0].limits.max_model_len // 2
    prompts = [x.prompt[-room:] or [0] for x in questions(setups[0].reader, setups[0].verifier)]

    def answer(engine: LLMEngine, prompt: list[int], count: int) -> Stats:
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        ((_, result),) = engine.complete([engine.requests.build(prompt, params)])
        return result.stats

    runs: list[list[Stats]] = [[] for _ in engines]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about the losers
        for engine in engines:
            answer(engine, prompts[0][:4], 2)  # A program's first call is slow.
        for prompt in prompts:
            for engine, run in zip(engines, runs, strict=True):
                run.append(answer(engine, prompt, TOKENS))
            if total(x for run in runs for x in run).decode_seconds >= ENOUGH_SECONDS:
                break
    return [total(run).tokens_per_second for run in runs]

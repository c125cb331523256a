"""The sections on the engine: reused prefixes, what compiles, and how long that takes."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from deployments import Deployment, abstract_call, build
from jax.experimental.compilation_cache import compilation_cache
from model_shapes import SMOLLM2_135M

from comparison import peers
from comparison.inputs import GREEDY, SIDE_PROMPTS, SMALL_MODEL, TOKENS, Inputs, load
from comparison.timing import Json, alone, compared, ours, race
from jspec import LLM, SamplingParams
from jspec.api.llm import engine_of
from jspec.decoding import programs
from jspec.loading.kernel_choice import choose_kernels
from jspec.loading.plans import choose_plans
from jspec.tools.bench import in_turns

DOCUMENT_TOKENS = 1500
TURNS = 5
SERVE = ["serve", "--port", "0"]


def _seconds(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _ratio(times: dict[str, list[float]]) -> Json:
    """Divide the first mode's times by the second's, turn by turn."""
    ratios = np.divide.reduce(list(times.values()))
    medians = {f"{name}, seconds": statistics.median(own) for name, own in times.items()}
    return medians | {"ratio": float(np.median(ratios)), "range": [ratios.min(), ratios.max()]}


@contextmanager
def _compilations() -> Iterator[list[str]]:
    """Yield the names of the programs that compile, or that are read from JAX's cache."""
    names: list[str] = []

    def note(event: str, duration_secs: float, **details: Any) -> None:
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def reuse(inputs: Inputs) -> Json:
    """With default settings. Each run has a document of its own, so it starts with no prefix."""
    llm = LLM(SMALL_MODEL)
    rng = np.random.default_rng(0)
    tokenizer = llm.tokenizer
    short = SamplingParams(max_tokens=16, ignore_eos=True, seed=0)
    text = tokenizer.encode(" ".join(inputs.texts("gsm8k")))
    starts = iter(range(0, len(text) - DOCUMENT_TOKENS, 100))

    def first_turn() -> list[dict[str, str]]:
        document = tokenizer.decode(text[(start := next(starts)) : start + DOCUMENT_TOKENS])
        return [{"role": "user", "content": f"{document}\n\nWhat is this text about?"}]

    def answer(chat: list[dict[str, str]]) -> tuple[float, str]:
        started = time.perf_counter()
        stream = llm.stream(chat, short)
        first = next(stream)
        seconds = time.perf_counter() - started
        return seconds, first.text + "".join(chunk.text for chunk in stream)

    def with_limit(max_tokens: int | None, _: int) -> float:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        return _seconds(lambda: llm.chat(question, replace(GREEDY, max_tokens=max_tokens)))

    # This comes before the warm-up, as in a script that only calls `chat`.
    limits = {"no limit": partial(with_limit, None), "128": partial(with_limit, 128)}
    in_turns(limits, range(2))
    report = {"max_tokens": _ratio(in_turns(limits, range(4 * TURNS)))}
    llm.warmup()

    turns: dict[str, list[float]] = {"second turn": [], "first turn": []}
    for _ in range(TURNS):
        seconds, reply = answer(chat := first_turn())
        chat += [{"role": "assistant", "content": reply}]
        chat += [{"role": "user", "content": "Which of its questions is the hardest?"}]
        turns["first turn"].append(seconds)
        turns["second turn"].append(answer(chat)[0])
    report["first_token"] = _ratio(turns)

    def samples(n: int, _: int) -> float:
        return _seconds(partial(llm.chat, first_turn(), replace(short, n=n)))

    report["samples"] = _ratio(
        in_turns({f"n={n}": partial(samples, n) for n in (8, 1)}, range(TURNS))
    )
    lengths = np.geomspace(1, 4000, 200).astype(int) // rng.choice([1, 4, 16], 200) + 1
    prompts = [text[:length] for length in rng.permutation(lengths)]
    with _compilations() as compiled:
        for group in np.split(np.arange(200), np.cumsum(np.arange(1, 19))):
            each = [SamplingParams(max_tokens=int(rng.integers(1, 9))) for _ in group]
            llm.generate([prompts[index] for index in group], each)
    return report | {"compilations_in_200_requests": len(compiled)}


def warm_up(_: Inputs) -> Json:
    """Count the programs of `warmup()`, for two sizes of batch and of context."""
    report = {}
    for slots, length in ((8, None), (64, 1024)):
        llm = LLM(SMALL_MODEL, max_num_seqs=slots, max_model_len=length)
        jax.clear_caches()
        with _compilations() as compiled:
            llm.warmup()
        context = engine_of(llm).setup.limits.max_model_len
        report[f"{slots} slots of {context} tokens"] = {
            "programs": len(compiled),
            "names": compiled,
        }
    return report


def depth(_: Inputs) -> Json:
    """Trace and compile XLA's usual round for SmolLM2-135M's widths, with no cache of programs."""
    sampling, kernels = choose_kernels("xla")
    plan = choose_plans(None, "auto", sampling)[-2]
    kept = jax.config.values["jax_enable_compilation_cache"]

    def seconds(layers: int, _: int) -> float:
        models = build(Deployment(SMOLLM2_135M), kernels, layers=layers)
        arguments = abstract_call(models, rows=1, capacity=1024)
        jax.clear_caches()
        return _seconds(lambda: programs.rounds.lower(*arguments, plan).compile())

    try:
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
        return _ratio(in_turns({f"{n} layers": partial(seconds, n) for n in (60, 6)}, range(3)))
    finally:
        jax.config.update("jax_enable_compilation_cache", kept)
        compilation_cache.reset_cache()


def seconds_to_start(
    arguments: list[str], checkout: Path | None, variables: dict[str, str]
) -> float:
    """Time a command until its first output, or a server until it answers."""
    command = [sys.executable, "-m", "jspec", *arguments]
    serves = arguments == SERVE
    options: Any = {"stderr" if serves else "stdout": subprocess.PIPE}
    started = time.perf_counter()
    with subprocess.Popen(command, cwd=checkout, env=variables, **options) as child:
        output: Any = child.stderr or child.stdout
        ready = any(b"Serving on" in line for line in output) if serves else output.read(1)
        elapsed = time.perf_counter() - started
        child.kill()
    if not ready:
        raise SystemExit(f"jspec {arguments[0]} ended before it was ready.")
    return elapsed


def baseline(inputs: Inputs) -> Json:
    """Batch 1 against another checkout of jspec, which runs in a process of its own."""
    if inputs.baseline is None:
        print("No --baseline was given, so that section is left out.", file=sys.stderr)
        return {}
    report = {}
    for name, drafter in (("speculative", "auto"), ("plain", None)):
        llm = load(SMALL_MODEL, drafter=drafter)
        with peers.other_checkout(inputs.baseline, drafter, TOKENS) as theirs:
            prompts = alone(inputs.prompts(llm, count=SIDE_PROMPTS))
            report[name] = compared(
                *race({"ours": ours(llm, GREEDY), "theirs": theirs}, prompts).values()
            )
    return report

"""The sections of the comparison. Each returns its part of the report."""

import math
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import product
from tempfile import TemporaryDirectory
from typing import Any, get_args

import jax
import numpy as np
from huggingface_hub.constants import HF_HOME
from scipy import stats

from comparison import agents, any_model, cpu, engine, peers
from comparison.inputs import (
    GREEDY,
    LARGE_MODEL,
    SAMPLED,
    SIDE_PROMPTS,
    SMALL_MODEL,
    TOKENS,
    Inputs,
    load,
)
from comparison.structured import structured
from comparison.timing import (
    Json,
    Prompts,
    against_plain,
    all_stats,
    alone,
    compared,
    ours,
    race,
    summary,
    with_and_without,
)
from jspec import SamplingParams
from jspec.api.llm import engine_of, llm_over
from jspec.api.outputs import total
from jspec.decoding.state import Verification
from jspec.drafters.eagle import EagleDrafter


def _by_category(items: list[Any], categories: list[str]) -> dict[str, list[Any]]:
    pairs = list(zip(categories, items, strict=True))
    return {name: [x for own, x in pairs if own == name] for name in dict.fromkeys(categories)}


def headline(inputs: Inputs) -> Json:
    llm = load(SMALL_MODEL)
    int8 = load(SMALL_MODEL, quantization="int8")
    plain = llm_over(engine_of(llm).without_drafter())
    modes = {
        "greedy": ours(llm, GREEDY),
        "greedy plain": ours(plain, GREEDY),
        "sampled": ours(llm, SAMPLED),
        "sampled plain": ours(plain, SAMPLED),
        "int8": ours(int8, GREEDY),
        "int8 plain": ours(llm_over(engine_of(int8).without_drafter()), GREEDY),
    }
    pairs = [(x, f"{x} plain") for x in ("greedy", "sampled", "int8")]
    program = inputs.llama_program
    with ExitStack() as stack:
        if program:
            settings: dict[str, list[object]] = {"": [], ", n-grams": peers.LLAMA_NGRAMS}
            for (kind, own), suffix in product(cpu.GGUF_KINDS.items(), settings):
                model = peers.gguf_file(SMALL_MODEL, kind)
                name = f"llama.cpp {kind}{suffix}"
                server = peers.llama_cpp(program, model, TOKENS, *settings[suffix])
                modes[name] = stack.enter_context(server)
                pairs.append((own, name))
        runs = race(modes, alone(inputs.prompts(llm)[:: inputs.every]))
    fast, slow = (_by_category(runs[x], inputs.categories[:: inputs.every]) for x in pairs[0])
    return summary(llm, runs, [*pairs, ("int8", "greedy")]) | {
        "by_category": {name: compared(fast[name], slow[name]) for name in fast},
    }


def transformers(inputs: Inputs) -> Json:
    modes = {"greedy": ours(llm := load(SMALL_MODEL), GREEDY)}
    others = peers.transformers_modes(llm, TOKENS)
    runs = race(modes | others, alone(inputs.prompts(llm, count=SIDE_PROMPTS)))
    return summary(llm, runs, [("greedy", name) for name in others])


def _acceptance(inputs: Inputs, params: SamplingParams, **options: Any) -> Json:
    """The bundled head alone, on every prompt. The error is a bootstrap over prompts."""
    llm = load(SMALL_MODEL, drafter="bundled", max_num_seqs=8, **options)
    prompts = inputs.prompts(llm)
    results = llm.generate(prompts, [replace(params, seed=i) for i in range(len(prompts))])
    each = [result.stats for result in results]
    counts = ([x.num_accepted_tokens for x in each], [x.num_drafts for x in each])
    spread = stats.bootstrap(
        counts, lambda a, b: np.sum(a) / np.sum(b), paired=True, method="basic", rng=0
    )
    groups = _by_category(each, inputs.categories)
    return {
        "mean_acceptance_length": total(each).mean_acceptance_length,
        "error": spread.standard_error,
        "median": float(np.median([x.mean_acceptance_length for x in each])),
        "by_position": total(each).acceptance_by_position,
        "by_category": {name: total(own).mean_acceptance_length for name, own in groups.items()},
    }


def acceptance(inputs: Inputs) -> Json:
    return _acceptance(inputs, GREEDY, num_draft_tokens=4)


def rules(inputs: Inputs) -> Json:
    measure = partial(_acceptance, inputs, SAMPLED, num_draft_tokens=3)
    return {rule: measure(verification=rule) for rule in get_args(Verification)}


def sets(inputs: Inputs) -> Json:
    modes = with_and_without(llm := load(SMALL_MODEL), GREEDY)
    return {
        x: against_plain(modes, alone(inputs.prompts(llm, x, SIDE_PROMPTS)))
        for x in ("gsm8k", "humaneval")
    }


def _halves(prompts: Prompts) -> list[Prompts]:
    return [prompts[start::2] for start in (0, 1, 0, 1)]


def _batch(inputs: Inputs, slots: int, with_peer: bool) -> Json:
    """Half of the prompts are given at once, and then the other half, twice over."""
    modes = with_and_without(llm := load(SMALL_MODEL, max_num_seqs=slots), GREEDY)
    if with_peer:
        modes["transformers"] = peers.transformers_modes(llm, TOKENS, slots)["transformers"]
        modes["transformers sorted"] = peers.sorted_by_length(modes["transformers"])
    prompts = inputs.prompts(llm)
    runs = race(modes, _halves(prompts))
    fast = runs.pop("speculative")
    return {name: compared(fast, run) for name, run in runs.items()}


def batch_16(inputs: Inputs) -> Json:
    return _batch(inputs, 16, with_peer=True)


def batches(inputs: Inputs) -> Json:
    return {str(slots): _batch(inputs, slots, with_peer=False)["plain"] for slots in (8, 32)}


def contexts(inputs: Inputs) -> Json:
    """A question follows as much of the other questions' text as brings the prompt to length."""
    llm = load(SMALL_MODEL, max_model_len=4352)
    report = {}
    modes = with_and_without(llm, replace(GREEDY, ignore_eos=True))
    filler = [token for ids in inputs.prompts(llm, "gsm8k") for token in ids]
    for length in (256, 2560, 4096):
        questions = [ids[-length:] for ids in inputs.prompts(llm, count=3)[:3]]
        runs = race(modes, alone([filler[: length - len(ids)] + ids for ids in questions]))
        fast, slow = (all_stats(runs[name]) for name in modes)
        report[str(length)] = compared(*runs.values()) | {
            "decoding_ratio": slow.decode_seconds / fast.decode_seconds,
            "prefill_seconds": fast.prefill_seconds / len(questions),
        }
    return report


def useless_drafter(inputs: Inputs) -> Json:
    """The bundled head alone, with its vocabulary shuffled, so that it is nearly always wrong."""
    report = {}
    for slots in (1, 32):
        llm = load(SMALL_MODEL, drafter="bundled", max_num_seqs=slots)
        head = engine_of(llm).models.drafter
        assert isinstance(head, EagleDrafter)
        head.token_ids[...] = jax.random.permutation(jax.random.key(0), head.token_ids[...])
        llm = llm_over(engine_of(llm).variant())  # The first engine holds the arrays as they were.
        prompts = inputs.prompts(llm, count=SIDE_PROMPTS if slots == 1 else None)
        groups = alone(prompts) if slots == 1 else _halves(prompts)
        report[str(slots)] = against_plain(with_and_without(llm, GREEDY), groups)
    return report


def perplexity(inputs: Inputs) -> Json:
    """That of the prompts' own text. jspec also runs the weights that llama.cpp's Q4_0 holds.

    The first position's huge activations make its logits unlike any other's, so the second token
    is scored in only one of the two figures.
    """
    texts = inputs.texts("mt_bench")
    report = {}
    for name, kind in product((SMALL_MODEL, LARGE_MODEL), ("bfloat16", "int8", "int4", "Q4_0")):
        llm = load(name, drafter=None, quantization=kind if "int" in kind else None, max_num_seqs=8)
        if kind == "Q4_0":
            llm.update_weights(peers.rounded_as_q4_0(name))
        results = llm.generate(texts, SamplingParams(max_tokens=0, prompt_logprobs=0))
        for label, start in (("from the second token", 1), ("from the third", 2)):
            scores = [x for result in results for x in (result.prompt_logprobs or [])[start:] if x]
            report[f"{name}, {kind}, {label}"] = math.exp(-np.mean([x.logprob for x in scores]))
    return report


def start_up(inputs: Inputs) -> Json:
    """The first token of `generate`, and the server's `Serving on`, beside any --baseline.

    Each checkout starts with empty caches, and then three times with filled ones.
    """
    commands = {"first token": ["generate", "Why is the sky blue?"], "server": engine.SERVE}
    checkouts = {"ours": None} | ({"baseline": inputs.baseline} if inputs.baseline else {})
    runs: dict[str, list[float]] = {}
    with TemporaryDirectory() as caches:
        for what, turn, name in product(commands, range(4), checkouts):
            variables = os.environ | {"XDG_CACHE_HOME": f"{caches}/{name}", "HF_HOME": HF_HOME}
            seconds = engine.seconds_to_start(commands[what], checkouts[name], variables)
            runs.setdefault(f"{what}, {name}, {'warm' if turn else 'cold'}", []).append(seconds)
    return {name: float(np.median(own)) for name, own in runs.items()}


# The start-up section comes first, since its children need the device.
SECTIONS: dict[str, Callable[[Inputs], Json]] = {
    x.__name__: x
    for x in (
        start_up,
        headline,
        acceptance,
        rules,
        batch_16,
        sets,
        batches,
        transformers,
        structured,
        agents.tool_loop,
        cpu.large_model,
        cpu.four_bits,
        any_model.fine_tune,
        any_model.no_relative,
        any_model.no_weights,
        any_model.own_head,
        any_model.predictions,
        cpu.formats,
        cpu.bandwidth,
        cpu.prefill,
        cpu.same_ids,
        contexts,
        useless_drafter,
        perplexity,
        engine.reuse,
        engine.baseline,
        engine.warm_up,
        engine.depth,
    )
}

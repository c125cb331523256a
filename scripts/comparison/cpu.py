"""The sections on the CPU kernels: the 1.7B, quantized formats, bandwidth, prefill, equal ids."""

import statistics
import sys
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from bandwidth import read_bandwidth

from comparison import peers
from comparison.inputs import (
    GREEDY,
    LARGE_MODEL,
    MEDIUM_MODEL,
    SIDE_PROMPTS,
    SMALL_MODEL,
    TOKENS,
    Inputs,
    load,
)
from comparison.timing import Json, alone, ours, race, round_seconds, summary, with_and_without
from jspec import LLM
from jspec.api.llm import engine_of, llm_over
from jspec.families.checkpoint import Checkpoint

# Each has jspec's mode. Whether F16 or BF16 is faster depends on the processor.
GGUF_KINDS = {"F16": "greedy", "BF16": "greedy", "Q8_0": "int8"}
FORMATS = {"FP8": "fp8 dynamic", "4-bit": "w4a16 in groups of 64"}
PREFILL_TOKENS = 512
TURNS = 5


def _both(llm: LLM, name: str) -> Json:
    return dict(zip((name, f"{name} plain"), with_and_without(llm, GREEDY).values(), strict=True))


def large_model(inputs: Inputs) -> Json:
    """Both engines run with and without drafts from the 135M in 8 bits."""
    modes = _both(llm := load(LARGE_MODEL), "greedy")
    modes |= _both(load(LARGE_MODEL, quantization="int8"), "int8")
    pairs = [(own, f"{own} plain") for own in ("greedy", "int8")]
    with ExitStack() as stack:
        if program := inputs.llama_program:
            drafter = ["--spec-draft-model", peers.gguf_file(SMALL_MODEL, "Q8_0")]
            settings = {"": [], ", drafts": [*drafter, *peers.LLAMA_DRAFTING]}
            for (kind, own), suffix in product(GGUF_KINDS.items(), settings):
                model = peers.gguf_file(LARGE_MODEL, kind)
                name = f"llama.cpp {kind}{suffix}"
                server = peers.llama_cpp(program, model, TOKENS, *settings[suffix])
                modes[name] = stack.enter_context(server)
                pairs.append((own, name))
        return summary(llm, race(modes, alone(inputs.prompts(llm)[:: inputs.every])), pairs)


def four_bits(inputs: Inputs) -> Json:
    """The 1.7B. llama.cpp runs plainly, with n-grams, and with drafts from the 135M."""
    modes = _both(llm := load(LARGE_MODEL, quantization="int4"), "int4")
    with ExitStack() as stack:
        if program := inputs.llama_program:
            drafter = ["--spec-draft-model", peers.gguf_file(SMALL_MODEL, "Q8_0")]
            settings: dict[str, list[object]] = {"": [], ", n-grams": peers.LLAMA_NGRAMS}
            settings[", drafts"] = [*drafter, *peers.LLAMA_DRAFTING]
            model = peers.q4_0_file(LARGE_MODEL, program)
            for suffix, options in settings.items():
                server = peers.llama_cpp(program, model, TOKENS, *options)
                modes[f"llama.cpp Q4_0{suffix}"] = stack.enter_context(server)
        runs = race(modes, alone(inputs.prompts(llm)[:: inputs.every]))
    return summary(llm, runs, [("int4", name) for name in list(modes)[1:]])


def formats(inputs: Inputs) -> Json:
    """The 360M, and copies that compressed-tensors quantizes. Its tied table stays in bfloat16."""
    sys.path.append(str(Path(__file__).parents[2]))
    from tests import quantizers

    modes = _both(llm := load(MEDIUM_MODEL), "bfloat16")
    modes |= _both(load(MEDIUM_MODEL, quantization="int4"), "int4")
    with TemporaryDirectory() as folder:
        for name, scheme in FORMATS.items():
            source = Checkpoint.open(MEDIUM_MODEL).source.folder
            modes |= _both(load(quantizers.quantize(source, Path(folder, name), scheme)[0]), name)
    runs = race(modes, alone(inputs.prompts(llm, count=SIDE_PROMPTS // 2)))
    names = (*FORMATS, "int4")
    pairs = [(f"{name}{x}", f"bfloat16{x}") for name in names for x in ("", " plain")]
    return summary(llm, runs, pairs + [(name, f"{name} plain") for name in ("bfloat16", *names)])


def bandwidth(inputs: Inputs) -> Json:
    """Plain decoding takes turns with a sum over 1 GB. The share is the median of their ratios."""
    report = {}
    for name in (SMALL_MODEL, LARGE_MODEL):
        llm = load(name, drafter=None)
        turns = []
        size = engine_of(llm).models.verifier.step_bytes
        prompt = inputs.prompts(llm)[0]
        llm.warmup()
        for _ in range(TURNS):
            (result,) = llm.generate(prompt, replace(GREEDY, max_tokens=round(6e10 / size)))
            turns.append((size / round_seconds(result.stats), read_bandwidth()))
        ours_, memory = map(statistics.median, zip(*turns, strict=True))
        share = statistics.median(own / most for own, most in turns)
        report[name] = {"bytes_per_second": ours_, "memory": memory, "share": share}
    return report


def prefill(inputs: Inputs) -> Json:
    """The time to the first token after a prompt of 512, with the default drafter."""
    first = replace(GREEDY, max_tokens=1)
    llm = load(SMALL_MODEL)
    int8 = load(SMALL_MODEL, quantization="int8")
    modes = {"greedy": ours(llm, first), "int8": ours(int8, first)}
    pairs = []
    text = [token for ids in inputs.prompts(llm, "gsm8k") for token in ids]
    prompts = [text[i * PREFILL_TOKENS : (i + 1) * PREFILL_TOKENS] for i in range(2 * TURNS)]
    with ExitStack() as stack:
        if program := inputs.llama_program:
            for kind, own in GGUF_KINDS.items():
                server = peers.llama_cpp(program, peers.gguf_file(SMALL_MODEL, kind), 1)
                modes[name := f"llama.cpp {kind}"] = stack.enter_context(server)
                pairs.append((own, name))
        return summary(llm, race(modes, alone(prompts)), pairs)


def same_ids(inputs: Inputs) -> Json:
    """Count the prompts whose greedy ids equal those of plain decoding alone. Nothing is timed."""
    report = {}
    for option in (None, "int8"):
        llm = LLM(SMALL_MODEL, quantization=option, max_model_len=1024)
        prompts = inputs.prompts(llm)
        plain = llm_over(engine_of(llm).without_drafter())
        expected = [plain.generate(prompt, GREEDY)[0] for prompt in prompts]
        ways = {
            "batched": llm.generate(prompts, GREEDY),
            "alone": [llm.generate(prompt, GREEDY)[0] for prompt in prompts],
        }
        report[option or "bfloat16"] = {
            name: sum(a.token_ids == b.token_ids for a, b in zip(own, expected, strict=True))
            for name, own in ways.items()
        }
    return report

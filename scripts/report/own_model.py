"""The user's own model on this machine: what loads, and its speed with and without drafts."""

import logging
import os
import platform
import subprocess
import time
import traceback
from contextlib import suppress
from logging.handlers import BufferingHandler
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
from oracles import checkpoints

from jspec import LLM, Completion, JspecError, SamplingParams
from jspec.api.llm import engine_of
from jspec.api.llm_engine import LLMEngine
from jspec.api.outputs import sizes_in_words, total
from jspec.loading.hardware import find_accelerator
from jspec.ops.buffers import size_in_bytes
from jspec.text.prompt_files import FilePrompt
from jspec.tools.bench import BUILT_IN_PROMPTS
from report import device
from report.private import CHECKOUT
from report.runner import Json, Results

CONTEXT = 512  # Its cache is small, so that a second one for plain decoding fits too.
PARAMS = SamplingParams(temperature=0, max_tokens=64)
MOST_WARNINGS = 20
COMMIT = ("git", "describe", "--always", "--dirty", "--exclude=*")


def measure(model: str | None, options: Json) -> Results:
    """Without a model, rehearse on a tiny one."""
    logging.captureWarnings(True)
    logged = BufferingHandler(capacity=2**20)
    logged.setLevel(logging.WARNING)
    logging.getLogger().addHandler(logged)

    def warnings() -> Json:
        return {"warnings": [x.getMessage().strip() for x in logged.buffer[:MOST_WARNINGS]]}

    with TemporaryDirectory() as folder:
        arguments = {"model": model or str(checkpoints.write_model(Path(folder))), **options}
        try:
            for result in _results(arguments):
                yield result | warnings()
        except Exception as error:
            problem = str(error) if isinstance(error, JspecError) else traceback.format_exc()
            yield {"error": problem} | warnings()


def _results(arguments: Json) -> Results:
    """The cheapest come first, since the time may run out."""
    found = find_accelerator()
    yield {
        "arguments": arguments,
        "commit": _commit(),
        "system": f"{platform.system()} {platform.machine()}, {os.cpu_count()} CPUs",
        "accelerator": found and found.name,
    }
    yield {"devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}"}
    started = time.perf_counter()
    llm = LLM(**arguments, max_num_seqs=1, max_model_len=CONTEXT, enable_prefix_caching=False)
    engine = engine_of(llm)
    config = engine.setup.verifier.config
    heads = config.attention.heads
    yield {
        "loaded": engine.setup.description,
        "load_seconds": time.perf_counter() - started,
        "shape": f"{config.num_layers} layers of {config.hidden_size}, {heads.queries} query "
        f"and {heads.keys} key heads of {heads.dim}, {config.vocab_size} tokens",
        "weight_bytes": size_in_bytes(engine.setup.verifier),
    }
    modes = {"plain": engine.without_drafter()}
    modes |= {"speculative": engine} if engine.plan.shape.nodes else {}
    answers: dict[str, list[Completion]] = {name: [] for name in modes}
    for name, mode in modes.items():
        started = time.perf_counter()
        mode.warmup()
        yield {f"{name}_warm_up_seconds": time.perf_counter() - started}
        yield from _answer(mode, name, answers[name], BUILT_IN_PROMPTS[0])
    for prompt in BUILT_IN_PROMPTS[1:]:
        for name, mode in modes.items():
            yield from _answer(mode, name, answers[name], prompt)
    if len(modes) == 2:
        pairs = zip(*answers.values(), strict=True)
        yield {"num_identical_outputs": sum(x.token_ids == y.token_ids for x, y in pairs)}


def _commit() -> str | None:
    with suppress(OSError):
        found = subprocess.run(COMMIT, cwd=CHECKOUT, capture_output=True, text=True)
        return found.stdout.strip() or None
    return None


def _answer(engine: LLMEngine, name: str, answers: list[Completion], prompt: FilePrompt) -> Results:
    """Add an answer, and yield the figures of all so far. A base model may have no template."""
    ids = engine.requests.encode(prompt.messages[-1]["content"])
    with suppress(JspecError):
        ids = engine.setup.reader.chat(prompt.messages)
    ((_, answer),) = engine.complete([engine.requests.build(ids, PARAMS)])
    if answer.error:
        raise JspecError(answer.error)
    answers.append(answer)
    stats = total(x.stats for x in answers)
    figures: Json = {
        "num_prompts": len(answers),
        "num_output_tokens": stats.num_output_tokens,
        "tokens_per_second": stats.tokens_per_second,
    }
    if stats.num_drafts:
        figures["mean_acceptance_length"] = stats.mean_acceptance_length
        figures["rounds"] = sizes_in_words(stats.num_rounds_by_draft_size)
    yield {name: figures, "peak_bytes": device.peak_bytes()}

"""`jspec generate --prompts`."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm
from typer import Context

from jspec import JspecError, SamplingParams
from jspec.api.requests import default_params
from jspec.checkpoints.digests import digest_of
from jspec.cli import options
from jspec.cli.results_file import Results, open_results
from jspec.cli.terminal import say
from jspec.errors import located
from jspec.families.checkpoint import Checkpoint
from jspec.loading.limits import DEFAULT_SLOTS
from jspec.text.conversations import system_turn
from jspec.text.prompt_files import FilePrompt, read_prompts
from jspec.text.templates import ChatOptions

# The loading options that change the answers.
LOADING = ("revision", "quantization", "dtype", "max_model_len", "raw")


def generate_file(
    context: Context, path: Path, output: Path | None, sampling: dict[str, Any], chat: ChatOptions
) -> None:
    prompts = read_prompts(path, keep_answers=chat.continue_final_message)
    system = system_turn(context.params["system"])
    prompts = [
        x
        if x.raw or x.messages[0]["role"] == "system"
        else x._replace(messages=[*system, *x.messages])
        for x in prompts
    ]
    if output and output.is_file() and output.samefile(path):
        raise JspecError("--output is the prompts file itself; choose another.")
    for prompt in (x for x in prompts if x.settings):  # before the model loads
        with located(prompt.where):
            SamplingParams(**{**sampling, **prompt.settings})
    checkpoint = Checkpoint.open(context.params["model"], revision=context.params["revision"])
    with open_results(output) as results:
        # Version 1 did not read generation_config.json, and a run goes on as it began.
        defaults = SamplingParams() if results.has_version_1 else default_params(checkpoint)
        params = replace(defaults, **sampling)
        digests = _digests(context, prompts, params, chat)
        if done := len(results.finish_reasons):
            results.check(digests, lambda: digest_of(checkpoint.files()))
            say(f"{output} already holds {done} of {len(prompts)} completions.")
        if results.has_version_1:
            say("An earlier jspec wrote some of them, and did not record the model's weights.")
        try:
            if done < len(prompts):
                _answer_the_rest(context, prompts, params, chat, results, digests)
        except KeyboardInterrupt:
            if output:
                kept = f"{len(results.finish_reasons)} of {len(prompts)} completions"
                say(f"Stopped with {kept} in {output}; run the same command again to resume.")
            raise
    if failed := sorted(i for i, reason in results.finish_reasons.items() if reason == "error"):
        raise JspecError(
            f'{len(failed)} prompt(s) failed, first {prompts[failed[0]].where}; see their "error" '
            "in the output. To try them again, delete their lines."
        )


def _answer_the_rest(
    context: Context,
    prompts: list[FilePrompt],
    params: SamplingParams,
    chat: ChatOptions,
    results: Results,
    digests: list[str],
) -> None:
    slots = context.params["max_num_seqs"]
    engine = options.load(context, DEFAULT_SLOTS if slots is None else slots)
    # The first completion waits for this, so the files are hashed while the programs compile.
    hasher = ThreadPoolExecutor(1)
    weights = hasher.submit(digest_of, engine.setup.checkpoint.files())
    hasher.shutdown(wait=False)
    indices = [i for i in range(len(prompts)) if i not in results.finish_reasons]
    # Check them all before any runs.
    requests = [
        engine.requests.from_file(prompts[i], params, chat, context.params["raw"]) for i in indices
    ]
    engine.report(say)
    done = len(prompts) - len(indices)
    bar = tqdm(desc="Generating", total=len(prompts), initial=done, unit="prompt")
    with bar, closing(engine.complete(requests)) as ended:
        for place, completion in ended:
            index = indices[place]
            results.add(index, completion, prompts[index].columns, digests[index], weights.result())
            bar.update()


def _digests(
    context: Context, prompts: list[FilePrompt], params: SamplingParams, chat: ChatOptions
) -> list[str]:
    """Hash each prompt with the settings that determine its answer.

    The drafter, the kernels and the like are left out, since they do not affect exactness and may
    change between runs. Settings at their defaults are too, so that a later release can add some.
    """
    params = replace(params, prediction=None)
    usual = asdict(SamplingParams()) | asdict(ChatOptions())
    model = context.params["model"]
    shared = {k: x for k, x in (asdict(params) | asdict(chat)).items() if x != usual[k]}
    shared |= {name: context.params[name] for name in LOADING}
    if image_options := options.image_options(context):
        shared["mm_processor_kwargs"] = image_options
    shared["model"] = os.path.realpath(model) if os.path.isdir(model) else model

    def digest(prompt: FilePrompt) -> str:
        parts = [shared, prompt.messages, prompt.options.get("tools")]
        own = {**prompt.options, **prompt.settings} | ({"raw": True} if prompt.raw else {})
        of_prompt = {k: x for k, x in own.items() if k not in ("tools", "prediction")}
        text = json.dumps(
            [*parts, of_prompt] if of_prompt else parts, sort_keys=True, default=_image
        )
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    return list(map(digest, prompts))


def _image(source: Path | bytes) -> str:
    return hashlib.sha256(source.read_bytes() if isinstance(source, Path) else source).hexdigest()

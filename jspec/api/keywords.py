"""Errors for keywords that jspec lacks, which say what it has in their place."""

import difflib
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast

from jspec.errors import JspecError

Function = TypeVar("Function", bound=Callable[..., Any])

# Keywords of vLLM, transformers and OpenAI -> what to do instead
ADVICE = {
    name: advice
    for names, advice in {
        "speculative_config": "use LLM(drafter=..., num_draft_tokens=...)",
        "speculative_model assistant_model draft_model": "use LLM(drafter=...)",
        "num_speculative_tokens num_assistant_tokens": "use LLM(num_draft_tokens=...)",
        "prompt_lookup_num_tokens": 'use LLM(drafter="ngram", num_draft_tokens=...)',
        "torch_dtype": "use LLM(dtype=...)",
        "quantization_config load_in_8bit": 'use LLM(quantization="int8")',
        "load_in_4bit": 'use LLM(quantization="int4")',
        "device device_map": "JAX chooses the device; to shard, use tensor_parallel_size or mesh",
        "data_parallel_size pipeline_parallel_size": "use LLM(mesh=...)",
        "gpu_memory_utilization": "use LLM(kv_cache_memory_bytes=...)",
        "trust_remote_code": "leave it out, since jspec never runs a checkpoint's code",
        "enforce_eager": "leave it out, since jspec always compiles",
        "tokenizer tokenizer_mode": "the tokenizer is the model's own, at llm.tokenizer",
        "token hf_token": "set the environment variable HF_TOKEN",
        "cache_dir download_dir": "set the environment variable HF_HOME",
        "sampling_params generation_config": "pass the SamplingParams as params",
        "prompt_token_ids input_ids inputs": "pass token ids as the prompt, in the first argument",
        "conversation": "pass it as the first argument",
        "use_tqdm": "set TQDM_DISABLE=1 to hide the progress bar",
        "streamer stream": "use llm.stream",
        "add_generation_prompt": "it is added unless continue_final_message=True",
        "enable_thinking": 'use chat_template_kwargs={"enable_thinking": ...}',
        "max_new_tokens max_completion_tokens": "use SamplingParams(max_tokens=...)",
        "max_length": "use SamplingParams(max_tokens=...), or LLM(max_model_len=...)",
        "min_new_tokens min_length": "use SamplingParams(min_tokens=...)",
        "do_sample": "use SamplingParams(temperature=0) for greedy decoding",
        "num_return_sequences best_of": "use SamplingParams(n=...)",
        "stop_strings stop_sequences": "use SamplingParams(stop=...)",
        "pad_token_id attention_mask": "leave it out, since prompts need no padding",
        "eos_token_id": "use SamplingParams(stop_token_ids=...)",
        "top_logprobs output_scores output_logits": "use SamplingParams(logprobs=...)",
        "guided_decoding guided_json guided_regex guided_choice response_format": (
            'use SamplingParams(structured_outputs={"json": ...}), or another of its keys'
        ),
        "bad_words bad_words_ids suppress_tokens sequence_bias allowed_token_ids": (
            "use SamplingParams(logit_bias=...), where -inf bans a token"
        ),
    }.items()
    for name in names.split()
}


class UnknownKeyword(JspecError, TypeError):
    """Python's own error for this is a `TypeError`, which callers may be catching."""


def explaining_keywords(
    label: str, settings: Collection[str] = ()
) -> Callable[[Function], Function]:
    """Check a method's keywords. `settings` are those that belong in `SamplingParams`."""

    def decorate(method: Function) -> Function:
        known = list(inspect.signature(method).parameters)[1:]

        def advice(name: str) -> str:
            if name in settings:
                return f"use SamplingParams({name}=...)"
            close = difflib.get_close_matches(name, known, 1, 0.75)
            return ADVICE.get(name) or (
                f"use {close[0]}" if close else f"it takes {', '.join(known)}"
            )

        @functools.wraps(method)
        def checked(*arguments: Any, **keywords: Any) -> Any:
            if unknown := [name for name in keywords if name not in known]:
                sentences = (f"{label} has no argument {x!r}; {advice(x)}." for x in unknown)
                raise UnknownKeyword(" ".join(sentences))
            return method(*arguments, **keywords)

        return cast(Function, checked)

    return decorate

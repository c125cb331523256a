"""What transformers would generate. torch is imported only on use."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jspec import SamplingParams

Output = tuple[int, ...]
Law = dict[Output, float]


def model_class(config: Any) -> Any:
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def transformers_model(name: str | Path, dtype: str = "float32") -> Any:
    from transformers import AutoConfig

    auto = model_class(AutoConfig.from_pretrained(name))
    return auto.from_pretrained(name, dtype=dtype).requires_grad_(False)


def chat_inputs(name: str, messages: Any, image_options: Any = None, **variables: Any) -> Any:
    """Return transformers' own inputs for a conversation. Its images must be PIL images."""
    from transformers import AutoProcessor, AutoTokenizer

    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
    reader = AutoTokenizer.from_pretrained(name)
    if image_options is not None:
        reader = AutoProcessor.from_pretrained(name, **image_options)
    return reader.apply_chat_template(messages, return_tensors="pt", **options, **variables)


def processors(prompt: list[int], params: SamplingParams, end_tokens: Sequence[int] = ()) -> Any:
    """Return transformers' logits processors for `params`. It lacks two of the penalties."""
    import torch
    import transformers as hf

    def count_penalties(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        counts = torch.zeros_like(scores)
        counts.scatter_add_(1, ids[:, len(prompt) :], torch.ones(ids.shape))
        return scores - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)

    steps = []
    if params.logit_bias:
        biases = {(token,): bias for token, bias in params.logit_bias.items()}
        steps.append(hf.SequenceBiasLogitsProcessor(biases))
    steps += [hf.RepetitionPenaltyLogitsProcessor(params.repetition_penalty), count_penalties]
    if params.min_tokens:
        stops = [*(params.stop_token_ids or ()), *end_tokens]
        steps.append(hf.MinNewTokensLengthLogitsProcessor(len(prompt), params.min_tokens, stops))
    if params.temperature:
        steps.append(hf.TemperatureLogitsWarper(params.temperature))
    if params.min_p:
        steps.append(hf.MinPLogitsWarper(params.min_p))
    if params.top_k:
        steps.append(hf.TopKLogitsWarper(params.top_k))
    if params.top_p < 1:
        steps.append(hf.TopPLogitsWarper(params.top_p))
    return hf.LogitsProcessorList(steps)


def exact_law(
    reference: Any,
    prompt: list[int],
    params: SamplingParams,
    allowed: Callable[[Output], Sequence[bool]] | None = None,
) -> Law:
    """Return the probability of every possible output, from transformers and its processors.

    `allowed(output)` has a flag for each token that may come next.
    """
    import torch

    process = processors(prompt, params)
    stops = params.stop_token_ids or ()
    going: Law = {(): 1.0}
    ended: Law = {}
    assert params.max_tokens is not None
    for _ in range(params.max_tokens):
        ids = torch.tensor([[*prompt, *start] for start in going])
        logits = reference(ids).logits[:, -1]
        if allowed:
            logits = logits.where(torch.tensor(list(map(allowed, going))), -torch.inf)
        scores = process(ids, logits)
        law = {
            (*start, token): going[start] * float(probs[token])
            for start, probs in zip(going, scores.double().softmax(-1), strict=True)
            for token in probs.nonzero()[:, 0].tolist()
        }
        ended |= {output: p for output, p in law.items() if output[-1] in stops}
        going = {output: p for output, p in law.items() if output not in ended}
    return going | ended

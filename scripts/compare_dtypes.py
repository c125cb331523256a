"""How far each 16-bit type strays from float32 on a real model. See docs/performance.md."""

from typing import Annotated

import numpy as np
import typer
from jaxtyping import Bool, Float

from jspec import LLM, Completion, SamplingParams
from jspec.api.outputs import total
from jspec.tools.bench import BUILT_IN_PROMPTS

DTYPES = ("float32", "float16", "bfloat16")  # The first is the reference.
FOLLOW_UPS = ("", " Answer briefly.", " Give an example.", " Think step by step.")
DRAFTS = 3


def scores(
    llm: LLM, answers: list[Completion]
) -> tuple[Float[np.ndarray, " T"], Bool[np.ndarray, " T"]]:
    """Return the logprob of each token of these answers, and whether `llm` ranks it first."""
    texts = [answer.prompt_token_ids + answer.token_ids for answer in answers]
    results = llm.generate(texts, SamplingParams(max_tokens=0, prompt_logprobs=1))
    records = [
        record
        for answer, result in zip(answers, results, strict=True)
        for record in (result.prompt_logprobs or [])[len(answer.prompt_token_ids) :]
        if record
    ]
    first = [record.top[0].token_id == record.token_id for record in records]
    return np.array([record.logprob for record in records]), np.array(first)


def main(
    model: Annotated[str, typer.Option()] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    max_tokens: Annotated[int, typer.Option(min=1)] = 64,
) -> None:
    chats = [
        [{"role": "user", "content": prompt.messages[0]["content"] + follow_up}]
        for prompt in BUILT_IN_PROMPTS
        for follow_up in FOLLOW_UPS
    ]
    reference: list[Completion] = []
    exact = np.zeros(0)
    for dtype in DTYPES:
        llm = LLM(model, dtype=dtype, kernels="xla", num_draft_tokens=DRAFTS, max_model_len=256)
        answers = llm.chat(chats, SamplingParams(temperature=0, max_tokens=max_tokens))
        reference = reference or answers
        logprobs, first = scores(llm, reference)
        exact = exact if exact.size else logprobs
        errors = np.abs(logprobs - exact)
        same = sum(x.token_ids == y.token_ids for x, y in zip(answers, reference, strict=True))
        stats = total(answer.stats for answer in answers)
        print(
            f"{dtype}: {same} of {len(chats)} answers equal; "
            f"{first.sum()} of {first.size} tokens ranked first; "
            f"logprob error {errors.mean():.2g} on average, {errors.max():.2g} at most; "
            f"mean acceptance length {stats.mean_acceptance_length:.3f}",
            flush=True,
        )


if __name__ == "__main__":
    typer.run(main)

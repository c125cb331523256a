"""Compare a real text model's greedy answers with transformers in float32. This needs torch.

transformers scores jspec's tokens in one pass. A token must be its best, or lie within a near tie
of that. If the template can think, each question is asked with thinking on and off.
"""

import argparse
import gc
import sys

from oracles.reference import chat_inputs, transformers_model

from jspec import LLM, SamplingParams

QUESTIONS = ("What is 17 + 25?", "Name the capital of Australia.")
NEAR_TIE = 0.25  # in logits: two steps of bfloat16 between 16 and 32


def main() -> None:
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--max-tokens", type=int, default=1000)
    arguments = parser.parse_args()
    llm = LLM(arguments.model, max_model_len=1024 + arguments.max_tokens, max_num_seqs=2)
    thinks = "enable_thinking" in llm.tokenizer.chat_template
    params = SamplingParams(temperature=0, max_tokens=arguments.max_tokens)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    answers = [
        (chat, variables, answer)
        for variables in ([{"enable_thinking": x} for x in (True, False)] if thinks else [{}])
        for chat, answer in zip(
            chats, llm.chat(chats, params, chat_template_kwargs=variables), strict=True
        )
    ]
    del llm
    gc.collect()
    reference = transformers_model(arguments.model)
    failed = False
    for chat, variables, answer in answers:
        prompt = chat_inputs(arguments.model, chat, **variables)["input_ids"][0].tolist()
        ids = answer.token_ids
        logits = reference(torch.tensor([prompt + ids[:-1]]), logits_to_keep=len(ids)).logits[0]
        gaps = logits.max(-1).values - logits[range(len(ids)), ids]
        split = bool(answer.reasoning) == variables.get("enable_thinking", False)
        split &= "think>" not in answer.text + (answer.reasoning or "")
        split &= bool(answer.text)  # Else --max-tokens ended it inside the reasoning.
        failed |= prompt != answer.prompt_token_ids or gaps.max() > NEAR_TIE or not split
        print(
            f"{chat[0]['content']} {variables}: {(gaps == 0).sum()} of {len(ids)} tokens rank "
            f"first, largest gap {gaps.max():.3f}; {len(answer.reasoning or '')} characters of "
            f"reasoning, then {answer.text[:60]!r}"
        )
    sys.exit(int(failed))


if __name__ == "__main__":
    main()

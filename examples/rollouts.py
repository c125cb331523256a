"""Sample rollouts inside one jitted function, swap in new weights, and sample again.

This is the sampling half of a reinforcement-learning loop. The function compiles once.
"""

import jax
from transformers import AutoTokenizer

import jspec
from jspec import functional

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARAMS = jspec.SamplingParams(temperature=0.8, top_p=0.95, max_tokens=24)


@jax.jit
def rollouts(weights, prompt_ids, prompt_lengths, key):
    print("Compiling...")  # Python runs only while JAX traces.
    rows, width = prompt_ids.shape
    state = functional.make_state(weights, PARAMS, batch_size=rows, max_prompt_length=width)
    state = functional.prefill(weights, state, prompt_ids, prompt_lengths, key)

    def step(state, _):
        return functional.run_round(weights, state), None  # free once every row has finished

    state, _ = jax.lax.scan(step, state, length=PARAMS.max_tokens)
    return functional.read(state)


tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="right")
batch = tokenizer(["The best way to learn is", "def mean(xs):"], padding=True, return_tensors="np")
prompts = (batch["input_ids"], batch["attention_mask"].sum(axis=1))


def show(weights):
    result = rollouts(weights, *prompts, jax.random.key(0))
    for ids, logprobs, length in zip(*result[:3], strict=True):
        print(f"{logprobs.sum():8.2f}  {tokenizer.decode(ids[:length].tolist())!r}")


llm = jspec.LLM(MODEL)
weights = functional.get_weights(llm)
show(weights)

# A learner would supply these arrays. Here they only sharpen the last layer.
norm = functional.get_arrays(llm, r"model\.norm")
show(functional.update_weights(weights, {name: 1.5 * x for name, x in norm.items()}))

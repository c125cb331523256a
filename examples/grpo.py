"""GRPO (arXiv 2402.03300) with LoRA and optax, on the very model that writes the rollouts.

The task is to write one whole sentence that holds a given word. Run: python examples/grpo.py
"""

import re
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jspec
from jspec import functional

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 40
PROMPTS = 4  # in each step
GROUP = 8  # rollouts of each prompt
NEW_TOKENS = 40
WIDTH = 72  # of prompt plus answer. With one width, the gradient compiles once.
RANK = 8
LEARNING_RATE = 1e-3
ADAPTED = r"(q|v)_proj\.weight"
TOPICS = ["the sea", "music", "winter", "a city", "school", "space", "cooking", "a forest"]
WORDS = ["yellow", "window", "seven", "quietly", "paper", "uncle", "bridge", "heavy", "clock"]

optimiser = optax.adam(LEARNING_RATE)


def questions(random):
    """Return some conversations, and the word that each asks for."""
    words = random.choice(WORDS, PROMPTS)
    pairs = zip(random.choice(TOPICS, PROMPTS), words, strict=True)
    texts = [f'Write about {topic}, and use the word "{word}".' for topic, word in pairs]
    system = {"role": "system", "content": "Be brief."}
    return [[system, {"role": "user", "content": text}] for text in texts], words


def reward(text, finished, word):
    """Half is for the word, and half for ending after one sentence of at least eight words."""
    sentence = finished and len(text.split()) >= 8 and re.fullmatch(r"[^.!?]+[.!?]\W*", text)
    return (bool(re.search(rf"\b{word}\b", text.lower())) + bool(sentence)) / 2


def advantages_of(rewards):
    groups = np.reshape(rewards, (PROMPTS, GROUP))
    centred = groups - groups.mean(1, keepdims=True)
    return (centred / (groups.std(1, keepdims=True) + 1e-4)).ravel()


def as_batch(rollouts):
    """Return the ids, each row's length, and which of the logprobs are of generated tokens."""
    rows = [x.prompt_token_ids + x.token_ids for x in rollouts]
    lengths = np.array([len(row) for row in rows])
    starts = np.array([len(x.prompt_token_ids) for x in rollouts])
    targets = np.arange(1, WIDTH)
    generated = (targets >= starts[:, None]) & (targets < lengths[:, None])
    return np.array([row + [0] * (WIDTH - len(row)) for row in rows]), lengths, generated


def new_lora(base, key):
    keys = jax.random.split(key, len(base))
    return {
        name: (
            jnp.zeros((len(weight), RANK)),
            jax.random.normal(key, (RANK, weight.shape[1])) * weight.shape[1] ** -0.5,
        )
        for key, (name, weight) in zip(keys, base.items(), strict=True)
    }


@jax.jit
def merged(base, lora):
    return {name: base[name] + b @ a for name, (b, a) in lora.items()}


@jax.jit
def learn(lora, state, weights, base, batch, advantages):
    """Each rollout serves one step, so the policy's ratio is 1, and clipping would do nothing."""
    ids, lengths, generated = batch

    def loss(lora):
        logprobs = functional.logprobs(weights, merged(base, lora), ids, lengths)
        return -(advantages[:, None] * logprobs).mean(where=generated)

    updates, state = optimiser.update(jax.grad(loss)(lora), state)
    return optax.apply_updates(lora, updates), state


def load(**options):
    sizes = {"max_num_seqs": PROMPTS * GROUP, "max_model_len": WIDTH}
    return jspec.LLM(MODEL, dtype="float32", **sizes, **options)


def train(llm, steps=STEPS):
    """Yield each step's rollouts, their mean reward, and the seconds that its three parts took."""
    weights = functional.get_weights(llm)
    base = functional.get_arrays(llm, ADAPTED)
    lora = new_lora(base, jax.random.key(0))
    state = optimiser.init(lora)
    random = np.random.default_rng(0)
    for step in range(steps):
        chats, words = questions(random)
        seeds = range(step * PROMPTS, (step + 1) * PROMPTS)
        params = [jspec.SamplingParams(n=GROUP, max_tokens=NEW_TOKENS, seed=x) for x in seeds]
        times = [time.perf_counter()]
        rollouts = llm.chat(chats, params)
        times.append(time.perf_counter())

        pairs = zip(rollouts, np.repeat(words, GROUP), strict=True)
        rewards = [reward(x.text, x.finish_reason == "stop", word) for x, word in pairs]
        lora, state = learn(lora, state, weights, base, as_batch(rollouts), advantages_of(rewards))
        jax.block_until_ready(lora)
        times.append(time.perf_counter())

        llm.update_weights(merged(base, lora))
        times.append(time.perf_counter())
        yield rollouts, np.mean(rewards), np.diff(times)


if __name__ == "__main__":
    for step, (rollouts, mean, seconds) in enumerate(train(load())):
        print(
            f"Step {step}: reward {mean:.2f} in {seconds.sum():.1f} s, as in {rollouts[0].text!r}"
        )

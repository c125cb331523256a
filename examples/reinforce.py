"""Teach a model to write digits, with rollouts from jspec, a reward, and optax.

The learner is a few lines of plain JAX that train the last layer. After each step, those arrays go
to the `LLM` on the device, and the next rollouts come from the new policy.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file

import jspec

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = 30
HEAD_DIM = 64
ROPE_THETA = 1e5
PROMPT = "It happened in"
STEPS = 8
SAMPLES = 16
TOKENS = 6

weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
weights = {name: array.astype(jnp.float32) for name, array in weights.items()}


def of_layer(index):
    prefix = f"model.layers.{index}."
    return {k.removeprefix(prefix): x for k, x in weights.items() if k.startswith(prefix)}


def norm(x, scale):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * scale


def rotate(x):
    pairs = jnp.arange(0, HEAD_DIM, 2) / HEAD_DIM
    angles = jnp.arange(x.shape[1])[:, None, None] / ROPE_THETA**pairs
    a, b = jnp.split(x, 2, -1)
    cos = jnp.cos(angles)
    sin = jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


@jax.jit
def layer(own, x):
    def project(name, x):
        return x @ own[f"{name}_proj.weight"].T

    h = norm(x, own["input_layernorm.weight"])
    q, k, v = (project(f"self_attn.{n}", h).reshape(*x.shape[:2], -1, HEAD_DIM) for n in "qkv")
    mixed = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
    x += project("self_attn.o", mixed.reshape(x.shape))
    h = norm(x, own["post_attention_layernorm.weight"])
    return x + project("mlp.down", jax.nn.silu(project("mlp.gate", h)) * project("mlp.up", h))


@jax.jit
@jax.grad
def gradient(trained, frozen, hidden, tokens, advantages):
    """REINFORCE: raise the logprobs of the rollouts that beat the group's mean reward."""
    final = norm(layer(trained, hidden)[:, -TOKENS:], frozen["model.norm.weight"])
    logits = final @ frozen["model.embed_tokens.weight"].T
    return (
        advantages[:, None] * optax.losses.softmax_cross_entropy_with_integer_labels(logits, tokens)
    ).mean()


llm = jspec.LLM(MODEL, max_num_seqs=SAMPLES, max_model_len=64)
trained = of_layer(LAYERS - 1)
optimiser = optax.adam(3e-3)
state = optimiser.init(trained)

for step in range(STEPS):
    params = jspec.SamplingParams(n=SAMPLES, max_tokens=TOKENS, ignore_eos=True, seed=step)
    rollouts = llm.generate(PROMPT, params)
    rewards = np.array([np.mean([c.isdigit() for c in x.text or " "]) for x in rollouts])
    print(f"Step {step}: mean reward {rewards.mean():.2f}, as in {rollouts[0].text!r}")

    ids = jnp.array([x.prompt_token_ids + x.token_ids for x in rollouts])
    hidden = weights["model.embed_tokens.weight"][ids[:, :-1]]
    for index in range(LAYERS - 1):
        hidden = layer(of_layer(index), hidden)
    grads = gradient(trained, weights, hidden, ids[:, -TOKENS:], rewards - rewards.mean())
    updates, state = optimiser.update(grads, state)
    trained = optax.apply_updates(trained, updates)
    llm.update_weights({f"model.layers.{LAYERS - 1}.{k}": x for k, x in trained.items()})

"""The head's draft distributions, against one assembled from transformers' own layers."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec import LLM, SamplingParams
from jspec.api.llm import engine_of
from jspec.decoding.state import Plan
from jspec.drafters.tree import Shape
from tests import tiny
from tests.helpers import after_rounds, transformers_model, variant, with_tree

pytestmark = pytest.mark.oracle
DEPTH = 3


def reference_draft(verifier, head, tokens, hidden, rotary=None):
    """Return the `[DEPTH, V]` distributions of a greedy draft, recomputing all with no cache."""
    import torch
    from safetensors.torch import load_file
    from transformers.models.llama import modeling_llama as llama

    raw = json.loads((head / "config.json").read_text())
    config = llama.LlamaConfig(**raw["transformer_layer_config"], attn_implementation="eager")
    weights = {name: x.float() for name, x in load_file(head / "model.safetensors").items()}

    def filled(module, prefix):
        for name, parameter in module.named_parameters():
            parameter.data = weights[f"{prefix}.{name}"]
        return module.requires_grad_(False)

    def norm(name, x):
        return filled(llama.LlamaRMSNorm(1, config.rms_norm_eps), name)(x)

    attention = filled(llama.LlamaAttention(config, 0), "layers.0.self_attn")
    mlp = filled(llama.LlamaMLP(config), "layers.0.mlp")
    kept = weights["t2d"].nonzero()[:, 0] if "t2d" in weights else torch.arange(tiny.VOCAB)
    embedding = weights.get("embed_tokens.weight", verifier.get_input_embeddings().weight)
    rows = weights.get("lm_head.weight", verifier.lm_head.weight[kept])

    parts = [hidden[i] for i in raw["eagle_aux_hidden_state_layer_ids"]]
    if raw.get("fc_norm"):
        parts = [norm(f"fc_norm.{i}", part) for i, part in enumerate(parts)]
    joined = torch.cat(parts, -1)
    states = (norm("input_norm", joined) if raw.get("norm_before_fc") else joined) @ weights[
        "fc.weight"
    ].T
    inputs, probs = tokens[1:], torch.zeros(DEPTH, tiny.VOCAB)
    for depth in range(DEPTH):
        slots = torch.arange(len(inputs))
        distance = slots[:, None] - slots
        seen = (distance >= 0) & (distance < getattr(config, "sliding_window", len(slots)))
        normed = norm("layers.0.hidden_norm", states)
        both = torch.cat([norm("layers.0.input_layernorm", embedding[inputs][None]), normed], -1)
        angles = rotary(both) if rotary else llama.LlamaRotaryEmbedding(config)(both, slots[None])
        z = attention(both, angles, seen.float().log()[None, None])[0]
        z = z + (normed if raw.get("norm_before_residual", True) else states)
        z = (z + mlp(norm("layers.0.post_attention_layernorm", z)))[:, -1:]
        probs[depth, kept] = (norm("norm", z)[0, 0] @ rows.T).softmax(-1)
        inputs = [*inputs, int(probs[depth].argmax())]
        states = torch.cat([states, norm("norm", z) if raw.get("norm_output") else z], 1)
    return probs.numpy()


@jax.jit
def greedy_draft(models, state):
    def sample(logits, _):
        return logits.argmax(-1), jax.nn.softmax(logits)

    with models.verifier.kernels.in_use():
        return models.drafter.propose(state.drafter, state.context, DEPTH, sample)[0]


def check_against_reference(model, head, prompt, rounds, change=lambda llm: llm):
    import torch

    llm = change(LLM(model, drafter=head, num_draft_tokens=2))
    request = engine_of(llm).requests.build(prompt, SamplingParams(temperature=0, ignore_eos=True))
    state, tokens = after_rounds(llm, request, rounds)
    draft = greedy_draft(engine_of(llm).models, state)
    verifier = transformers_model(model)
    hidden = verifier(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    expected = reference_draft(verifier, head, tokens, hidden)
    np.testing.assert_allclose(draft.probs[0], expected, rtol=1e-3, atol=1e-7)
    assert draft.tokens[0].tolist() == jnp.argmax(expected, -1).tolist()
    return len(tokens) - len(prompt)


@pytest.mark.parametrize(
    "options",
    [
        {"token_ids": range(tiny.VOCAB), "layer": {"rope_theta": 50.0}},
        {
            "token_ids": range(1, tiny.VOCAB, 3),
            "own_rows": True,
            "norm_before_fc": True,
            "norm_before_residual": False,
            "eagle_aux_hidden_state_layer_ids": [2, 0, 1],
        },
    ],
)
def test_drafts_match_after_a_prompt_of_several_chunks(model, tmp_path, options):
    head = tiny.write_head(tmp_path, **options)
    check_against_reference(model, head, list(range(30, 130)), rounds=0)


def test_a_trained_head_matches_after_accepted_and_rejected_drafts(model, trained_head):
    added = check_against_reference(model, trained_head, list(range(40, 80)), rounds=20)
    assert 20 < added < 20 * (DEPTH + 1)


def test_it_matches_after_trees_were_committed(model, trained_head):
    assert check_against_reference(model, trained_head, list(range(40, 80)), 20, with_tree) > 20


def test_it_catches_up_after_rounds_without_it(model, trained_head):
    def resting(llm):
        return variant(llm, plans=[Plan(Shape.chain(0), "xla", defers=True)])

    assert check_against_reference(model, trained_head, list(range(40, 80)), 20, resting) == 20

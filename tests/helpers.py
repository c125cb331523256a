"""What several test files share."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from jspec.decoding.batch import Batch
from jspec.decoding.round import run_rounds

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def train_arguments(model, prompts, out):
    return [
        *("train", "--model", str(model), "--prompts", str(prompts), "--out", str(out)),
        *("--max-length", "48", "--draft-vocab-size", "250", "--epochs", "40"),
        *("--max-num-seqs", "16"),
    ]


def transformers_model(name):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)


def exact_law(reference, prompt, params):
    """Return the probability of every possible output, from transformers and its filters."""
    import torch
    import transformers

    filters = [transformers.TemperatureLogitsWarper(params.temperature)]
    if params.top_k:
        filters.append(transformers.TopKLogitsWarper(params.top_k))
    if params.top_p < 1:
        filters.append(transformers.TopPLogitsWarper(params.top_p))
    law = {(): 1.0}
    for _ in range(params.max_tokens):
        ids = torch.tensor([[*prompt, *start] for start in law])
        scores = transformers.LogitsProcessorList(filters)(ids, reference(ids).logits[:, -1])
        law = {
            (*start, token): law[start] * float(probs[token])
            for start, probs in zip(law, scores.double().softmax(-1), strict=True)
            for token in probs.nonzero()[:, 0].tolist()
        }
    return law


def sample_outputs(llm, prompt, params, rows, batches=1):
    """Run one prompt under many seeds. Return counts of the outputs, and of accepted drafts."""
    request = llm._request(prompt, params)
    batch = Batch(llm._models, llm._plan, 1, request.limit)
    batch.admit(0, prompt, request.settings)

    @jax.jit  # A new function each time, so that it sees any fault that a test has injected.
    def run(models, row, seeds):
        state = jax.tree.map(lambda x: jnp.repeat(x, rows, axis=0), row)
        state = state._replace(settings=state.settings._replace(seed=seeds))
        return run_rounds(models, state, jnp.int32(params.max_tokens), llm._plan).transcript

    counts, accepted = collections.Counter(), 0
    for seeds in np.arange(2 * rows * batches, dtype=np.uint32).reshape(batches, rows, 2):
        transcript = run(llm._models, batch.state, seeds)
        counts.update(map(tuple, transcript.tokens[:, len(prompt) :].tolist()))
        accepted += int(transcript.accepted.sum())
    return counts, accepted


def chi_square_p(counts, law):
    """Return the p-value of `counts` under `law`, with rare outcomes pooled."""
    if not counts.keys() <= law.keys():
        return 0.0
    observed = np.array([counts[outcome] for outcome in law])
    expected = np.array(list(law.values())) * observed.sum() / sum(law.values())
    rare = expected < 5
    if rare.any():
        observed, expected = (np.append(x[~rare], x[rare].sum()) for x in (observed, expected))
    return stats.chisquare(observed, expected).pvalue

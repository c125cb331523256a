"""What several test files share."""

import collections
import contextlib
import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jspec.decoding.keys import request_seed
from jspec.decoding.prefill import prefill_chunk
from jspec.decoding.programs import Batch
from jspec.decoding.round import ACCEPTED, run_round
from jspec.decoding.state import Plan, empty_state, put_rows, take_rows
from jspec.drafters.base import Drafter
from jspec.drafters.tree import Shape
from jspec.engine.drafter_choice import Chosen
from jspec.engine.llm import engine_of, llm_over
from jspec.engine.work import Rounds, Row, Span, Work
from jspec.models.cache import PAGE_SIZE, Placement, consecutive_pages

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tiered(cases, quick=(), slow=()):
    """Return parameters. The test command runs `quick`, CI also `slow`, and a sweep the rest."""
    cases = list(cases)
    assert all(case in cases for case in (*quick, *slow))

    def param(case):
        marks = [] if case in quick else pytest.mark.slow if case in slow else pytest.mark.sweep
        return pytest.param(*case if isinstance(case, tuple) else [case], marks=marks)

    return list(map(param, cases))


def train_arguments(model, prompts, out, kind=("--draft-vocab-size", "250")):
    return [
        *("train", "--model", str(model), "--prompts", str(prompts), "--out", str(out)),
        *("--max-length", "48", *kind, "--epochs", "40"),
        *("--max-num-seqs", "16"),
    ]


def transformers_model(name, dtype="float32"):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).requires_grad_(False)


def assert_bfloat16_logits(name, ids, ours):
    """Ours may be no further from transformers' float32 logits than its own bfloat16 ones are."""
    import torch

    exact, theirs = (
        transformers_model(name, dtype)(torch.tensor(ids)).logits.float().numpy()
        for dtype in ("float32", "bfloat16")
    )
    own, usual = (np.sqrt(np.mean((np.asarray(x) - exact) ** 2)) for x in (ours, theirs))
    print(f"bfloat16 logits are off by {own:.2g}, and transformers' by {usual:.2g}")
    assert usual / 100 < own < usual  # Far below that, the products were not in bfloat16.


def scratch_bytes(step, buffer):
    """Return the temporary memory of a compiled loop over `step(buffer, index)`."""

    def loop(buffer, count):
        return jax.lax.fori_loop(0, count, lambda i, x: step(x, i), buffer)

    return (
        jax.jit(loop, donate_argnums=0)
        .lower(buffer, 3)
        .compile()
        .memory_analysis()
        .temp_size_in_bytes
    )


@jax.jit
def model_logits(decoder, ids):
    tables, pages = consecutive_pages(*ids.shape)
    at = Placement.chain(tables, jnp.zeros(len(ids), int), ids.shape[1])
    return decoder.logits(decoder(decoder.embed(ids), at, decoder.empty_cache(pages), ()).hidden)


def draft_logits(models, ids, length, capacity=32):
    """Prefill the first `length` of `[1, T]` ids, and make the rest the drafts. Return `[K, V]`."""
    return np.asarray(_draft_logits(models, ids, length, capacity))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _draft_logits(models, ids, length, capacity):
    state = empty_state(models, 1, capacity)
    tokens = state.tokens.at[:, :length].set(ids[:, :length])
    settings = state.settings._replace(limit=jnp.array([capacity]))
    state = state._replace(length=jnp.array([length]), tokens=tokens, settings=settings)
    state, _ = prefill_chunk(models, state, jnp.zeros(1, int), None, 24)

    def forced(logits, earlier):
        return ids[:, min(length + len(earlier), ids.shape[1] - 1)], logits

    count = ids.shape[1] - length + 1
    return models.drafter.propose(state.drafter, state.context, count, forced)[0].probs[0]


class _Blind(Drafter):
    def __init__(self, other):
        super().__init__(other.vocab_size, other.taps)
        self.other = other

    @property
    def block_size(self):
        return self.other.block_size

    def empty_state(self, *sizes):
        return self.other.empty_state(*sizes)

    def propose(self, *arguments):
        return self.other.propose(*arguments)

    def grow(self, *arguments):
        return self.other.grow(*arguments)

    def observe(self, state, block):
        zeroed = [jnp.zeros_like(features) for features in block.features]
        return self.other.observe(state, block._replace(features=zeroed))


def with_tree(llm, nodes=6, depth=4, width=3):
    """Return `llm` with one shape of tree, where "auto" would choose by the clock."""
    return variant(
        llm, plans=[Plan(Shape(nodes, depth, width), engine_of(llm).plan.kernels, "coupled")]
    )


def variant(llm, **changes):
    """Return an `LLM` on the same weights, with other fields of the engine's setup."""
    return llm_over(engine_of(llm).variant(**changes))


def small_pool(llm, tokens, **changes):
    """Return `llm` with a cache, and a context, of so many tokens."""
    pages = 1 + tokens // PAGE_SIZE
    sizes = {"max_model_len": tokens, "pages": pages, "first_pages": pages}
    return variant(llm, limits=replace(engine_of(llm).setup.limits, **sizes), **changes)


def assert_no_page_is_held(engine):
    while engine.busy:
        engine.step()
    for pool in engine.scheduler.pools:
        assert (sorted(pool.free), any(pool.holders)) == (list(range(1, pool.size)), False)


def after_rounds(llm, request, rounds):
    """Return the state of a request alone in a new engine, and its tokens."""
    engine = engine_of(llm).variant()
    runner, pages = engine.runner, list(range(16, 0, -1))
    row = Row(engine.job(request, streaming=False), request.prompt, pages=pages)
    runner.allocate(engine.scheduler.pool_size)
    runner.encode_images(span := Span(row, 0, len(row.tokens) - 1))
    runner.launch(Work([row], [span], Rounds([row], 1, engine.plan, rounds) if rounds else None))
    if engine.plan.defers:
        runner.decode(Rounds([row], 1, engine.plan, 0))
    state = Batch(np.array([0]), jnp.array([pages])).rows_of(runner.state)
    return state, state.tokens[0, : state.length[0]].tolist()


@contextlib.contextmanager
def compilations():
    """Yield a list that gains an entry whenever JAX traces, lowers or compiles."""
    events = []

    def note(event, *_, **details):
        if "compile" in event:
            events.append((event, details))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def blinded(llm):
    """Return `llm` with a head that gets zeros for its features."""
    return variant(llm, chosen=Chosen(_Blind(engine_of(llm).models.drafter), "blind"))


def processors(prompt, params, end_tokens=()):
    """Return transformers' logits processors for `params`. It lacks two of the penalties."""
    import torch
    import transformers as hf

    def count_penalties(ids, scores):
        counts = torch.zeros_like(scores)
        counts.scatter_add_(1, ids[:, len(prompt) :], torch.ones(ids.shape))
        return scores - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)

    steps = []
    if params.logit_bias:
        biases = {(token,): bias for token, bias in params.logit_bias.items()}
        steps.append(hf.SequenceBiasLogitsProcessor(biases))
    steps += [hf.RepetitionPenaltyLogitsProcessor(params.repetition_penalty), count_penalties]
    if params.min_tokens:
        stops = [*params.stop_token_ids, *end_tokens]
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


def exact_law(reference, prompt, params, allowed=None):
    """Return the probability of every possible output, from transformers and its processors.

    `allowed(output)` has a flag for each token that may come next.
    """
    import torch

    process, going, ended = processors(prompt, params), {(): 1.0}, {}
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
        ended |= {output: p for output, p in law.items() if output[-1] in params.stop_token_ids}
        going = {output: p for output, p in law.items() if output not in ended}
    return going | ended


def sample_outputs(llm, prompt, params, rows, batches=1, spare=0):
    """Run one prompt under many seeds. Return counts of the outputs, and of accepted drafts."""
    request, models = engine_of(llm).requests.build(prompt, params), engine_of(llm).models
    capacity, shared = request.limit + spare, (len(prompt) - 2) // PAGE_SIZE
    shared *= not models.verifier.config.recurrent  # Its states are not in the pages.

    @jax.jit  # A new function each time, so that it sees any fault that a test has injected.
    def run(models, seeds):
        state = empty_state(models, rows, capacity)
        settings = jax.tree.map(lambda x: jnp.repeat(x, rows, axis=0), request.settings)
        state = state._replace(
            settings=settings._replace(seed=seeds),
            tokens=state.tokens.at[:, : len(prompt)].set(jnp.array(prompt)),
            length=state.length * len(prompt),
            page_tables=state.page_tables.at[:, :shared].set(state.page_tables[0, :shared]),
        )
        if shared > 0:  # As in the engine, the rows reuse the full pages of the prompt.
            first = take_rows(state, jnp.array([0]))
            first, _ = prefill_chunk(models, first, jnp.array([0]), None, shared * PAGE_SIZE)
            state = put_rows(state, jnp.array([0]), first)
        start = max(shared, 0) * PAGE_SIZE
        size = max(len(prompt) - 1 - start, 1)
        state, _ = prefill_chunk(models, state, jnp.full(rows, start), None, size)

        def step(loop):
            after, emitted = run_round(models, loop[0], engine_of(llm).plan)
            new = jnp.arange(emitted.tokens.shape[1]) < (after.length - loop[0].length)[:, None]
            return after, loop[1] + (new & (emitted.origins == ACCEPTED)).sum()

        state, kept = jax.lax.while_loop(lambda loop: loop[0].active.any(), step, (state, 0))
        return state.tokens, state.length, kept

    counts, accepted = collections.Counter(), 0
    for first in range(0, rows * batches, rows):
        seeds = np.array([request_seed(first + row) for row in range(rows)])
        tokens, lengths, kept = jax.device_get(run(models, seeds))
        outputs = zip(tokens.tolist(), lengths, strict=True)
        counts.update(tuple(row[len(prompt) : length]) for row, length in outputs)
        accepted += int(kept)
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

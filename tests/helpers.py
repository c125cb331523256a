"""What several test files share."""

import contextlib
import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles.reference import transformers_model
from oracles.variants import blinded, variant, with_tree  # noqa: F401

from jspec.api.llm import engine_of
from jspec.decoding.prefill import prefill_chunk
from jspec.decoding.programs import Batch
from jspec.decoding.state import empty_state
from jspec.engine.draft_sizer import Choice, DraftSizer
from jspec.engine.work import Rounds, Row, Span, Work
from jspec.ops.attention import PAGE_SIZE, consecutive_pages
from jspec.stores.base import Placement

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


def assert_same_weights(ours, theirs, atol=0):
    leaves = (jax.tree.leaves(engine_of(llm).models) for llm in (ours, theirs))
    for own, other in zip(*leaves, strict=True):
        np.testing.assert_allclose(own, other, rtol=0, atol=atol, strict=True)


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
    with models.verifier.kernels.in_use():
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
    own = models.drafter.borrowing(state.drafter, state.cache)
    return models.drafter.propose(own, state.context, count, forced)[0].probs[0]


def small_pool(llm, tokens, **changes):
    """Return `llm` with a cache, and a context, of so many tokens."""
    pages = 1 + tokens // PAGE_SIZE
    sizes = {"max_model_len": tokens, "pages": pages, "first_pages": pages}
    return variant(llm, limits=replace(engine_of(llm).setup.limits, **sizes), **changes)


def assert_no_page_is_held(engine):
    while engine.busy:
        engine.step()
    scheduler = engine.core.scheduler
    for pool in (*scheduler.pools, *(x.pool for x in scheduler.windows)):
        assert (sorted(pool.free), any(pool.holders)) == (list(range(1, pool.size)), False)


def after_rounds(llm, request, rounds):
    """Return the state of a request alone in a new engine, and its tokens."""
    engine = engine_of(llm).variant()
    runner, pages = engine.core.runner, list(range(16, 0, -1))
    row = Row(engine.job(request, streaming=False), request.prompt, pages=pages)
    runner.allocate(engine.core.scheduler.pool_size)
    span = Span(row, 0, len(row.tokens) - 1)
    work = Work([row], [span], Rounds([row], 1, engine.plan, rounds) if rounds else None)
    engine.core.launch(work)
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


def steer(monkeypatch, plan, rounds=lambda: 1, price=0.0):
    """Let `plan(sizer)` and `rounds()` choose for every sizer, whose drafter stays on."""
    monkeypatch.setattr(DraftSizer, "uses_weights", lambda *_: True)
    monkeypatch.setattr(
        DraftSizer, "choose", lambda self, *_: (Choice(plan(self), price), rounds())
    )

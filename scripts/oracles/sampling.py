"""Many outputs of the jitted round, and whether they follow a law."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int, UInt32
from scipy import stats

from jspec import LLM, SamplingParams
from jspec.api.llm import engine_of
from jspec.decoding.keys import request_seed
from jspec.decoding.prefill import prefill_chunk
from jspec.decoding.round import ACCEPTED, run_round
from jspec.decoding.state import Models, State, empty_state, put_rows, take_rows
from jspec.ops.attention import PAGE_SIZE
from oracles.reference import Law, Output

Loop = tuple[State, Int[Array, ""]]  # with the count of accepted drafts


def sample_outputs(
    llm: LLM, prompt: list[int], params: SamplingParams, rows: int, batches: int = 1, spare: int = 0
) -> tuple[Counter[Output], int]:
    """Run one prompt under many seeds. Return counts of the outputs, and of accepted drafts."""
    request = engine_of(llm).requests.build(prompt, params)
    models = engine_of(llm).models
    capacity = request.limit + spare
    shared = (len(prompt) - 2) // PAGE_SIZE
    shared *= models.verifier.config.paged  # Its states are not in the pages.

    @jax.jit  # A new function each time, so that it sees any fault that a test has injected.
    def run(
        models: Models, seeds: UInt32[Array, "B K"]
    ) -> tuple[Int[Array, "B T"], Int[Array, " B"], Int[Array, ""]]:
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

        def step(loop: Loop) -> Loop:
            after, emitted = run_round(models, loop[0], engine_of(llm).plan)
            new = jnp.arange(emitted.tokens.shape[1]) < (after.length - loop[0].length)[:, None]
            return after, loop[1] + (new & (emitted.origins == ACCEPTED)).sum()

        none = jnp.zeros((), int)
        state, kept = jax.lax.while_loop(lambda loop: loop[0].active.any(), step, (state, none))
        return state.tokens, state.length, kept

    counts = Counter[Output]()
    accepted = 0
    for first in range(0, rows * batches, rows):
        seeds = np.array([request_seed(first + row) for row in range(rows)])
        tokens, lengths, kept = jax.device_get(run(models, seeds))
        outputs = zip(tokens.tolist(), lengths, strict=True)
        counts.update(tuple(row[len(prompt) : length]) for row, length in outputs)
        accepted += int(kept)
    return counts, accepted


def chi_square_p(counts: Counter[Output], law: Law) -> float:
    """Return the p-value of `counts` under `law`, with rare outcomes pooled."""
    if not counts.keys() <= law.keys():
        return 0.0
    observed = np.array([counts[outcome] for outcome in law])
    expected = np.array(list(law.values())) * observed.sum() / sum(law.values())
    rare = expected < 5
    if rare.any():
        observed, expected = (np.append(x[~rare], x[rare].sum()) for x in (observed, expected))
    return stats.chisquare(observed, expected).pvalue

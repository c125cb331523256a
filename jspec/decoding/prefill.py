"""Reading prompts into the caches."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from jspec.decoding.logits import Logprobs, logprobs
from jspec.decoding.state import BACKLOG, Models, State
from jspec.decoding.visual import Visual, before_deepstack
from jspec.drafters.base import Verified
from jspec.ops import buffers
from jspec.ops.sampling import log_softmax
from jspec.stores.base import NO_SLOT, Placement, Write


class Reuse(NamedTuple):
    """The snapshot that each row starts from, and the one that it saves, if any."""

    restored: Int[Array, "*D B"]
    saved: Write


def prefill_chunk(
    models: Models,
    state: State,
    start: Int[Array, " B"],
    visual: Visual | None,
    size: int,
    reuse: Reuse | None = None,
) -> tuple[State, Logprobs]:
    """Run `size` positions of each row's prompt from `start`, and score the tokens after them.

    Several rows may hold consecutive segments of one prompt, which is how a chunk is packed. A
    prompt's last token is left to the first round, so prefill draws nothing.
    """
    verifier, drafter = models
    at = Placement.chain(state.page_tables, start, size)
    real = at.visible.context_lengths >= 0
    count = jnp.clip(state.length - 1 - start, 0, size) * real
    sources = state.slots_of(real & (start > 0))
    writes: tuple[Write, ...] = (Write(state.slots_of(real), count),)
    if reuse is not None:
        sources = jnp.where(reuse.restored == NO_SLOT, sources, reuse.restored)
        writes += (reuse.saved,)
    at = at._replace(live=jnp.arange(size) < count[:, None], slots=sources, writes=writes)
    tokens, next_tokens = (buffers.read(state.tokens, at.cache_indices + i) for i in (0, 1))
    with verifier.kernels.in_use():
        embeddings = verifier.embed(tokens)
        next_positions = at.positions + 1
        if visual is not None:
            embeddings = visual.over(embeddings)
            positions = jnp.asarray(visual.positions)
            at = at._replace(positions=positions[:, :-1])
            next_positions = positions[:, 1:]
        output = verifier(embeddings, at, state.cache, drafter.taps)
        seen = (state.drafter_tables, start, state.if_drafted(count))
        features = output.features
        if drafter.taps_before_deepstack:
            features = before_deepstack(features, drafter.taps, verifier.split(embeddings)[1:])
        block = Verified(*seen, features, tokens, next_tokens, next_positions)
        scores = logprobs(
            state.settings.prompt_logprobs,
            lambda: log_softmax(verifier.logits(output.hidden)),
            next_tokens,
        )
        observe = partial(drafter.observe, block=block)
        if state.drafted is None or not drafter.follows_text:
            drafter_state = observe(state.drafter)
        else:
            drafter_state = buffers.when(state.drafted.any(), observe, state.drafter)
    return state._replace(cache=output.cache, drafter=drafter_state), scores


def catch_up(models: Models, state: State) -> State:
    """Show the drafter what was committed while it did not run."""
    count = state.backlog.size
    features = state.backlog.of_rows
    start = state.length - 1 - count
    indices = buffers.span(start, BACKLOG)
    tokens, next_tokens = (buffers.read(state.tokens, indices + i) for i in (0, 1))
    positions = indices + 1 + state.shift[:, None]
    block = Verified(state.drafter_tables, start, count, features, tokens, next_tokens, positions)
    with models.verifier.kernels.in_use():
        drafter = models.drafter.observe(state.drafter, block)
    return state._replace(drafter=drafter, backlog=state.backlog._replace(size=0 * count))

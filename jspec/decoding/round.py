"""The round: draft, verify, accept, commit. Plain decoding is the same round with no drafts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int

from jspec.decoding.logits import Logprobs
from jspec.decoding.rules import Coupled, Rejection
from jspec.decoding.state import FAILED, RUNNING, STOPPED, Models, Plan, State
from jspec.drafters.base import Drafter, Verified
from jspec.drafters.tree import Tree, lineage
from jspec.models import buffers
from jspec.models.cache import Placement

PLAIN, ACCEPTED, RESAMPLED, BONUS = range(4)
WINDOW = 128  # the most tokens that one call of `run_rounds` gives a row


class Emitted(NamedTuple):
    """New tokens, with what is known about each."""

    tokens: Int[Array, "B T"]
    origins: Int[Array, "B T"]
    drafted: Int[Array, "B T"]  # the size of the draft, at the first token of each round
    scores: Logprobs


def run_round(models: Models, state: State, plan: Plan) -> tuple[State, Emitted]:
    """Add between 1 and `plan.shape.depth + 1` tokens to every active row."""
    verifier, drafter = models
    # An idle row stands at the start, so that its length costs the others nothing.
    view = state._replace(
        length=jnp.where(state.active, state.length, 1),
        status=jnp.where(state.active, RUNNING, STOPPED),
    )
    rule = (Coupled if plan.verification == "coupled" else Rejection)(view, plan)
    start = view.length - 1

    # Draft. A chain is cut to the request, so that a seed gives one text in a cache of any size.
    drafting = drafter if plan.shape.nodes else Drafter(drafter.vocab_size)
    draft, drafter_state = rule.draft(drafting)
    room = state.capacity if plan.shape.branches else state.settings.limit[:, None]
    fits = buffers.span(view.length, plan.shape.nodes) < room
    draft = draft._replace(tokens=jnp.where(fits, draft.tokens, -1))

    # Verify the last token and the drafts in one pass.
    block = jnp.concatenate([buffers.read(state.tokens, start[:, None]), draft.tokens], axis=1)
    parents = jnp.pad(draft.parents + 1, ((0, 0), (1, 0)), constant_values=-1)
    at = Placement.tree(start, lineage(parents), state.capacity).shifted(state.shift)
    output = verifier(verifier.embed(block), at, state.cache, drafter.taps)
    logits = verifier.logits(output.hidden)

    # Accept a path of the draft, and draw one more token.
    accepted, tokens, path, scores = rule.accept(draft, logits)
    count, status = _cut(state, tokens, accepted + 1)
    emitted = Emitted(tokens, *_origins(draft, accepted, path), scores)

    # Commit. Whatever lies past a row's new length is masked, and later overwritten.
    indices, cache, backlog = buffers.span(start, tokens.shape[1]), output.cache, state.backlog
    if plan.shape.branches:
        cache = tuple(layer.moved(start[:, None] + path, indices) for layer in cache)
    features = [buffers.read(x, path) for x in output.features]
    if plan.defers:
        backlog = backlog.added(features, count)
    else:
        inputs, positions = buffers.read(block, path), indices + 1 + state.shift[:, None]
        verified = Verified(start, count, features, inputs, tokens, positions)
        drafter_state = drafter.observe(drafter_state, verified)
    new = jnp.arange(tokens.shape[1]) < count[:, None]
    return state._replace(
        tokens=buffers.write(state.tokens, buffers.span(state.length, tokens.shape[1]), tokens),
        length=state.length + count,
        status=status,
        counts=state.counts.at[jnp.arange(len(tokens))[:, None], tokens].add(new),
        cache=cache,
        drafter=drafter_state,
        backlog=backlog,
    ), emitted


def _cut(
    state: State, tokens: Int[Array, "B T"], count: Int[Array, " B"]
) -> tuple[Int[Array, " B"], Int[Array, " B"]]:
    """End each run at the row's limit, a stop token or a failed draw. Return counts and status."""
    count = jnp.where(state.active, jnp.minimum(count, state.settings.limit - state.length), 0)
    stops = buffers.read(state.settings.stop_tokens, tokens)
    ends = (stops | (tokens < 0)) & (jnp.arange(tokens.shape[1]) < count[:, None])
    ended, end = ends.any(axis=1), jnp.argmax(ends, axis=1).astype(jnp.int32)
    failed = buffers.read(tokens, end[:, None])[:, 0] < 0
    return (
        jnp.where(ended, jnp.where(failed, end, end + 1), count),
        jnp.where(ended, jnp.where(failed, FAILED, STOPPED), state.status),
    )


def _origins(
    draft: Tree, accepted: Int[Array, " B"], path: Int[Array, "B T"]
) -> tuple[Int[Array, "B T"], Int[Array, "B T"]]:
    """The drawn token takes the place of a rejected draft, or is a bonus where the draft ends."""
    real, steps, accepted = draft.tokens >= 0, jnp.arange(path.shape[1]), accepted[:, None]
    rejected = (real & (draft.parents + 1 == buffers.read(path, accepted))).any(1, keepdims=True)
    drawn = jnp.where(rejected, RESAMPLED, jnp.where(accepted > 0, BONUS, PLAIN))
    size = real.sum(1, keepdims=True, dtype=jnp.int32)
    return jnp.where(steps < accepted, ACCEPTED, drawn).astype(jnp.int32), size * (steps == 0)


def run_rounds(
    models: Models, state: State, rounds: Int[Array, ""], plan: Plan
) -> tuple[State, Emitted, Int[Array, ""]]:
    """Run `rounds` rounds on the device, or fewer if a row ends or fills its window.

    Return all that they emitted, and how many ran.
    """

    def goes_on(loop: tuple[State, Emitted, Array]) -> Array:
        now, _, done = loop
        room = (now.length - state.length).max() + plan.shape.depth < WINDOW
        return (done < rounds) & room & now.active.any() & (now.active == state.active).all()

    def step(loop: tuple[State, Emitted, Array]) -> tuple[State, Emitted, Array]:
        now, window, done = loop
        after, emitted = run_round(models, now, plan)
        indices = buffers.span(now.length - state.length, emitted.tokens.shape[1])
        window = jax.tree.map(lambda x, new: buffers.write(x, indices, new), window, emitted)
        return after, window, done + 1

    zeros = jnp.zeros((len(state.length), WINDOW), jnp.int32)
    nothing = Emitted(zeros, zeros, zeros, Logprobs.zeros(zeros.shape))
    return lax.while_loop(goes_on, step, (state, nothing, jnp.int32(0)))

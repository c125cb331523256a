"""The round: draft, verify, accept, commit. Plain decoding is the same round with no drafts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jspec.decoding import drafting
from jspec.decoding.drafting import NO_HINTS, Hints
from jspec.decoding.guided import Checked
from jspec.decoding.logits import Logprobs
from jspec.decoding.rules import rule_for
from jspec.decoding.state import BACKLOG, FAILED, STOPPED, Models, Plan, State
from jspec.drafters.base import Verified
from jspec.drafters.learned import ENDING
from jspec.drafters.tree import Tree, lineage
from jspec.ops import buffers
from jspec.ops.attention import PageTables
from jspec.stores.base import Accepted, Placement

PLAIN, ACCEPTED, RESAMPLED, BONUS = range(4)
WINDOW = 64  # the most tokens that one call of `run_rounds` gives a row


class Sources(NamedTuple):
    """The node that each accepted token was, for judging what a smaller draft would give."""

    ranks: Int[Array, "B T"]
    chances: Float[Array, "B T"]


class Emitted(NamedTuple):
    """New tokens, with what is known about each."""

    tokens: Int[Array, "B T"]
    origins: Int[Array, "B T"]
    drafted: Int[Array, "B T"]  # the size of the draft, at the first token of each round
    scores: Logprobs
    sources: Sources | None  # unless the plan has no drafts


def run_round(
    models: Models, state: State, plan: Plan, hints: Hints = NO_HINTS, given: Checked | None = None
) -> tuple[State, Emitted]:
    """Add between 1 and `plan.shape.depth + 1` tokens to every active row.

    Under a grammar the draft is `given`, with its masks.
    """
    with models.verifier.kernels.in_use():
        return _round(models, state, plan, hints, given)


def _round(
    models: Models, state: State, plan: Plan, hints: Hints, given: Checked | None
) -> tuple[State, Emitted]:
    verifier, drafter = models
    busy = state.without_idle_pages()
    start = state.length - 1

    # Draft. A chain stops at the request's limit, so that a seed's text is the same in any cache.
    if given is None or not plan.shape.nodes:
        draft, probs, state = drafting.draft(drafter, state, plan, hints)
    else:
        draft = given.tree
        probs = given.probs
    room = state.capacity if plan.shape.branches else state.settings.limit[:, None]
    fits = buffers.span(state.length, plan.shape.nodes) < room
    draft = draft._replace(tokens=jnp.where(fits, draft.tokens, -1))

    # Verify the last token and the drafts in one pass.
    block = jnp.concatenate([buffers.read(state.tokens, start[:, None]), draft.tokens], axis=1)
    live = (block >= 0) & state.active[:, None]
    at = _place(draft, busy.page_tables, start, plan).shifted(state.shift)
    at = at._replace(live=live, slots=state.slots_of(state.active))
    output = verifier(verifier.embed(block), at, state.cache, drafter.taps)
    logits = verifier.logits(output.hidden)

    # Accept a path of the draft, and draw one more token.
    masks = None if given is None else given.masks
    accepted, tokens, path, scores = rule_for(busy, plan).accept(draft, probs, logits, masks)
    count, status = _cut(state, tokens, accepted + 1)
    emitted = Emitted(tokens, *_origins(draft, accepted, path), scores, _sources(draft, path))

    # Commit. Whatever lies past a row's new length is masked, and later overwritten.
    cache = output.committed(at, Accepted(start, path, count))
    indices = buffers.span(start, tokens.shape[1])
    features = [buffers.read(x, path) for x in output.features]
    seen = state.if_drafted(count)
    if not plan.defers:
        inputs = buffers.read(block, path)
        positions = indices + 1 + state.shift[:, None]
        verified = Verified(busy.drafter_tables, start, seen, features, inputs, tokens, positions)
        state = state._replace(drafter=drafter.observe(state.drafter, verified))
    elif drafter.follows_text:
        state = state._replace(backlog=state.backlog.added(features, seen))
    if state.recall is not None and plan.shape.nodes and plan.verification == "coupled":
        endings = draft.endings(state.context.ending(ENDING))
        state = state._replace(learned=state.recall.noting(endings, logits, live))
    new = jnp.arange(tokens.shape[1]) < count[:, None]
    return state._replace(
        tokens=buffers.write(state.tokens, buffers.span(state.length, tokens.shape[1]), tokens),
        length=state.length + count,
        status=status,
        counts=state.counts.at[jnp.arange(len(tokens))[:, None], tokens].add(new),
        cache=cache,
    ), emitted


def _sources(draft: Tree, path: Int[Array, "B T"]) -> Sources | None:
    if not draft.tokens.size:
        return None
    ranks = jnp.maximum(jnp.roll(path, -1, axis=1) - 1, 0)
    return Sources(ranks, buffers.read(draft.chances, ranks))


def _place(draft: Tree, tables: PageTables, start: Int[Array, " B"], plan: Plan) -> Placement:
    """A chain needs no mask, and so suits more attention kernels than a tree does."""
    if not plan.shape.branches:
        return Placement.chain(tables, start, 1 + plan.shape.nodes)
    return Placement.tree(tables, start, lineage(draft.with_root().parents))


def _cut(
    state: State, tokens: Int[Array, "B T"], count: Int[Array, " B"]
) -> tuple[Int[Array, " B"], Int[Array, " B"]]:
    """End each run at the row's limit, a stop token or a failed draw. Return counts and status."""
    count = jnp.where(state.active, jnp.minimum(count, state.settings.limit - state.length), 0)
    stops = buffers.read(state.settings.stop_tokens, tokens)
    ends = (stops | (tokens < 0)) & (jnp.arange(tokens.shape[1]) < count[:, None])
    ended = ends.any(axis=1)
    end = jnp.argmax(ends, axis=1).astype(jnp.int32)
    failed = buffers.read(tokens, end[:, None])[:, 0] < 0
    return (
        jnp.where(ended, jnp.where(failed, end, end + 1), count),
        jnp.where(ended, jnp.where(failed, FAILED, STOPPED), state.status),
    )


def _origins(
    draft: Tree, accepted: Int[Array, " B"], path: Int[Array, "B T"]
) -> tuple[Int[Array, "B T"], Int[Array, "B T"]]:
    """The drawn token takes the place of a rejected draft, or is a bonus where the draft ends."""
    real = draft.tokens >= 0
    steps = jnp.arange(path.shape[1])
    accepted = accepted[:, None]
    rejected = (real & (draft.parents + 1 == buffers.read(path, accepted))).any(1, keepdims=True)
    drawn = jnp.where(rejected, RESAMPLED, jnp.where(accepted > 0, BONUS, PLAIN))
    size = real.sum(1, keepdims=True, dtype=jnp.int32)
    return jnp.where(steps < accepted, ACCEPTED, drawn).astype(jnp.int32), size * (steps == 0)


def run_rounds(
    models: Models,
    state: State,
    rounds: Int[Array, ""],
    plan: Plan,
    hints: Hints = NO_HINTS,
    given: Checked | None = None,
) -> tuple[State, Emitted, Int[Array, ""]]:
    """Run `rounds` rounds on the device, or fewer if a row ends, or fills its window or backlog.

    Return all that they emitted, and how many ran. A prediction or a `given` draft serves only one.
    """
    rounds = rounds if given is None and hints.predicted is None else jnp.minimum(rounds, 1)

    def goes_on(loop: tuple[State, Emitted, Array]) -> Array:
        now, _, done = loop
        room = (now.length - state.length).max() + plan.shape.depth < WINDOW
        room &= (now.backlog.size < BACKLOG).all(where=now.active)
        return (done < rounds) & room & now.active.any() & (now.active == state.active).all()

    def step(loop: tuple[State, Emitted, Array]) -> tuple[State, Emitted, Array]:
        now, window, done = loop
        after, emitted = run_round(models, now, plan, hints, given)
        indices = buffers.span(now.length - state.length, emitted.tokens.shape[1])
        window = jax.tree.map(lambda x, new: buffers.write(x, indices, new), window, emitted)
        return after, window, done + 1

    zeros = jnp.zeros((len(state.length), WINDOW), jnp.int32)
    sources = Sources(zeros, zeros.astype(jnp.float32)) if plan.shape.nodes else None
    nothing = Emitted(zeros, zeros, zeros, Logprobs.zeros(zeros.shape), sources)
    return lax.while_loop(goes_on, step, (state, nothing, jnp.int32(0)))

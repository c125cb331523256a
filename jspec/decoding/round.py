"""The round: draft, verify, accept, commit. Plain decoding is the same round with no drafts."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jspec.decoding.guided import Checked
from jspec.decoding.logits import Logprobs
from jspec.decoding.rules import rule_for
from jspec.decoding.state import BACKLOG, FAILED, STOPPED, Models, Plan, State
from jspec.drafters.base import Drafter, Verified
from jspec.drafters.tree import Tree, lineage
from jspec.ops import buffers
from jspec.ops.attention import PageTables
from jspec.stores.base import Accepted, Placement

PLAIN, ACCEPTED, RESAMPLED, BONUS = range(4)
WINDOW = 64  # the most tokens that one call of `run_rounds` gives a row

Value = TypeVar("Value")
# What verifying the likeliest node of a tree costs, and the next, and so on, in expected tokens.
NodeCosts = Float[Array, "*D N"] | None


class Emitted(NamedTuple):
    """New tokens, with what is known about each."""

    tokens: Int[Array, "B T"]
    origins: Int[Array, "B T"]
    drafted: Int[Array, "B T"]  # the size of the draft, at the first token of each round
    scores: Logprobs


def run_round(
    models: Models,
    state: State,
    plan: Plan,
    node_costs: NodeCosts = None,
    given: Checked | None = None,
) -> tuple[State, Emitted]:
    """Add between 1 and `plan.shape.depth + 1` tokens to every active row.

    Under a grammar the draft is `given`, with its masks.
    """
    with models.verifier.kernels.in_use():
        return _round(models, state, plan, node_costs, given)


def _round(
    models: Models, state: State, plan: Plan, node_costs: NodeCosts, given: Checked | None
) -> tuple[State, Emitted]:
    verifier, drafter = models
    busy = state.without_idle_pages()
    rule = rule_for(busy, plan)
    tables = busy.page_tables
    start = state.length - 1

    # Draft. A chain stops at the request's limit, so that a seed's text is the same in any cache.
    drafting = drafter if plan.shape.nodes else Drafter(drafter.vocab_size)
    if given is None or not plan.shape.nodes:
        draft, probs, drafter_state = rule.draft(drafting)
    else:
        draft = given.tree
        probs = given.probs
        drafter_state = state.drafter
    if node_costs is not None:
        assert plan.verification == "coupled", "Under the other rules this would bias the output."
        draft = draft.pruned(node_costs)
    room = state.capacity if plan.shape.branches else state.settings.limit[:, None]
    fits = buffers.span(state.length, plan.shape.nodes) < room
    draft = draft._replace(tokens=jnp.where(fits, draft.tokens, -1))

    # Verify the last token and the drafts in one pass.
    block = jnp.concatenate([buffers.read(state.tokens, start[:, None]), draft.tokens], axis=1)
    at = _place(draft, tables, start, plan).shifted(state.shift)
    at = at._replace(live=(block >= 0) & state.active[:, None], slots=state.slots_of(state.active))
    output = verifier(verifier.embed(block), at, state.cache, drafter.taps)
    logits = verifier.logits(output.hidden)

    # Accept a path of the draft, and draw one more token.
    masks = None if given is None else given.masks
    accepted, tokens, path, scores = rule.accept(draft, probs, logits, masks)
    count, status = _cut(state, tokens, accepted + 1)
    emitted = Emitted(tokens, *_origins(draft, accepted, path), scores)

    # Commit. Whatever lies past a row's new length is masked, and later overwritten.
    cache = output.committed(at, Accepted(start, path, count))
    indices = buffers.span(start, tokens.shape[1])
    backlog = state.backlog
    features = [buffers.read(x, path) for x in output.features]
    if plan.defers:
        backlog = backlog.added(features, count)
    else:
        inputs = buffers.read(block, path)
        positions = indices + 1 + state.shift[:, None]
        verified = Verified(tables, start, count, features, inputs, tokens, positions)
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
    node_costs: NodeCosts = None,
    given: Checked | None = None,
) -> tuple[State, Emitted, Int[Array, ""]]:
    """Run `rounds` rounds on the device, or fewer if a row ends, or fills its window or backlog.

    Return all that they emitted, and how many ran. A `given` draft serves only one.
    """
    rounds = rounds if given is None else jnp.minimum(rounds, 1)

    def goes_on(loop: tuple[State, Emitted, Array]) -> Array:
        now, _, done = loop
        room = (now.length - state.length).max() + plan.shape.depth < WINDOW
        room &= (now.backlog.size < BACKLOG).all(where=now.active)
        return (done < rounds) & room & now.active.any() & (now.active == state.active).all()

    def step(loop: tuple[State, Emitted, Array]) -> tuple[State, Emitted, Array]:
        now, window, done = loop
        after, emitted = run_round(models, now, plan, node_costs, given)
        indices = buffers.span(now.length - state.length, emitted.tokens.shape[1])
        window = jax.tree.map(lambda x, new: buffers.write(x, indices, new), window, emitted)
        return after, window, done + 1

    zeros = jnp.zeros((len(state.length), WINDOW), jnp.int32)
    nothing = Emitted(zeros, zeros, zeros, Logprobs.zeros(zeros.shape))
    return lax.while_loop(goes_on, step, (state, nothing, jnp.int32(0)))


def when(needed: Bool[Array, ""], step: Callable[[Value], Value], value: Value) -> Value:
    """Apply `step` only if it is needed. `lax.cond` would copy the caches; a loop does not."""
    return lax.while_loop(
        lambda loop: loop[0], lambda loop: (jnp.array(False), step(loop[1])), (needed, value)
    )[1]

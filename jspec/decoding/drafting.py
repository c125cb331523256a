"""The first step of a round: the drafter's draft, with any text that the request predicts."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jspec.decoding.rules import FirstMasks, Probs, rule_for
from jspec.decoding.state import Plan, State
from jspec.drafters.base import Draft, Drafter
from jspec.drafters.tree import Tree
from jspec.ops.attention import NULL_PAGE

TRUSTED = 0.8  # If a prediction's next token has this chance, the drafter's steps would not pay.


class Hints(NamedTuple):
    """What the host knows about a round's draft."""

    price: Float[Array, "*D"] | None = None  # for a plan that prunes: a node's least chance
    predicted: Tree | None = None  # a chain of the plan's depth. It serves only one round.


NO_HINTS = Hints()


def draft(
    drafter: Drafter,
    state: State,
    plan: Plan,
    hints: Hints,
    forced: Int[Array, "B F"] | None = None,
    masks: FirstMasks = None,
) -> tuple[Tree, Probs, State]:
    """Return a draft, which follows any `forced` tokens, and the state that drafting leaves."""
    coupled = plan.verification == "coupled"
    shape = plan.grown or plan.shape
    drafter = drafter if shape.nodes else Drafter(drafter.vocab_size)
    price, predicted = hints
    ahead = state.without_idle_pages()
    if predicted is not None and coupled:
        trusted = (predicted.chances[:, :1] >= TRUSTED) & (predicted.tokens[:, :1] >= 0)
        ahead = ahead._replace(page_tables=jnp.where(trusted, NULL_PAGE, ahead.page_tables))
    own = drafter.borrowing(state.drafter, state.cache)
    context = ahead.context._replace(price=0.0 if price is None else price)
    if forced is not None:
        own = drafter.advanced(own, context, forced)
        # Forced tokens are always accepted, so no other round takes its noise from this length.
        context = context.after(forced, (forced >= 0).sum(axis=1, dtype=jnp.int32))
    rule = rule_for(ahead._replace(length=context.length), plan)
    tree, probs, own = rule.draft(drafter, own, context, shape, masks)
    if predicted is not None and probs is None:
        tree = tree.joined(predicted, plan.shape)
    elif predicted is not None and probs is not None:
        given = predicted.tokens[:, :1] >= 0
        certain = Draft.certain(predicted.tokens, drafter.vocab_size)
        tree = Tree.chain(jnp.where(given, certain.tokens, tree.tokens))
        probs = jnp.where(given[..., None], certain.probs, probs)
    if price is not None:
        assert coupled, "Under the other rules this would bias the output."
        tree = tree.pruned(price)
    own, cache = drafter.returning(own, state.cache)
    return tree, probs, state._replace(drafter=own, cache=cache)

"""The drafting half of a round under a grammar.

A grammar runs on the host, so such a round is two programs. This one drafts. The host then checks
the draft and computes a mask for each node, and the usual round verifies what it is given.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, UInt32

from jspec.decoding.rules import rule_for
from jspec.decoding.state import Models, Plan, State
from jspec.drafters.tree import Tree
from jspec.ops import buffers


class Opening(NamedTuple):
    """What the grammar says before anything is drafted."""

    forced: Int[Array, "*D B F"]  # the tokens that must come next, and then -1
    masks: UInt32[Array, "*D B W"]  # for the token after them


class Checked(NamedTuple):
    """A draft that starts with the forced tokens. `masks` has the root first, then each node."""

    tree: Tree
    probs: Float[Array, "*D B K V"] | None  # what a sampled chain was drawn from
    masks: UInt32[Array, "*D B N+1 W"]


def draft(
    models: Models, state: State, plan: Plan, opening: Opening
) -> tuple[Tree, Float[Array, "B K V"] | None, Any]:
    """Return what follows the forced tokens, `Checked.probs`, and the drafter's state."""
    state = state.without_idle_pages()
    forced, masks = opening
    count = (forced >= 0).sum(axis=1, dtype=jnp.int32)
    # Forced tokens are always accepted, so no other round takes its drafts' noise from this length.
    ahead = state._replace(
        tokens=buffers.write(state.tokens, buffers.span(state.length, forced.shape[1]), forced),
        length=state.length + count,
        drafter=models.drafter.advanced(state.drafter, state.context, forced),
    )
    tree, probs, drafter_state = rule_for(ahead, plan).draft(models.drafter, masks)
    if probs is not None:
        later = buffers.read(probs, buffers.span(-count, forced.shape[1]).clip(0))
        certain = jax.nn.one_hot(forced, probs.shape[2], dtype=probs.dtype)
        probs = jnp.where(forced[..., None] >= 0, certain, later)
    return tree, probs, drafter_state

"""The drafting half of a round under a grammar.

A grammar runs on the host, so such a round is two programs. This one drafts. The host then checks
the draft and computes a mask for each node, and the usual round verifies what it is given.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, UInt32

from jspec.decoding import drafting
from jspec.decoding.drafting import Hints
from jspec.decoding.state import Models, Plan, State
from jspec.drafters.tree import Tree
from jspec.ops import buffers


class Opening(NamedTuple):
    """What the grammar says before anything is drafted."""

    forced: Int[Array, "*D B F"]  # the tokens that must come next, and then -1
    masks: UInt32[Array, "*D B W"]  # for the token after them
    predicted: Tree  # what each request expects after them


class Checked(NamedTuple):
    """A draft that starts with the forced tokens. `masks` has the root first, then each node."""

    tree: Tree
    probs: Float[Array, "*D B K V"] | None  # what a sampled chain was drawn from
    masks: UInt32[Array, "*D B N+1 W"]


def draft(
    models: Models, state: State, plan: Plan, opening: Opening
) -> tuple[Tree, Float[Array, "B K V"] | None, State]:
    """Return what follows the forced tokens, `Checked.probs`, and the state after drafting."""
    forced, masks, predicted = opening
    hints = Hints(predicted=predicted)
    tree, probs, state = drafting.draft(models.drafter, state, plan, hints, forced, masks)
    count = (forced >= 0).sum(axis=1, dtype=jnp.int32)
    if probs is not None:
        later = buffers.read(probs, buffers.span(-count, forced.shape[1]).clip(0))
        certain = jax.nn.one_hot(forced, probs.shape[2], dtype=probs.dtype)
        probs = jnp.where(forced[..., None] >= 0, certain, later)
    return tree, probs, state

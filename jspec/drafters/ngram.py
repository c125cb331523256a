"""Drafting with no weights, from the request's own text and from what was learned before it.

A sampled chain copies only from the request's own text, since under the token and block rules a
seed's text depends on the drafts.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from jspec.drafters import growth
from jspec.drafters.base import Context, Draft, Drafter, Rank, Sample
from jspec.drafters.learned import ENDING, Learned
from jspec.drafters.tree import Shape, Tree
from jspec.ops import buffers

LONGEST_MATCH = 8
EVEN_MATCH = 2.5  # After a match of this length, the next token is as likely to match as not.
SUCCESSOR_LEVELS = 4
LEAST_SUCCESSOR_CHANCE = 0.1


class NgramDrafter(Drafter):
    """It merges what followed the text's ending before with a tree of likely successors."""

    def __init__(self, vocab_size: int, shortest_match: int = 2):
        """`shortest_match` applies to sampled chains. Elsewhere a match of one token is enough."""
        super().__init__(vocab_size)
        self.shortest_match = shortest_match

    def empty_memory(self, scopes: int) -> Learned:
        return Learned.empty(scopes, successors=True)

    def propose(
        self, state: Any, context: Context, count: int, sample: Sample
    ) -> tuple[Draft, Any]:
        drafts, matched = copy(context, count)
        drafts = jnp.where(matched[:, None] >= self.shortest_match, drafts, -1)
        return Draft.certain(drafts, self.vocab_size), state

    def grow(self, state: Any, context: Context, shape: Shape, rank: Rank) -> tuple[Tree, Any]:
        tree = _successors(context, shape, rank)
        return tree.joined(copied(context, shape.depth), shape), state


def copy(context: Context, count: int) -> tuple[Int[Array, "B K"], Int[Array, " B"]]:
    """Return what followed each row's longest and latest match, and that match's length."""
    tokens = context.tokens
    length = context.length
    capacity = tokens.shape[1]
    source = jnp.arange(capacity, dtype=jnp.int32)  # where a copy would start
    matching = source < length[:, None]
    matched = jnp.zeros_like(tokens)
    before = jnp.pad(tokens, ((0, 0), (LONGEST_MATCH, 0)), constant_values=-2)
    ending = context.ending(LONGEST_MATCH)
    for first in reversed(range(LONGEST_MATCH)):
        matching &= before[:, first : first + capacity] == ending[:, first, None]
        matched += matching
    longest, start = jnp.divmod((matched * capacity + source).max(axis=1), capacity)
    # A copy that reaches the end of the text wraps around, and so repeats the copied span.
    period = jnp.maximum(length - start, 1)[:, None]
    drafts = buffers.read(tokens, start[:, None] + buffers.span(0 * start, count) % period)
    return jnp.where(longest[:, None] > 0, drafts, -1), longest


def copied(context: Context, count: int) -> Tree:
    """Return a chain from the row's own text or an earlier answer, whichever matches for longer."""
    drafts, matched = copy(context, count)
    if context.recall is not None:
        earlier, longer = context.recall.copy(context.ending(LONGEST_MATCH), count)
        better = (longer > matched) & (earlier[:, 0] >= 0)
        drafts = jnp.where(better[:, None], earlier, drafts)
        matched = jnp.where(better, longer, matched)
    matches = buffers.span(matched, count).astype(jnp.float32)
    return Tree.chain(drafts, jnp.cumprod(matches / (matches + EVEN_MATCH), axis=1))


def likeliest_chain(context: Context, count: int) -> Tree:
    """Return the copy, or the chain of each token's best successor if that promises more."""
    assert context.recall is not None
    ending = context.ending(ENDING)
    tokens = []
    shares = []
    for _ in range(count):
        ids, chances = (x[:, 0] for x in context.recall.successors(ending[:, None]))
        tokens.append(buffers.read(ids, chances.argmax(axis=1, keepdims=True)))
        shares.append(chances.max(axis=1, keepdims=True))
        ending = jnp.concatenate([ending[:, 1:], tokens[-1]], axis=1)
    chain = Tree.chain(jnp.hstack(tokens), jnp.cumprod(jnp.hstack(shares), axis=1))
    return chain.joined(copied(context, count), Shape.chain(count))


def _successors(context: Context, shape: Shape, rank: Rank) -> Tree:
    """A node's output is the ending of the text up to it."""
    recall = context.recall
    if recall is None:
        return Tree.empty(len(context.tokens), shape.nodes)

    def guess(endings: Int[Array, "B W L"], level: Array) -> growth.Guesses:
        ids, chances = recall.successors(endings)
        logits = jnp.log(chances)
        shares = chances.sum(axis=2, keepdims=True) * rank(logits, ids, level)
        return growth.Guesses(jnp.where(chances > 0, ids, -1), logits, shares)

    def expand(cache: None, endings: Array, ids: Array, *_: Array) -> tuple[Array, None]:
        return jnp.concatenate([endings[..., 1:], ids[..., None]], axis=2), cache

    root = context.ending(ENDING)[:, None]
    limits = growth.Limits(context.price, None, SUCCESSOR_LEVELS, LEAST_SUCCESSOR_CHANCE)
    return growth.grow(shape, root, guess(root, jnp.int32(0)), None, guess, expand, limits)[0]

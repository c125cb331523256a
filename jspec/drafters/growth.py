"""Growing a draft tree: expand each level's likeliest nodes, then keep the likeliest overall.

This is EAGLE-2 (Li et al. 2024, arXiv 2406.16858), with an early stop when the drafter is unsure.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jspec.drafters.tree import ROOT, Shape, Tree, lineage
from jspec.ops import buffers
from jspec.ops.sampling import best_of

MOST_LEVELS = 6
USUAL_LEVELS = 3  # that a network adds to a tree before it stops
# If a level's acceptance chances sum to less than this, the next level is not worth its time.
LEAST_CHANCE = 0.55


class Guesses(NamedTuple):
    """The C candidates for the children of each of W nodes."""

    ids: Int[Array, "B W C"]
    logits: Float[Array, "B W C"]
    chances: Float[Array, "B W C"]


Outputs = Any  # of the drafter at some nodes: `[B, W, ...]` arrays
# (outputs [B, W, H], how many draft tokens precede their children) -> the children's candidates.
Guess = Callable[[Outputs, Array], Guesses]
# (cache, the parents' outputs [B, W, H], tokens [B, W], the ancestor mask [B, E, E] of all expanded
# nodes, the index of the first of these W among them) -> outputs [B, W, H], and the cache.
Expand = Callable[[Any, Outputs, Array, Array, Array], tuple[Outputs, Any]]


class Limits(NamedTuple):
    price: Float[Array, ""] | float  # as in `Context`
    live: Bool[Array, " B"] | None  # the rows to draft for; by default all
    levels: int = MOST_LEVELS
    least_chance: float | None = None  # if it is not the usual one


class _Growth(NamedTuple):
    level: Int[Array, ""]
    cache: Any
    outputs: Outputs  # of the nodes that were expanded last
    newest: Tree  # their children
    pool: Tree  # every level so far, each as wide as `newest`
    expanded: Int[Array, "B E"]  # each expanded node's parent, as an index into the expanded nodes


def lookahead(shape: Shape) -> int:
    """Return the most cache entries that a round writes past a row's length, in either model."""
    return max(shape.nodes, (min(shape.depth, MOST_LEVELS) - 1) * shape.width) + 1


def grow(
    shape: Shape,
    output: Outputs,
    first_level: Guesses,
    cache: Any,
    guess: Guess,
    expand: Expand,
    limits: Limits,
) -> tuple[Tree, Any]:
    """Grow a tree from the drafter's `output` at the root, whose candidates are `first_level`."""
    rows = len(first_level.ids)
    width = shape.width
    fan = width + 2 if shape.branches else 1
    levels = min(shape.depth, limits.levels) if shape.branches else shape.depth

    def children(guesses: Guesses, nodes: Array, chances: Array) -> Tree:
        """Return the `fan` likeliest children of each of `[B, W]` nodes, as `[B, W * fan]`.

        A node with a negative chance gets none.
        """
        ids = guesses.ids
        # If rounding lifted a child above its parent, the tree would be sorted out of order.
        shares = jnp.minimum(jnp.nan_to_num(guesses.chances), 1) * chances[..., None]
        shares = jnp.where((chances[..., None] < 0) | (ids < 0), -1, shares)
        # Pad, in case there are fewer than `fan` candidates.
        shares = jnp.pad(shares, ((0, 0), (0, 0), (0, fan)), constant_values=-1)
        shares, order = best_of(shares, fan)
        ids = jnp.where(shares < 0, -1, jnp.take_along_axis(ids, order, axis=2, mode="clip"))
        parents = jnp.repeat(nodes, fan, axis=1)
        return Tree(lax.collapse(ids, 1), parents, lax.collapse(jnp.maximum(shares, 0), 1))

    def added(pool: Tree, nodes: Tree, level: Array) -> Tree:
        put = partial(lax.dynamic_update_slice_in_dim, start_index=level * width * fan, axis=1)
        return jax.tree.map(put, pool, nodes)

    def deepen(so_far: _Growth) -> _Growth:
        level, cache, outputs, newest, pool, expanded = so_far
        chances, chosen = best_of(newest.chances, width)
        first = (level - 1) * width
        origins = chosen // fan
        above = jnp.where(level > 1, first - width + origins, ROOT)
        expanded = lax.dynamic_update_slice_in_dim(expanded, above, first, axis=1)
        parents = jax.tree.map(lambda x: buffers.read(x, origins), outputs)
        tokens = buffers.read(newest.tokens, chosen)
        # Where nodes have a price, the kernels skip padding, so a row can stop before the others.
        going = promising(newest)[:, None] | (limits.price == 0)
        tokens = jnp.where(going & (chances >= limits.price), tokens, -1)
        outputs, cache = expand(cache, parents, tokens, lineage(expanded), first)
        chances = jnp.where(tokens < 0, -1, chances)
        newest = children(guess(outputs, level), first * fan + chosen, chances)
        return _Growth(level + 1, cache, outputs, newest, added(pool, newest, level), expanded)

    def promising(nodes: Tree) -> Bool[Array, " B"]:
        paying = nodes.chances.sum(1, where=nodes.chances >= limits.price)
        return paying >= (limits.least_chance or LEAST_CHANCE) * shape.ends_early

    def worthwhile(so_far: _Growth) -> Bool[Array, ""]:
        return (so_far.level < levels) & promising(so_far.newest).any()

    top = jnp.int32(0)
    root = jnp.full((rows, 1), ROOT, jnp.int32)
    live = jnp.ones(rows, bool) if limits.live is None else limits.live
    newest = children(first_level, root, jnp.where(live, 1, -1).astype(jnp.float32)[:, None])
    growth = _Growth(
        level=top + 1,
        cache=cache,
        outputs=jax.tree.map(lambda x: jnp.repeat(x, width, axis=1), output),
        newest=added(Tree.empty(rows, width * fan), newest, top),
        pool=added(Tree.empty(rows, max(levels * width * fan, shape.nodes)), newest, top),
        expanded=jnp.repeat(root, (levels - 1) * width, axis=1),
    )
    if levels > 1:
        growth = lax.while_loop(worthwhile, deepen, growth)
    return growth.pool.best(shape.nodes), growth.cache

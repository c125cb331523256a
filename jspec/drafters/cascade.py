"""Growing a model's draft along its likeliest path, several levels in a pass where that is guessed.

Each pass takes the path's last token and a few that the n-gram drafter expects after it. As in
speculative decoding itself, the levels after the guesses that the model agrees with are kept.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jspec.drafters.base import Context, Rank
from jspec.drafters.growth import LEAST_CHANCE
from jspec.drafters.ngram import likeliest_chain
from jspec.drafters.tree import ROOT, Shape, Tree
from jspec.ops import buffers
from jspec.ops.sampling import best_of

GUESSES = 3
LEAST_GUESS = 0.15  # the chance at which a guess is worth its place in a pass
SIBLINGS = 3  # nodes of a level, of which only the first has children

Candidates = tuple[Float[Array, "B T C"], Int[Array, "B T C"]]  # logits and ids
# (cache, tokens [B, T] that end in -1, each row's index of the first) -> what follows each, cache
Run = Callable[[Any, Array, Array], tuple[Candidates, Any]]


class _Path(NamedTuple):
    levels: Int[Array, " B"]  # that are known
    ids: Int[Array, "B L F"]  # the likeliest first
    shares: Float[Array, "B L F"]  # of the chance that the level is reached
    cache: Any

    def reached(self) -> Float[Array, "B L+1"]:
        ones = jnp.ones((len(self.levels), 1), jnp.float32)
        return jnp.cumprod(jnp.concatenate([ones, self.shares[..., 0]], axis=1), axis=1)


def grow(
    shape: Shape, context: Context, first: Candidates | None, cache: Any, run: Run, rank: Rank
) -> tuple[Tree, Any]:
    """`first` has the candidates after the text. Without it, the first pass finds them."""
    rows = len(context.length)
    depth = shape.depth
    fan = SIBLINGS if shape.branches else 1

    def extended(path: _Path, found: Candidates, fed: Int[Array, "B T"]) -> _Path:
        """Add the levels after the tokens that were `fed`, as far as those are on the path."""
        logits, ids = found
        levels = buffers.span(path.levels, fed.shape[1])
        each = jax.vmap(lambda *x: rank(x[0][:, None], x[1][:, None], x[2])[:, 0], 1, 1)
        chances = jnp.pad(jnp.nan_to_num(each(logits, ids, levels)), ((0, 0), (0, 0), (0, fan)))
        shares, order = best_of(chances, fan)
        ids = jnp.take_along_axis(ids, order, axis=2, mode="fill", fill_value=-1)
        agrees = jnp.concatenate([fed[:, :1] >= 0, fed[:, 1:] == ids[:, :-1, 0]], axis=1)
        kept = jnp.cumprod(agrees & (fed >= 0), axis=1) > 0
        places = jnp.where(kept, levels, depth + jnp.arange(fed.shape[1]))
        return path._replace(
            levels=path.levels + kept.sum(axis=1, dtype=jnp.int32),
            ids=buffers.write(path.ids, places, ids),
            shares=buffers.write(path.shares, places, shares),
        )

    def going(path: _Path) -> Bool[Array, " B"]:
        chance = buffers.read(path.reached(), path.levels[:, None])[:, 0]
        least = jnp.maximum(LEAST_CHANCE * shape.ends_early, context.price)
        return context.live & (path.levels < depth) & (chance >= least)

    def deepen(path: _Path) -> _Path:
        text = context.after(path.ids[..., 0], path.levels)
        guessed = likeliest_chain(text, GUESSES).pruned(jnp.float32(LEAST_GUESS)).tokens
        fed = jnp.concatenate([text.ending(1), guessed], axis=1)
        wanted = going(path)[:, None] & (buffers.span(path.levels, 1 + GUESSES) < depth)
        fed = jnp.where(wanted, fed, -1)
        found, cache = run(path.cache, fed, text.length - 1)
        return extended(path._replace(cache=cache), found, fed)

    nothing = jnp.zeros((rows, depth, fan), jnp.float32)
    path = _Path(jnp.zeros(rows, jnp.int32), nothing.astype(jnp.int32) - 1, nothing, cache)
    if first is not None:
        path = extended(path, first, jnp.where(context.live[:, None], context.ending(1), -1))
    path = lax.while_loop(lambda x: going(x).any(), deepen, path)
    reached = lax.cummin(path.reached(), axis=1)[..., None]  # Rounding could lift a child.
    chances = jnp.minimum(path.shares * reached[:, :-1], reached[:, 1:])
    chances = chances.at[..., 0].set(reached[:, 1:, 0])
    parents = jnp.repeat(jnp.maximum((jnp.arange(depth, dtype=jnp.int32) - 1) * fan, ROOT), fan)
    tree = Tree(lax.collapse(path.ids, 1), jnp.tile(parents, (rows, 1)), lax.collapse(chances, 1))
    return tree.padded(shape.nodes).best(shape.nodes), path.cache

"""A Markov head's first weights: the model's mean logits after each token, at a low rank.

Gradient steps would need many epochs to learn as much, since each step sees few of the tokens.
"""

from collections.abc import Iterable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jspec.training.batches import Examples
from jspec.training.steps import Borrowed

PRIOR_COUNT = 2  # A guess from a token's embedding counts as this many occurrences of the token.


@partial(jax.jit, donate_argnums=0)
def _tally(
    totals: tuple[Array, Array], borrowed: Borrowed, examples: Examples
) -> tuple[Float[Array, "V H"], Float[Array, " V"]]:
    """Add each final state to the sum of the token that the model read there, and count it."""
    (sums, counts), segments = totals, examples.segments
    valid = (segments[:, 1:] > 0) & (segments[:, 1:] == segments[:, :-1])
    tokens = jnp.where(valid, examples.next_tokens[:, :-1], len(counts))  # The others are dropped.
    final = borrowed.norm(jnp.asarray(examples.features[:, 1:, -1], jnp.float32))
    return sums.at[tokens].add(final, mode="drop"), counts.at[tokens].add(1, mode="drop")


def _mean_states(
    sums: Float[np.ndarray, "V H"], counts: Float[np.ndarray, " V"], table: Float[np.ndarray, "V H"]
) -> Float[np.ndarray, "V H"]:
    """Shrink each token's mean towards a ridge regression on its embedding."""
    inputs, seen = np.pad(table, ((0, 0), (0, 1)), constant_values=1), counts > 0
    trusted = (inputs[seen] * (counts / (counts + PRIOR_COUNT))[seen, None]).astype(np.float64)
    ridge = trusted.T @ inputs[seen] + np.eye(inputs.shape[1])
    guess = np.linalg.solve(ridge, trusted.T @ (sums[seen] / counts[seen, None]))
    return (sums + PRIOR_COUNT * inputs @ guess.astype(np.float32)) / (
        counts[:, None] + PRIOR_COUNT
    )


def fit(
    borrowed: Borrowed, batches: Iterable[Examples], vocab: int, rank: int
) -> tuple[Float[np.ndarray, "V R"], Float[np.ndarray, "W R"]]:
    """Return the table, whose rows have about unit length, and the rows that multiply it."""
    table = np.nan_to_num(np.asarray(borrowed.embedding.rows(jnp.arange(vocab)), np.float32))
    totals = (jnp.zeros(table.shape, jnp.float32), jnp.zeros(vocab, jnp.float32))
    for examples in batches:
        totals = _tally(totals, borrowed, examples)
    sums, counts = map(np.asarray, totals)
    states = _mean_states(sums, counts, table)

    # The main components are those of the logits, in which frequent tokens count for more.
    rows = np.asarray(borrowed.lm_head.rows(jnp.arange(len(borrowed.token_ids))), np.float64)
    rows -= rows.mean(axis=0)
    metric = _moments(rows, counts[np.asarray(borrowed.token_ids)] + 1)
    root = np.linalg.cholesky(metric)
    variances, axes = np.linalg.eigh(root.T @ _moments(states, counts) @ root)
    axes, sizes = axes[:, -rank:], np.sqrt(rank * variances[-rank:])
    to_table = (root @ axes / sizes).astype(np.float32)
    return states @ to_table, rows @ np.linalg.solve(root.T, axes) * sizes


def _moments(x: Float[np.ndarray, "N H"], counts: Float[np.ndarray, " N"]) -> np.ndarray:
    """Return the second moments, weighted by the counts' roots, and made positive definite."""
    x, weights = x[counts > 0].astype(np.float64), np.sqrt(counts[counts > 0])
    moments = (x.T * weights) @ x / weights.sum()
    return moments + (1e-6 * moments.diagonal().mean() + 1e-12) * np.eye(len(moments))

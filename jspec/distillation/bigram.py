"""A Markov head's first weights: the model's mean logits after each token, at a low rank.

Gradient steps would need many epochs to learn as much, since each step sees few of the tokens.
"""

from collections.abc import Iterable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jspec.drafters.unrolled.steps import Borrowed, Examples

PRIOR_COUNT = 2  # A guess from a token's embedding counts as this many occurrences of the token.
RIDGE = 80  # for embeddings with an RMS of 1
CHUNK = 4096  # rows of the embedding that are read at once


@partial(jax.jit, donate_argnums=0)
def _tally(
    totals: tuple[Array, Array], borrowed: Borrowed, examples: Examples
) -> tuple[Float[Array, "V H"], Float[Array, " V"]]:
    """Add each final state to the sum of the token that the model read there, and count it."""
    sums, counts = totals
    segments = examples.segments
    valid = (segments[:, 1:] > 0) & (segments[:, 1:] == segments[:, :-1])
    tokens = jnp.where(valid, examples.next_tokens[:, :-1], len(counts))  # The others are dropped.
    final = borrowed.norm(jnp.asarray(examples.features[:, 1:, -1], jnp.float32))
    return sums.at[tokens].add(final, mode="drop"), counts.at[tokens].add(1, mode="drop")


def fit(
    borrowed: Borrowed, batches: Iterable[Examples], vocab: int, rank: int
) -> tuple[Float[np.ndarray, "V R"], Float[np.ndarray, "W R"]]:
    """Return the table, whose rows have about unit length, and the rows that multiply it."""
    totals = (
        jnp.zeros((vocab, borrowed.norm.scale.size), jnp.float32),
        jnp.zeros(vocab, jnp.float32),
    )
    for examples in batches:
        totals = _tally(totals, borrowed, examples)
    sums, counts = map(np.asarray, totals)
    seen = np.flatnonzero(counts)
    sums = sums[seen]
    times = counts[seen, None]

    # Each token's mean state is shrunk towards a ridge regression on its embedding.
    inputs = np.concatenate([*_inputs(borrowed, seen)], dtype=np.float64)
    trusted = inputs * times / (times + PRIOR_COUNT)
    ridge = trusted.T @ inputs + RIDGE * np.eye(inputs.shape[1])
    guess = np.linalg.solve(ridge, trusted.T @ (sums / times))
    states = (sums + inputs @ guess * PRIOR_COUNT) / (times + PRIOR_COUNT)

    # The main components are those of the logits, in which frequent tokens count for more.
    rows = np.asarray(borrowed.lm_head.rows(jnp.arange(len(borrowed.token_ids))), np.float64)
    rows -= rows.mean(axis=0)
    metric = _moments(rows, counts[np.asarray(borrowed.token_ids)] + 1)
    root = np.linalg.cholesky(metric)
    variances, axes = np.linalg.eigh(root.T @ _moments(states, counts[seen]) @ root)
    axes = axes[:, -rank:]
    sizes = np.sqrt(rank * variances[-rank:])
    to_table = root @ axes / sizes
    of_embedding = guess @ to_table
    table = np.concatenate([x @ of_embedding for x in _inputs(borrowed, np.arange(vocab))])
    table[seen] = states @ to_table
    return table, rows @ np.linalg.solve(root.T, axes) * sizes


def _inputs(borrowed: Borrowed, ids: Int[np.ndarray, " N"]) -> Iterator[np.ndarray]:
    """Yield the embeddings in chunks, at unit scale, with a constant for the intercept."""
    size = float(borrowed.embedding_size())
    for start in range(0, len(ids), CHUNK):
        chunk = borrowed.embedding.rows(jnp.asarray(ids[start : start + CHUNK]))
        finite = np.nan_to_num(np.asarray(chunk, np.float32), posinf=0, neginf=0)
        yield np.pad(finite / size, ((0, 0), (0, 1)), constant_values=RIDGE**0.5)


def _moments(x: Float[np.ndarray, "N H"], counts: Float[np.ndarray, " N"]) -> np.ndarray:
    """Return the second moments, weighted by the counts' roots, and made positive definite."""
    moments = (x.T * np.sqrt(counts)) @ x / np.sqrt(counts).sum()
    return moments + (1e-6 * moments.diagonal().mean() + 1e-12) * np.eye(len(moments))

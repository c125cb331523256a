"""How a DSpark head starts: as a bigram model, to which its layers then add."""

from collections.abc import Iterable

import jax.numpy as jnp
from jax import Array

from jspec.distillation import bigram
from jspec.distillation.weights import Weights
from jspec.drafters.formats.block import MARKOV
from jspec.drafters.unrolled.steps import Borrowed, Examples

TABLE = f"{MARKOV}.markov_w1.weight"
ROWS = f"{MARKOV}.markov_w2.weight"
FIRST_NORM = 0.05  # of the model's final norm. Untrained layers would drown the bigram logits.
MLP_GAIN = 8
TABLE_STEP = 1 / 8  # Its entries are small beside those of the rows that multiply them.


def step_sizes(weights: Weights, borrowed: Borrowed) -> dict[str, Array | float]:
    """Return factors for the learning rates of some tensors.

    The anchor's embedding enters only through the residual stream. Attention must write there at
    the embedding's own scale, or the MLP would hardly see which token it is.
    """
    size = borrowed.embedding_size()
    factors: dict[str, Array | float] = {
        ".o_proj.": size,
        ".down_proj.": MLP_GAIN * size,
        TABLE: TABLE_STEP,
    }
    return {name: x for name in weights for part, x in factors.items() if part in name}


def started(weights: Weights, borrowed: Borrowed, batches: Iterable[Examples]) -> Weights:
    """Adapt new weights to the model and its answers."""
    table, rows = bigram.fit(borrowed, batches, *weights[TABLE].shape)
    sizes = step_sizes(weights, borrowed)
    width = len(fc := weights["fc.weight"])
    return {name: x * sizes.get(name, 1) for name, x in weights.items()} | {
        TABLE: jnp.asarray(table, jnp.float32),
        ROWS: jnp.asarray(rows, jnp.float32),
        "norm.weight": FIRST_NORM * weights["norm.weight"],
        # The last tap is already close to what `lm_head` reads, so it passes unchanged.
        "fc.weight": jnp.concatenate([fc[:, :-width] / 2, jnp.eye(width)], axis=1),
    }

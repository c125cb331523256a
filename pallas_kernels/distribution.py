"""A distribution stored as its input values and five numbers per row, not as probabilities."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

# The kernels hold token ids as float32, which is exact up to this size, because the accelerators
# can reduce floats but not all integer types.
MAX_VOCAB = 2**24


class Summary(NamedTuple):
    """The numbers that turn a row's values into probabilities. Each is one float32 per row."""

    best: Array
    sharpness: Array  # 1 / temperature
    cut: Array  # the smallest value that the filters keep
    scale: Array  # 1 / the total weight kept; 0 for a greedy row, and NaN for an invalid one
    only: Array  # the argmax id of a greedy row, else -1


def weight(x: Array, best: Array, sharpness: Array, logits: bool) -> Array:
    """Return unnormalised probabilities. NaN propagates, and padding (`-inf`) gets weight 0."""
    return jnp.exp((x - best) * sharpness) if logits else jnp.where(x < 0.0, 0.0, x)


def probability(x: Array, ids: Array, row: Summary, logits: bool) -> Array:
    """Return the probabilities of the values `x`, whose token ids are `ids`."""
    kept = jnp.where(x < row.cut, 0.0, weight(x, row.best, row.sharpness, logits))
    return jnp.where(ids == row.only, 1.0, kept * row.scale)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Distribution:
    """`[..., V]` logits or probabilities, in any float type, with a `[...]` summary."""

    values: Array
    summary: Summary
    logits: bool = field(metadata={"static": True})

    @classmethod
    def given(cls, probs: Array) -> "Distribution":
        """Wrap `[..., V]` probabilities without filtering or renormalising them."""
        unchanged = Summary(*(jnp.full(probs.shape[:-1], x, "float32") for x in (0, 1, 0, 1, -1)))
        return cls(probs, unchanged, logits=False)

    @property
    def vocab(self) -> int:
        return self.values.shape[-1]

    def at(self, ids: Array) -> Array:
        """Return the probabilities of `[..., N]` ids. Ids outside the vocabulary get 0."""
        columns = Summary(*(x[..., None] for x in self.summary))
        x = take(self.values, ids, -jnp.inf)
        return probability(x, ids.astype(jnp.float32), columns, self.logits)


def take(values: Array, ids: Array, fill: float) -> Array:
    """Read `[..., N]` ids from `[..., V]` values as float32, with `fill` for ids outside them."""
    found = jnp.take_along_axis(values, ids, axis=-1, mode="clip").astype(jnp.float32)
    return jnp.where((ids >= 0) & (ids < values.shape[-1]), found, fill)

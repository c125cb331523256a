"""What any head predicts on stored text, one depth of its draft at a time."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jspec.drafters.block import BlockHead
from jspec.drafters.eagle import Head
from jspec.drafters.head import HeadDrafter
from jspec.layers.linear import RMSNorm
from jspec.ops.matrices import Matrix
from jspec.ops.rows import softcapped


class Examples(NamedTuple):
    """Rows of packed sequences. Entry `t` belongs to the verifier's position `t`."""

    features: Float[np.ndarray, "B T F H"]
    next_tokens: Int[np.ndarray, "B T"]
    segments: Int[np.ndarray, "B T"]  # which of the row's answers, from 1; 0 is padding
    answering: Bool[np.ndarray, "B T"]  # whether the next token is generated, not in the prompt


class Borrowed(NamedTuple):
    """The frozen parts of the verifier that training needs."""

    embedding: Matrix
    norm: RMSNorm
    lm_head: Matrix
    token_ids: Int[Array, " W"]
    feature_sizes: Float[Array, " F"] | None = None  # the usual RMS of each tap
    teacher: Matrix | None = (
        None  # the model's rows for `token_ids`, if `lm_head` is the head's own
    )
    softcap: float | None = None  # of the model's logits

    @classmethod
    def of(cls, drafter: HeadDrafter, norm: RMSNorm) -> "Borrowed":
        return cls(drafter.embedding, norm, drafter.lm_head, drafter.token_ids[...])

    def taught(self, final: Float[Array, "T H"]) -> Float[Array, "T W"]:
        """Return the model's logits for its normed final state."""
        return softcapped((self.teacher or self.lm_head).project(final), self.softcap)

    def embedding_size(self) -> Float[Array, ""]:
        """Return the usual RMS of an embedding. Unused rows may hold NaN."""
        sample = self.embedding.rows(self.token_ids[:1024])
        return jnp.sqrt(jnp.mean(sample**2, where=jnp.isfinite(sample)))


class Step(NamedTuple):
    """At depth `j`, slot `t` predicts what the verifier does at position `t + 1 + j`."""

    hidden: Float[Array, "B T H"]  # what `lm_head` reads
    valid: Bool[Array, "B T"]  # whether that position is in the same answer
    latent: Float[Array, "B T R"] | None = None  # what a Markov head's rows read
    confidence: Float[Array, "B T"] | None = None  # as a logit

    @classmethod
    def at(
        cls, depth: int, segments: Int[Array, "B T"], hidden: Array, *more: Array | None
    ) -> "Step":
        return cls(hidden, (segments > 0) & (ahead(segments, depth + 1) == segments), *more)

    def logits(self, head: Head | BlockHead, borrowed: Borrowed) -> Float[Array, "B T W"]:
        logits = borrowed.lm_head.project(self.hidden)
        if isinstance(head, BlockHead) and self.latent is not None:
            return head.biased(head.scaled(logits), self.latent)
        return logits


def ahead(x: Array | np.ndarray, steps: int) -> Array:
    """Return `x[:, t + steps]` at `t`, and zeros past either end."""
    padding = [(0, 0, 0), (-steps, steps, 0), *[(0, 0, 0)] * (x.ndim - 2)]
    return lax.pad(x, jnp.zeros((), x.dtype), padding)

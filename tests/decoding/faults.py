"""Mistakes that skew the output while acceptance looks normal. Each wraps a part of the product."""

import jax
import jax.numpy as jnp
import numpy as np

from jspec.decoding.keys import Purpose, derive
from jspec.drafters.eagle import EagleDrafter

propose = EagleDrafter.propose


def _residual_as(other):
    def faulty(seeds, positions, purposes, slots):
        shared = np.where(purposes == Purpose.RESIDUAL, other, purposes)
        return derive(seeds, positions, shared, slots)

    return faulty


# The residual's first noise value then comes from the first accept test's uniform.
residual_reuses_the_uniform = _residual_as(Purpose.ACCEPT)
residual_reuses_the_drafts_noise = _residual_as(Purpose.DRAFT)


def keyed_by_position(seeds, positions, purposes, slots):
    return derive(seeds, positions + slots, purposes, np.zeros_like(slots))


def argmax_drafts(reported_as_sampled):
    """Return a `propose` that takes the best token, and reports the softmax or a certain draft."""

    def faulty(self, state, context, count, sample):
        def best(logits, earlier):
            _, probs = sample(logits, earlier)
            ids = probs.argmax(-1).astype(jnp.int32)
            return ids, probs if reported_as_sampled else jax.nn.one_hot(ids, probs.shape[-1])

        return propose(self, state, context, count, best)

    return faulty

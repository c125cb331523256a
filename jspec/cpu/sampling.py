"""The back end whose passes over the vocabulary are native."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jspec.cpu import ops
from pallas_kernels.backends import Backend
from pallas_kernels.distribution import Distribution
from pallas_kernels.drawing import BLOCK, Deduction
from pallas_kernels.filtering import Filters, Form, Settled

DECODING = Form(logits=True, order="top_k_first")


@dataclass(frozen=True)
class CpuBackend(Backend):
    """It filters and draws from logits as decoding does. XLA writes and subtracts distributions."""

    name: str = "xla"

    def settle(self, values: Array, filters: Filters, form: Form) -> Settled:
        assert form == DECODING
        return Settled(*jnp.unstack(ops.by_row("settle", values, filters, 4), axis=-1))

    def masses(self, dist: Distribution, deduction: Deduction | None) -> Array:
        if deduction is not None or not dist.logits:
            return super().masses(dist, deduction)
        return ops.by_row("masses", dist.values, dist.summary, -(-dist.vocab // BLOCK))


def log_softmax(logits: Array) -> Array:
    """XLA's own sum over a row rounds differently from one shape of batch to the next."""
    unfiltered = Filters.of(logits.shape, 1.0, 0, 1.0, 0.0)
    best, _, _, total = CpuBackend().settle(logits, unfiltered, DECODING)
    return logits - best[..., None] - jnp.log(total)[..., None]

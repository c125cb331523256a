"""The passes over the vocabulary, in XLA and in C++."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jspec.cpu import calls
from jspec.ops.kernels import Op
from pallas_kernels import xla
from pallas_kernels.backends import Backend
from pallas_kernels.distribution import Distribution
from pallas_kernels.drawing import BLOCK, Deduction
from pallas_kernels.filtering import Filters, Form, Thresholds

DECODING = Form(logits=True, order="top_k_first")


@dataclass(frozen=True)
class CpuBackend(Backend):
    """It filters and draws from logits as decoding does. XLA writes and subtracts distributions."""

    name: str = "xla"

    def find_threshold(self, values: Array, filters: Filters, form: Form) -> Thresholds:
        assert form == DECODING
        return Thresholds(*jnp.unstack(calls.by_row("find_threshold", values, filters, 4), axis=-1))

    def masses(self, dist: Distribution, deduction: Deduction | None) -> Array:
        if deduction is not None or not dist.logits:
            return super().masses(dist, deduction)
        return calls.by_row("masses", dist.values, dist.summary, -(-dist.vocab // BLOCK))


@Op
def log_softmax(logits: Float[Array, "*batch V"]) -> Float[Array, "*batch V"]:
    return jax.nn.log_softmax(logits)


@log_softmax.on("cpp")
def _(logits: Float[Array, "*batch V"]) -> Float[Array, "*batch V"]:
    """XLA's own sum over a row rounds differently from one shape of batch to the next."""
    unfiltered = Filters.of(logits.shape, 1.0, 0, 1.0, 0.0)
    best, _, _, total = CpuBackend().find_threshold(logits, unfiltered, DECODING)
    return logits - best[..., None] - jnp.log(total)[..., None]


@Op
def best_of(rows: Float[Array, "*batch V"], count: int) -> tuple[Array, Array]:
    """Return the largest values along the last axis, and where they are."""
    return xla.best_of(rows, count)


best_of.on("cpp")(calls.best_of)

"""From logits to the distributions that tokens are drawn from, and to reported logprobs."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

import pallas_kernels as pk
from jspec.decoding.state import MAX_TOP_LOGPROBS, Plan, Settings


def distributions(
    logits: Float[Array, "B T V"], settings: Settings, plan: Plan
) -> Float[Array, "B T V"]:
    """Apply each row's temperature and filters at all of its positions."""
    _, count, vocab = logits.shape
    per_row = (settings.temperature, settings.top_k, settings.top_p, settings.min_p)
    probs = pk.filtered_probs(
        logits.reshape(-1, vocab),
        *(jnp.repeat(setting, count) for setting in per_row),
        implementation=plan.kernels,
        interpret=plan.interpret,
    )
    return probs.reshape(logits.shape)


def logprobs(
    logits: Float[Array, "B T V"], tokens: Int[Array, "B T"], settings: Settings
) -> tuple[Float[Array, "B T"], Int[Array, "B T N"], Float[Array, "B T N"]]:
    """Return the raw logprob of `tokens`, and the best ids with theirs, if any row wants them."""
    rows, count, vocab = logits.shape

    def compute() -> tuple[Array, Array, Array]:
        values = jax.nn.log_softmax(logits, axis=-1)
        chosen = jnp.take_along_axis(values, tokens[..., None], axis=-1, mode="clip")[..., 0]
        padding = ((0, 0), (0, max(MAX_TOP_LOGPROBS - vocab, 0)))
        padded = jnp.pad(values.reshape(-1, vocab), padding, constant_values=-jnp.inf)
        top, ids = lax.top_k(padded, MAX_TOP_LOGPROBS)
        return chosen, ids.reshape(rows, count, -1), top.reshape(rows, count, -1)

    def skip() -> tuple[Array, Array, Array]:
        top = jnp.zeros((rows, count, MAX_TOP_LOGPROBS), jnp.float32)
        return top[..., 0], top.astype(jnp.int32), top

    return lax.cond(settings.logprobs.any(), compute, skip)

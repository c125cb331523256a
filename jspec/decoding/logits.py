"""From logits to the distributions that tokens are drawn from, and to reported logprobs."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int, UInt32

from jspec.decoding.state import MAX_TOP_LOGPROBS, Plan, State
from jspec.ops import sampling
from jspec.ops.sampling import log_softmax
from pallas_kernels.distribution import Distribution


class Logprobs(NamedTuple):
    logprob: Float[Array, "B T"]
    top_ids: Int[Array, "B T N"]
    top_logprobs: Float[Array, "B T N"]

    @classmethod
    def zeros(cls, shape: tuple[int, ...]) -> "Logprobs":
        top = jnp.zeros((*shape, MAX_TOP_LOGPROBS), jnp.float32)
        return cls(top[..., 0], top.astype(jnp.int32), top)


def distributions(
    logits: Float[Array, "B T V"],
    drafts: Int[Array, "#B #T K"],
    earlier: Int[Array, "#B T"],
    state: State,
    plan: Plan,
) -> Distribution:
    """Apply each row's sampling settings at T positions, which `earlier` drafts precede."""
    s = state.settings
    counts = state.counts[:, None]
    for slot in range(drafts.shape[2]):
        drafted = drafts[..., slot, None] == jnp.arange(logits.shape[2])
        counts += (slot < earlier[..., None]) & drafted
    logits = penalised(logits, counts, earlier, state, lambda by_token: by_token[:, None])
    filters = (x[:, None] for x in (s.temperature, s.top_k, s.top_p, s.min_p))
    return plan.backend.describe(logits, sampling.DECODING, *filters)


def penalised(
    logits: Float[Array, "B T C"],
    counts: Int[Array, "B T C"],
    earlier: Int[Array, "#B #T"],
    state: State,
    beside: Callable[[Array], Array],
) -> Float[Array, "B T C"]:
    """Apply bias and penalties. `beside` aligns a `[B, V]` setting with the `[B, T, C]` logits."""
    s = state.settings
    logits += beside(s.bias)
    repetition = s.repetition_penalty[:, None, None]
    repeated = jnp.where(logits > 0, logits / repetition, logits * repetition)
    logits = jnp.where(beside(s.in_prompt) | (counts > 0), repeated, logits)
    logits -= s.frequency_penalty[:, None, None] * counts
    logits -= s.presence_penalty[:, None, None] * (counts > 0)
    too_short = earlier[..., None] < (s.min_length - state.length)[:, None, None]
    return jnp.where(too_short & beside(s.banned_early), -jnp.inf, logits)


def output_logprobs(
    logits: Float[Array, "B T V"],
    target: Distribution,
    tokens: Int[Array, "B T"],
    state: State,
    plan: Plan,
) -> Logprobs:
    def values() -> Float[Array, "B T V"]:
        processed = state.settings.processed_logprobs[:, None, None]
        return jnp.where(processed, jnp.log(plan.backend.write(target)), log_softmax(logits))

    return logprobs(state.settings.logprobs & state.active, values, tokens)


def logprobs(
    wanted: Bool[Array, " B"], values: Callable[[], Array], tokens: Int[Array, "B T"]
) -> Logprobs:
    """Return the logprobs of `tokens` and of the top ids, or zeros if no row asked for them."""
    shape = (*tokens.shape, MAX_TOP_LOGPROBS)

    def compute() -> Logprobs:
        every = values()
        chosen = jnp.take_along_axis(every, tokens[..., None], axis=-1, mode="clip")[..., 0]
        padding = ((0, 0), (0, max(MAX_TOP_LOGPROBS - every.shape[2], 0)))
        padded = jnp.pad(lax.collapse(every, 0, 2), padding, constant_values=-jnp.inf)
        top, ids = lax.top_k(padded, MAX_TOP_LOGPROBS)
        return Logprobs(chosen, ids.reshape(shape), top.reshape(shape))

    return lax.cond(wanted.any(), compute, lambda: Logprobs.zeros(tokens.shape))


WORD = 32


def words_for(vocab: int) -> int:
    return -(-vocab // WORD)


def allowed(masks: UInt32[Array, "*batch W"], vocab: int) -> Bool[Array, "*batch V"]:
    bits = masks[..., None] >> jnp.arange(WORD, dtype=jnp.uint32) & 1
    return lax.collapse(bits, masks.ndim - 1)[..., :vocab] > 0


def masked(
    logits: Float[Array, "*batch V"], masks: UInt32[Array, "*batch W"] | None
) -> Float[Array, "*batch V"]:
    if masks is None:
        return logits
    return jnp.where(allowed(masks, logits.shape[-1]), logits, -jnp.inf)

"""The acceptance rules, as pure functions of arrays.

`p` is the target's distribution, and `q` the one that a draft `x` was really drawn from.
"""

from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.backends import Backend
from pallas_kernels.distribution import Distribution, take
from pallas_kernels.drawing import Deduction, Noise, drawable, pick

Rule = Literal["block", "token"]


class Verdict(NamedTuple):
    """All that a rule decides before it sees any noise."""

    chances: Array  # [B, K]: test `i` passes if its uniform is below this
    deduction: Deduction  # what to draw from after each possible prefix
    masses: Array  # [B, K + 1, blocks] of those draws


def leading(flags: Array) -> Array:
    """Count the `[B, K]` flags before each row's first false one."""
    return jnp.cumprod(flags, axis=1, dtype=jnp.int32).sum(axis=1, dtype=jnp.int32)


def _capped_ratio(p: Array, q: Array) -> Array:
    return jnp.where(p > 0.0, jnp.where(p < q, p / q, 1.0), 0.0)


def judge(
    backend: Backend, rule: Rule, draft_probs: Array, draft_ids: Array, target: Distribution
) -> Verdict:
    """Apply the token rule (Leviathan et al. 2023) or the block rule (Sun et al. 2024)."""
    rows, count = draft_ids.shape
    position = jnp.arange(count + 1)
    length = leading((draft_ids >= 0) & (draft_ids < target.vocab))[:, None]
    p = target.at(jnp.pad(draft_ids, ((0, 0), (0, 1)))[..., None])[:, :-1, 0]
    q = take(draft_probs, draft_ids[..., None], 0.0)[..., 0]

    # The chance that each prefix is kept. The token rule draws as if that were certain.
    shares = [jnp.ones(rows, jnp.float32)]
    for i in range(count):
        shares.append(_capped_ratio(shares[i] * p[:, i], q[:, i]) if rule == "block" else shares[0])
    share = jnp.stack(shares, axis=1)
    deduction = Deduction(draft_probs, share, (position < length).astype(jnp.float32))
    masses = backend.masses(target, deduction)

    # A draft also ends at a broken position, so that what comes before it is still exact.
    length = jnp.minimum(length, leading(drawable(masses))[:, None])
    if rule == "token":
        chances = _capped_ratio(p, q)
    else:
        left = masses.sum(axis=-1)
        # A residual that rounding has emptied keeps a tiny weight. The minimum stops that weight
        # from giving a chance of 1 where `share` is 0.
        inner = jnp.minimum(left / (left + (1.0 - share)), share)
        chances = jnp.where(position == length, share, inner)[:, 1:]
    return Verdict(jnp.where(position[1:] <= length, chances, 0.0), deduction, masses)


def accepted_length(rule: Rule, passed: Array) -> Array:
    """Return how many drafts stay, given which of `[B, K]` tests passed."""
    if rule == "token":
        return leading(passed)
    return passed.shape[1] - leading(~passed[:, ::-1])


def verify_chain(
    backend: Backend,
    rule: Rule,
    uniforms: Array,
    noise: Noise,
    draft_probs: Array,
    draft_ids: Array,
    target: Distribution,
) -> tuple[Array, Array]:
    """Return ids `[B, K + 1]` and accepted lengths `[B]`.

    The `[B, K]` uniforms, the `[B]` rows of noise and whatever drew the drafts must be independent.
    """
    noise = Noise(*(x[:, None] for x in noise))  # Only one position's draw is used.
    if draft_ids.shape[1] == 0:
        return backend.draw(target, noise), jnp.zeros(len(draft_ids), jnp.int32)
    verdict = judge(backend, rule, draft_probs, draft_ids, target)
    accepted = accepted_length(rule, uniforms < verdict.chances)
    drawn = pick(verdict.masses, target, verdict.deduction, noise)
    position = jnp.arange(drawn.shape[1])
    end = accepted[:, None]
    drafts = jnp.pad(draft_ids.astype(jnp.int32), ((0, 0), (0, 1)))
    return jnp.where(position < end, drafts, jnp.where(position == end, drawn, -1)), accepted

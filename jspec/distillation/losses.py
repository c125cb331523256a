"""What training minimises: a distance from the verifier's distribution over the draft vocabulary.

Two of the losses are those of arXiv 2602.23881. They use `sum(min(p, q))`, the chance that a
sampled draft is accepted.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jaxtyping import Float

from jspec.drafters.block import BlockHead
from jspec.drafters.eagle import Head
from jspec.drafters.unrolled.steps import Borrowed, Examples, ahead
from jspec.drafters.unrolled.unroll import unroll
from jspec.ops.matrices import Dense
from jspec.ops.products import project

STEP_DECAY = 0.8  # Later drafts count only if the earlier ones were accepted.
HANDOVER = 3.0  # how soon the hybrid loss turns from cross-entropy to acceptance


def _softmax(logits: Float[Array, "T W"]) -> tuple[Float[Array, "T W"], Float[Array, "T 1"]]:
    """Return the softmax and the log-sum-exp."""
    top = logits.max(-1, keepdims=True)
    weights = lax.optimization_barrier(jnp.exp(logits - top))
    total = weights.sum(-1, keepdims=True)
    return weights / total, top + jnp.log(total)


def _distance(
    kind: str, logits: Float[Array, "T W"], p: Float[Array, "T W"]
) -> tuple[Float[Array, "T 1"], Float[Array, "T W"], Float[Array, "T 1"]]:
    """Return each position's loss, its gradient with respect to the logits, and its acceptance."""
    q, normalizer = _softmax(logits)
    entropy = normalizer - (p * logits).sum(-1, keepdims=True)
    acceptance = jnp.minimum(p, q).sum(-1, keepdims=True)
    if kind == "cross-entropy":
        return entropy, q - p, acceptance
    slope = q * ((q < p) - jnp.where(q < p, q, 0).sum(-1, keepdims=True))
    if kind == "acceptance":
        return -jnp.log(acceptance + 1e-9), -slope / (acceptance + 1e-9), acceptance
    share = jnp.exp(-HANDOVER * acceptance)  # treated as a constant in the gradient
    mixed = share * entropy + (1 - share) * (1 - acceptance)
    return mixed, share * (q - p) - (1 - share) * slope, acceptance


def _distances(
    kind: str,
    hidden: Float[Array, "B J T H"],
    final: Float[Array, "B T H"],
    weights: Float[Array, "B J T"],
    rows: Float[Array, "W H"],
    teacher: Callable[[Array], Array],
    markov: tuple[Float[Array, "B J T R"], Float[Array, "W R"]] | None,
) -> tuple[Float[Array, ""], Float[Array, "B J T"]]:
    """Return the weighted sum of the losses, and each position's chance of acceptance.

    The gradient is computed in the forward pass, so logits exist for only one row at a time.
    """
    latent, extra = markov or (hidden[..., :0], rows[:, :0])
    inputs = jnp.concatenate([hidden, latent], axis=-1)
    width = hidden.shape[-1]
    all_rows = jnp.concatenate([rows, lax.stop_gradient(extra)], axis=1)
    columns = lax.optimization_barrier(all_rows.T)

    def one(of_extra: Array, row: tuple[Array, Array, Array]) -> tuple[Array, Any]:
        p, _ = _softmax(teacher(row[0]))

        def step(of_extra: Array, of_slot: tuple[Array, Array]) -> tuple[Array, Any]:
            x, weight = of_slot
            values, slopes, acceptance = _distance(kind, project(x, all_rows), p)
            if markov:
                sides = (
                    slopes.T.astype(rows.dtype),
                    (weight[:, None] * x[:, width:]).T.astype(rows.dtype),
                )
                of_extra += project(*map(lax.optimization_barrier, sides))
            return of_extra, (values[:, 0], project(slopes, columns), acceptance[:, 0])

        return lax.scan(step, of_extra, row[1:])

    nothing = jnp.zeros(extra.shape, jnp.float32)
    by_row = lax.stop_gradient((final, inputs, weights))
    of_extra, (values, slopes, acceptance) = lax.scan(one, nothing, by_row)
    values += ((inputs - lax.stop_gradient(inputs)) * slopes).sum(-1)
    through_extra = ((extra - lax.stop_gradient(extra)) * of_extra).sum()
    return (weights * values).sum() + through_extra, acceptance


def loss(
    head: Head | BlockHead, borrowed: Borrowed, examples: Examples, steps: int, kind: str
) -> Float[Array, ""]:
    """Return the training loss.

    EAGLE-1 feeds its output back in place of the verifier's hidden state, so its loss also includes
    the distance between the two. DSpark's includes that of its confidence head.
    """
    assert isinstance(borrowed.lm_head, Dense)
    final = borrowed.norm(jnp.asarray(examples.features[:, :, -1]))
    # Move each prediction to the position of its target.
    moved = [
        jax.tree.map(partial(ahead, steps=-1 - depth), step)
        for depth, step in enumerate(unroll(head, borrowed, examples, steps))
    ]
    hidden, valid, latent, confidence = jax.tree.map(lambda *x: jnp.stack(x, axis=1), *moved)
    decay = STEP_DECAY ** jnp.arange(steps)
    weights = valid * (decay / decay.sum() / jnp.maximum(valid.sum((0, 2)), 1))[:, None]
    markov = None
    if isinstance(head, BlockHead) and head.markov is not None:
        markov = (latent, cast(Dense, head.markov.rows).weight)
    tables = (borrowed.lm_head.weight, borrowed.taught)
    total, acceptance = _distances(kind, hidden, final, weights, *tables, markov)
    if head.config.method == "eagle1":
        gap = jnp.abs(hidden - final[:, None])
        total += (weights * jnp.where(gap < 1, gap**2 / 2, gap - 0.5).mean(-1)).sum()  # smooth L1
    if confidence is not None:
        total += (weights * optax.sigmoid_binary_cross_entropy(confidence, acceptance)).sum()
    return total

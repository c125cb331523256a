"""What training minimises: a distance from the verifier's distribution over the draft vocabulary.

Two of the losses are those of arXiv 2602.23881. They use `sum(min(p, q))`, the chance that a
sampled draft is accepted.
"""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jspec.models.eagle import Head
from jspec.models.matrices import Dense
from jspec.models.products import project
from jspec.training.batches import Examples
from jspec.training.unroll import Borrowed, ahead, unroll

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
) -> tuple[Float[Array, "T 1"], Float[Array, "T W"]]:
    """Return each position's loss, and its gradient with respect to the logits."""
    q, normalizer = _softmax(logits)
    entropy = normalizer - (p * logits).sum(-1, keepdims=True)
    if kind == "cross-entropy":
        return entropy, q - p
    acceptance = jnp.minimum(p, q).sum(-1, keepdims=True)
    slope = q * ((q < p) - jnp.where(q < p, q, 0).sum(-1, keepdims=True))
    if kind == "acceptance":
        return -jnp.log(acceptance + 1e-9), -slope / (acceptance + 1e-9)
    share = jnp.exp(-HANDOVER * acceptance)  # treated as a constant in the gradient
    return share * entropy + (1 - share) * (1 - acceptance), share * (q - p) - (1 - share) * slope


def _distances(
    kind: str, hidden: Float[Array, "B J T H"], final: Float[Array, "B T H"], rows: Array
) -> Float[Array, "B J T"]:
    """Return each position's loss, computing its gradient in the forward pass.

    That way, logits exist for only one row of the batch at a time.
    """
    columns = lax.optimization_barrier(rows.T)

    def one(row: tuple[Array, Array]) -> tuple[Array, Array]:
        p, _ = _softmax(project(row[1], rows))

        def step(hidden: Array) -> tuple[Array, Array]:
            values, slopes = _distance(kind, project(hidden, rows), p)
            return values[:, 0], project(slopes, columns)

        return lax.map(step, row[0])

    values, slopes = lax.map(one, lax.stop_gradient((hidden, final)))
    return values + ((hidden - lax.stop_gradient(hidden)) * slopes).sum(-1)


def loss(
    head: Head, borrowed: Borrowed, examples: Examples, steps: int, kind: str
) -> Float[Array, ""]:
    """Return the training loss.

    EAGLE-1 feeds its output back in place of the verifier's hidden state, so its loss also includes
    the distance between the two.
    """
    assert isinstance(borrowed.lm_head, Dense)
    final = borrowed.norm(jnp.asarray(examples.features[:, :, -1]))
    # Move each prediction to the position of its target.
    moved = [
        [ahead(x, -1 - step) for x in outputs]
        for step, outputs in enumerate(unroll(head, borrowed, examples, steps))
    ]
    hidden, valid = (jnp.stack(parts, axis=1) for parts in zip(*moved, strict=True))
    losses = _distances(kind, hidden, final, borrowed.lm_head.weight)
    if head.config.method == "eagle1":
        gap = jnp.abs(hidden - final[:, None])
        losses += jnp.where(gap < 1, gap**2 / 2, gap - 0.5).mean(-1)  # smooth L1
    means = (losses * valid).sum((0, 2)) / jnp.maximum(valid.sum((0, 2)), 1)
    return jnp.average(means, weights=STEP_DECAY ** jnp.arange(steps))

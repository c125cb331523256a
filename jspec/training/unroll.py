"""Training-time test: the head runs several steps on its own states, as it does when drafting."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jspec.drafters.eagle import EagleDrafter
from jspec.models.attention import Heads
from jspec.models.eagle import Head
from jspec.models.layers import RMSNorm
from jspec.models.matrices import Matrix
from jspec.models.products import product
from jspec.training.batches import Examples


class Borrowed(NamedTuple):
    """The frozen parts of the verifier that training needs."""

    embedding: Matrix
    norm: RMSNorm
    lm_head: Matrix
    token_ids: Int[Array, " W"]

    @classmethod
    def of(cls, drafter: EagleDrafter, norm: RMSNorm) -> "Borrowed":
        return cls(drafter.embedding, norm, drafter.lm_head, drafter.token_ids[...])


def ahead(x: Array | np.ndarray, steps: int) -> Array:
    """Return `x[:, t + steps]` at `t`, and zeros past either end."""
    padding = [(0, 0, 0), (-steps, steps, 0), *[(0, 0, 0)] * (x.ndim - 2)]
    return lax.pad(x, jnp.zeros((), x.dtype), padding)


def _attend(
    mask: Bool[Array, "B T T"], earlier: list[tuple[Array, Array]], q: Array, k: Array, v: Array
) -> tuple[Array, list[tuple[Array, Array]]]:
    """Attend to the first step's keys under `mask`, and to a slot's own keys from later steps."""
    memory = [*earlier, (k, v)]
    (keys, values), own = memory[0], memory[1:]
    scores = jnp.where(mask[:, None, None], product("bngtd,bnsd->bngts", q, keys), -1e30)
    own_scores = [(q * key[:, :, None]).sum(-1, keepdims=True) for key, _ in own]
    top = scores.max(-1, keepdims=True)
    for score in own_scores:
        top = jnp.maximum(top, score)
    top = lax.stop_gradient(top)
    weights = jnp.exp(scores - top)
    mixed, total = product("bngts,bnsd->bngtd", weights, values), weights.sum(-1, keepdims=True)
    for score, (_, value) in zip(own_scores, own, strict=True):
        weight = jnp.exp(score - top)
        mixed, total = mixed + weight * value[:, :, None], total + weight
    return mixed / total, memory


def unroll(
    head: Head, borrowed: Borrowed, examples: Examples, steps: int
) -> Iterator[tuple[Float[Array, "B T H"], Bool[Array, "B T"]]]:
    """Yield each step's input to `lm_head`, and a mask of where its target is in the same answer.

    At step `j`, slot `t` predicts what the verifier does at position `t + 1 + j`.
    """
    segments = jnp.asarray(examples.segments)
    slots = jnp.arange(segments.shape[1])
    distance = slots[:, None] - slots
    mask = (distance >= 0) & (segments[:, :, None] == segments[:, None])
    state = head.fuse(
        [jnp.asarray(examples.features[:, :, i]) for i in range(len(head.config.taps))]
    )
    embeddings = borrowed.embedding.rows(jnp.asarray(examples.next_tokens))
    embeddings = jnp.where(segments[..., None] > 0, embeddings, 0)  # Masks let NaN through.
    windows = head.config.layer.windows
    memories: tuple[list[tuple[Array, Array]], ...] = tuple([] for _ in windows)
    for step in range(steps):
        attends = [
            partial(
                Heads.attended,
                attend=partial(
                    _attend, mask if window is None else mask & (distance + step < window), memory
                ),
            )
            for window, memory in zip(windows, memories, strict=True)
        ]
        output, memories = head(state, ahead(embeddings, step), slots[None] + step, attends)
        valid = (segments > 0) & (ahead(segments, step + 1) == segments)
        yield head.readout(output), valid
        state = head.feedback(output)


def accepted_drafts(
    head: Head, borrowed: Borrowed, examples: Examples, steps: int
) -> Int[Array, "B T"]:
    """Return how many greedy drafts from each slot match the text that follows."""
    matching = jnp.ones(examples.segments.shape, bool)
    count = jnp.zeros(examples.segments.shape, jnp.int32)
    for step, (hidden, valid) in enumerate(unroll(head, borrowed, examples, steps)):
        drafts = borrowed.token_ids[borrowed.lm_head.project(hidden).argmax(-1)]
        matching &= valid & (drafts == ahead(examples.next_tokens, step + 1))
        count += matching
    return count


def replay(accepted: Int[np.ndarray, "B T"], examples: Examples) -> list[int]:
    """Step through each answer as decoding would, and return the drafts accepted in each round."""
    rounds = []
    for counts, answering in zip(accepted, examples.answering, strict=True):
        position = 1
        while position < len(counts):
            if answering[position]:
                rounds.append(int(counts[position - 1]))
                position += rounds[-1]
            position += 1
    return rounds

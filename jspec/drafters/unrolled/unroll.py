"""Training-time test: the head runs several steps on its own states, as it does when drafting."""

from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Int

from jspec.drafters.block import BlockHead
from jspec.drafters.eagle import Head
from jspec.drafters.unrolled.blocks import block_steps
from jspec.drafters.unrolled.steps import Borrowed, Examples, Step, ahead
from jspec.ops.attention import Heads
from jspec.ops.products import product


def _attend(
    mask: Bool[Array, "B T T"], earlier: list[tuple[Array, Array]], q: Array, k: Array, v: Array
) -> tuple[Array, list[tuple[Array, Array]]]:
    """Attend to the first step's keys under `mask`, and to a slot's own keys from later steps."""
    memory = [*earlier, (k, v)]
    keys, values = memory[0]
    drafted = memory[1:]
    scores = jnp.where(mask[:, None, None], product("bngtd,bnsd->bngts", q, keys), -1e30)
    own_scores = [(q * key[:, :, None]).sum(-1, keepdims=True) for key, _ in drafted]
    top = scores.max(-1, keepdims=True)
    for score in own_scores:
        top = jnp.maximum(top, score)
    top = lax.stop_gradient(top)
    weights = jnp.exp(scores - top)
    mixed = product("bngts,bnsd->bngtd", weights, values)
    total = weights.sum(-1, keepdims=True)
    for score, (_, value) in zip(own_scores, drafted, strict=True):
        weight = jnp.exp(score - top)
        mixed = mixed + weight * value[:, :, None]
        total = total + weight
    return mixed / total, memory


def unroll(
    head: Head | BlockHead, borrowed: Borrowed, examples: Examples, steps: int
) -> Iterator[Step]:
    """Yield what the head predicts at each depth, when its earlier drafts were the text's own."""
    if isinstance(head, BlockHead):
        return block_steps(head, borrowed, examples, steps)
    return _eagle_steps(head, borrowed, examples, steps)


def _eagle_steps(head: Head, borrowed: Borrowed, examples: Examples, steps: int) -> Iterator[Step]:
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
        yield Step.at(step, segments, head.readout(output))
        state = head.feedback(output)


def accepted_drafts(
    head: Head | BlockHead, borrowed: Borrowed, examples: Examples, steps: int
) -> Int[Array, "B T"]:
    """Return how many greedy drafts from each slot match the text that follows."""
    matching = jnp.ones(examples.segments.shape, bool)
    count = jnp.zeros(examples.segments.shape, jnp.int32)
    for depth, step in enumerate(unroll(head, borrowed, examples, steps)):
        drafts = borrowed.token_ids[step.logits(head, borrowed).argmax(-1)]
        matching &= step.valid & (drafts == ahead(examples.next_tokens, depth + 1))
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

"""A block head on stored text: every position anchors a block, and all run in one pass."""

from collections.abc import Iterator
from functools import partial, reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from jspec.drafters.block import BlockHead
from jspec.drafters.unrolled.steps import Borrowed, Examples, Step, ahead
from jspec.ops.attention import Heads
from jspec.ops.products import product


def _attend(
    context: Heads,
    sees_context: Bool[Array, "B Q T"],
    sees_block: Bool[np.ndarray, "S S"],
    q: Float[Array, "B N G Q D"],
    k: Float[Array, "B N Q D"],
    v: Float[Array, "B N Q D"],
) -> tuple[Array, None]:
    """Q counts the S slots of each of T blocks."""
    _, keys, values = context.split()
    against = product("bngqd,bntd->bngqt", q, context.rotary.apply(keys))
    scores = [jnp.where(sees_context[:, None, None], against, -1e30)]
    size = len(sees_block)

    def of_slot(x: Float[Array, "B N Q D"], slot: int) -> Float[Array, "B N 1 Q D"]:
        """One slot at a time, since XLA on a CPU crashes on the gradient of all at once."""
        return jnp.repeat(x[:, :, None, slot::size], size, axis=3)

    for slot, seen in enumerate(np.tile(sees_block, (q.shape[3] // size, 1)).T):
        scores.append(jnp.where(seen, (q * of_slot(k, slot)).sum(-1), -1e30)[..., None])
    top = lax.stop_gradient(reduce(jnp.maximum, (x.max(-1, keepdims=True) for x in scores)))
    of_context, *of_block = (jnp.exp(x - top) for x in scores)
    mixed = product("bngqt,bntd->bngqd", of_context, values)
    mixed += sum(weight * of_slot(v, slot) for slot, weight in enumerate(of_block))
    return mixed / (of_context.sum(-1, keepdims=True) + sum(of_block)), None


def block_steps(
    head: BlockHead, borrowed: Borrowed, examples: Examples, steps: int
) -> Iterator[Step]:
    """See `unroll.unroll`. The block of slot `t` has the token after `t` as its anchor."""
    segments = jnp.asarray(examples.segments)
    size = head.block.size
    config = head.config.layer
    anchors = jnp.asarray(examples.next_tokens)
    slots = jnp.arange(segments.shape[1])
    taps = range(len(head.config.taps))
    context = head.fuse([jnp.asarray(examples.features[:, :, i], jnp.float32) for i in taps])
    positions = (slots[:, None] + 1 + jnp.arange(size)).ravel()
    earlier = (slots[:, None] >= slots) & (segments[:, :, None] == segments[:, None])
    earlier = jnp.repeat(earlier, size, axis=1)
    x = borrowed.embedding.rows(head.tokens(anchors))
    x = lax.collapse(jnp.where(segments[..., None, None] > 0, x, 0), 1, 3)  # Masks let NaN through.
    for index, window in enumerate(config.windows):
        heads = head.layers[index].mixer.heads(context, head.rotary(slots[None]))
        seen = earlier if window is None else earlier & (positions[:, None] - slots < window)
        attend = partial(_attend, heads, seen, head.mask(index))
        x, _ = head.run_layer(index, x, positions[None], partial(Heads.attended, attend=attend))
    hidden = head.readout(x.reshape(*segments.shape, size, -1))
    memory = jnp.zeros((*segments.shape, head.block.markov_rank), jnp.float32)
    for step in range(min(steps, head.block.drafts)):
        latent, confidence, memory = head.step(hidden[:, :, step], ahead(anchors, step), memory)
        yield Step.at(step, segments, hidden[:, :, step], latent, confidence)

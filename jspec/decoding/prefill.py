"""Reading a prompt into the caches."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jspec.decoding.logits import Logprobs, logprobs
from jspec.decoding.state import BACKLOG, Backlog, Models, State
from jspec.drafters.base import Verified
from jspec.models import buffers
from jspec.models.cache import Placement
from jspec.models.vision import VisionTower, into_windows


class Picture(NamedTuple):
    """An image in a prompt, where it takes `rows * columns` tokens from `start`."""

    start: int
    rows: int
    columns: int
    patches: Callable[[], Float[np.ndarray, "N C"]]


class Visual(NamedTuple):
    """What images change in a run of T tokens."""

    embeddings: Float[np.ndarray, "B T H"]
    in_image: Bool[np.ndarray, "B T"]
    positions: Int[np.ndarray, "B T+1 3"]  # time, row and column; of the next token too

    @classmethod
    def of(cls, tower: VisionTower, pictures: Sequence[Picture], length: int) -> "Visual":
        """An image's tokens share a time. Text goes on from the largest position so far."""
        embeddings, in_image = np.zeros((length, 0), np.float32), np.zeros(length, bool)
        positions = np.repeat(np.arange(length + 1, dtype=np.int32)[:, None], 3, axis=1)
        for start, rows, columns, patches in pictures:
            windows, slots = into_windows(patches(), rows, columns, tower.config)
            own, end = np.asarray(tower(windows))[slots], start + rows * columns
            if not embeddings.size:
                embeddings = np.zeros((length, own.shape[1]), np.float32)
            embeddings[start:end], in_image[start:end] = own, True
            positions[start:end] = (
                positions[start] + np.indices((1, rows, columns)).reshape(3, -1).T
            )
            positions[end:] -= rows * columns - max(rows, columns)
        return cls(embeddings[None], in_image[None], positions[None])

    def chunk(self, start: int, size: int) -> "Visual":
        span, longer = slice(start, start + size), slice(start, start + size + 1)
        return Visual(self.embeddings[:, span], self.in_image[:, span], self.positions[:, longer])


def prefill_chunk(
    models: Models, state: State, start: Int[Array, " B"], visual: Visual | None, size: int
) -> tuple[State, Logprobs]:
    """Run `size` positions of each row's prompt from `start`, and score the tokens after them.

    The prompt's last token is left to the first round, so prefill draws nothing.
    """
    verifier, drafter = models
    at = Placement.chain(start, size, state.capacity)
    tokens, next_tokens = (buffers.read(state.tokens, at.cache_indices + i) for i in (0, 1))
    embeddings, next_positions = verifier.embed(tokens), at.positions + 1
    if visual is not None:
        embeddings = jnp.where(visual.in_image[..., None], visual.embeddings, embeddings)
        positions = jnp.asarray(visual.positions)
        at, next_positions = at._replace(positions=positions[:, :-1]), positions[:, 1:]
    output = verifier(embeddings, at, state.cache, drafter.taps)
    count = jnp.clip(state.length - 1 - start, 0, size)
    block = Verified(start, count, output.features, tokens, next_tokens, next_positions)
    scores = logprobs(
        state.settings.prompt_logprobs,
        lambda: jax.nn.log_softmax(verifier.logits(output.hidden)),
        next_tokens,
    )
    return state._replace(cache=output.cache, drafter=drafter.observe(state.drafter, block)), scores


def catch_up(models: Models, state: State) -> State:
    """Show the drafter what was committed while it did not run."""
    count, features = state.backlog
    start = state.length - 1 - count
    indices = buffers.span(start, BACKLOG)
    tokens, next_tokens = (buffers.read(state.tokens, indices + i) for i in (0, 1))
    block = Verified(
        start, count, features, tokens, next_tokens, indices + 1 + state.shift[:, None]
    )
    drafter = models.drafter.observe(state.drafter, block)
    return state._replace(drafter=drafter, backlog=Backlog(0 * count, features))

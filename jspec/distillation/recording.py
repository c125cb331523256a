"""The features of finished texts, from a pass of the model with today's weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jspec.decoding import programs
from jspec.decoding.state import Models
from jspec.distillation.batches import Answer, recorded_taps
from jspec.ops.attention import consecutive_pages
from jspec.stores.base import Placement, Write

CHUNK = 64  # tokens


@dataclass(frozen=True)
class _Features:
    taps: tuple[int, ...]

    def __call__(
        self, models: Models, ids: Int[Array, "1 T"], length: Int[Array, ""]
    ) -> Float[Array, "T F H"]:
        verifier = models.verifier
        tables, pages = consecutive_pages(*ids.shape)
        slot = jnp.zeros(1, jnp.int32)

        def read(index: Array, carry: tuple[Any, Array]) -> tuple[Any, Array]:
            cache, features = carry
            start = index * CHUNK
            at = Placement.chain(tables, start[None], CHUNK)
            at = at._replace(
                live=at.cache_indices < length, slots=slot, writes=(Write(slot, slot + CHUNK),)
            )
            tokens = lax.dynamic_slice_in_dim(ids, start, CHUNK, axis=1)
            output = verifier(verifier.embed(tokens), at, cache, self.taps)
            new = jnp.stack(output.features, axis=2)[0].astype(features.dtype)
            return output.cache, lax.dynamic_update_slice_in_dim(features, new, start, axis=0)

        empty = jnp.zeros((ids.size, len(self.taps), verifier.config.hidden_size), jnp.bfloat16)
        return lax.fori_loop(0, -(-length // CHUNK), read, (verifier.empty_cache(pages), empty))[1]


def recorded(
    models: Models, prompt: Sequence[int], answer: Sequence[int], capacity: int, width: int
) -> Iterator[Answer]:
    """Yield the text in pieces of up to `width` positions. A long prompt keeps only its end."""
    text = np.array([*prompt, *answer], np.int32)
    taps = recorded_taps(models.drafter.taps, models.verifier.config.num_layers)
    ids = np.pad(text[:-1], (0, capacity + 1 - len(text)))[None]
    found = programs.call(*programs.ModelDef.of(models), _Features(taps), ids, len(text) - 1)
    features = jax.device_get(found)
    first = max(len(prompt) - max(width // 2, width + 1 - len(answer)), 0)
    for start in range(first, len(text) - 1, width):
        piece = text[start : start + width + 1]
        asked = max(len(prompt) - start, 1)
        yield Answer(piece[:asked], piece[asked:], features[start:][: len(piece) - 1].copy())

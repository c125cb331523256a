"""What the drafters that read the verifier's features have in common."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from jspec.drafters.base import Drafter
from jspec.drafters.stepwise import CANDIDATES
from jspec.ops.buffers import size_in_bytes
from jspec.ops.matrices import Matrix
from jspec.ops.products import project
from jspec.ops.sampling import best_of


class HeadDrafter(Drafter):
    def __init__(
        self,
        head: Any,
        embedding: Matrix,
        lm_head: Matrix,
        token_ids: Int[np.ndarray, " W"],
        rotation: Float[Array, "F F"] | None = None,
    ):
        """`token_ids` maps each row of `lm_head` to the verifier's token id.

        `rotation` is the verifier's QuaRot matrix, which is undone on the input features.
        """
        super().__init__(head.config.layer.vocab_size, head.config.taps)
        self.head = head
        self.rotation = nnx.data(rotation)
        self.embedding = nnx.data(embedding)
        self.lm_head = nnx.data(lm_head)
        self.token_ids = nnx.Variable(jnp.asarray(token_ids, jnp.int32))
        self.draft_ids = nnx.Variable(jnp.asarray(self._draft_ids(token_ids)))

    def use_tokens(
        self, token_ids: Int[np.ndarray, " W"], place: Callable[[np.ndarray, Array], Array]
    ) -> None:
        """Draft as many other tokens. `place` puts new values where the old array is."""
        self.token_ids = nnx.Variable(place(token_ids, self.token_ids[...]))
        self.draft_ids = nnx.Variable(place(self._draft_ids(token_ids), self.draft_ids[...]))

    def _draft_ids(self, token_ids: Int[np.ndarray, " W"]) -> Int[np.ndarray, " V"]:
        draft_ids = np.full(self.vocab_size, len(token_ids), np.int32)
        draft_ids[token_ids] = np.arange(len(token_ids))
        return draft_ids

    @property
    def step_bytes(self) -> int:
        return size_in_bytes((self.head, self.lm_head))

    @property
    def taps_before_deepstack(self) -> bool:
        return self.head.config.taps_before_deepstack

    def _fuse(self, features: Sequence[Float[Array, "B T F"]]) -> Float[Array, "B T H"]:
        if self.rotation is not None:
            features = [project(x, self.rotation) for x in features]
        return self.head.fuse(features)

    def _over_all_tokens(self, logits: Float[Array, "B W"]) -> Float[Array, "B V"]:
        """Tokens outside the draft vocabulary get `-inf`, and so are never drafted."""
        if logits.shape[1] == self.vocab_size:
            return logits
        padded = jnp.pad(logits, ((0, 0), (0, 1)), constant_values=-jnp.inf)
        return jnp.take(padded, self.draft_ids[...], axis=1, mode="clip")

    def _best(
        self, logits: Float[Array, "*batch W"]
    ) -> tuple[Float[Array, "*batch C"], Int[Array, "*batch C"]]:
        """Return the best logits, and the verifier's ids for them."""
        best, rows = best_of(logits, CANDIDATES)
        return best, jnp.take(self.token_ids[...], rows, mode="clip")

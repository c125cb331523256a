"""The values that decoding works on. Each array has a row for every slot of the batch."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, UInt32

from jspec.drafters.base import Drafter
from jspec.models.attention import KVCache
from jspec.models.decoder import Decoder

MAX_TOP_LOGPROBS = 20
RUNNING, STOPPED, FAILED = range(3)


class Models(NamedTuple):
    verifier: Decoder
    drafter: Drafter


@dataclass(frozen=True)
class Plan:
    """The static choices that a round is compiled for."""

    num_drafts: int
    kernels: str
    interpret: bool = False


class Settings(NamedTuple):
    """What each request asked for. These are array values, so a new setting never recompiles."""

    seed: UInt32[Array, "B 2"]
    temperature: Float[Array, " B"]
    top_k: Int[Array, " B"]
    top_p: Float[Array, " B"]
    min_p: Float[Array, " B"]
    limit: Int[Array, " B"]  # the length at which the row ends
    stop_tokens: Bool[Array, "B V"]
    logprobs: Bool[Array, " B"]

    @classmethod
    def of_row(
        cls,
        vocab_size: int,
        *,
        seed: UInt32[np.ndarray, " 2"],
        limit: int,
        stop_token_ids: frozenset[int] = frozenset(),
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        logprobs: bool = False,
    ) -> "Settings":
        stop_tokens = np.zeros((1, vocab_size), bool)
        stop_tokens[0, list(stop_token_ids)] = True
        values: list[Any] = [
            seed[None],
            np.array([temperature], np.float32),
            np.array([min(top_k, vocab_size)], np.int32),
            np.array([top_p], np.float32),
            np.array([min_p], np.float32),
            np.array([limit], np.int32),
            stop_tokens,
            np.array([logprobs]),
        ]
        return cls(*values)


class Transcript(NamedTuple):
    """What is known about each token of a row."""

    tokens: Int[Array, "B S"]
    accepted: Bool[Array, "B S"]  # whether the token is an accepted draft
    drafted: Int[Array, "B S"]  # the length of the draft, at the first token of each round
    logprob: Float[Array, "B S"]
    top_ids: Int[Array, "B S N"]
    top_logprobs: Float[Array, "B S N"]


class State(NamedTuple):
    """A batch between rounds. The caches cover every token of a row but its last."""

    settings: Settings
    length: Int[Array, " B"]
    status: Int[Array, " B"]
    transcript: Transcript
    cache: tuple[KVCache, ...]
    drafter: Any

    @property
    def active(self) -> Bool[Array, " B"]:
        return (self.status == RUNNING) & (self.length < self.settings.limit)

    @property
    def capacity(self) -> int:
        return self.transcript.tokens.shape[1]


def empty_state(models: Models, rows: int, capacity: int) -> State:
    """Return a batch of idle rows with room for `capacity` tokens each."""
    idle = Settings.of_row(
        models.verifier.config.vocab_size, seed=np.zeros(2, np.uint32), limit=0, temperature=0.0
    )
    shape, top_shape = (rows, capacity), (rows, capacity, MAX_TOP_LOGPROBS)
    return State(
        settings=Settings(*(jnp.repeat(value, rows, axis=0) for value in idle)),
        length=jnp.ones(rows, jnp.int32),
        status=jnp.full(rows, RUNNING, jnp.int32),
        transcript=Transcript(
            tokens=jnp.zeros(shape, jnp.int32),
            accepted=jnp.zeros(shape, bool),
            drafted=jnp.zeros(shape, jnp.int32),
            logprob=jnp.zeros(shape, jnp.float32),
            top_ids=jnp.zeros(top_shape, jnp.int32),
            top_logprobs=jnp.zeros(top_shape, jnp.float32),
        ),
        cache=models.verifier.empty_cache(rows, capacity),
        drafter=models.drafter.empty_state(rows, capacity),
    )

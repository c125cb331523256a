"""The values that decoding works on. Each array has a row for every slot of the batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jspec.decoding.keys import request_seed
from jspec.decoding.settings import Settings
from jspec.drafters.base import Drafter
from jspec.drafters.tree import Shape
from jspec.models import buffers
from jspec.models.cache import KVCache
from jspec.models.decoder import Decoder
from pallas_kernels.backends import Backend

MAX_TOP_LOGPROBS = 20
BACKLOG = 32  # rounds that can go by without the drafter
RUNNING, STOPPED, FAILED = range(3)

Verification = Literal["block", "token", "coupled"]


class Models(NamedTuple):
    verifier: Decoder
    drafter: Drafter


@dataclass(frozen=True)
class Plan:
    """The static choices that a round is compiled for."""

    shape: Shape
    kernels: str
    verification: Verification = "block"
    interpret: bool = False
    defers: bool = False  # The drafter does not run, and catches up later from the backlog.

    @property
    def backend(self) -> Backend:
        return Backend(self.kernels, self.interpret)


class Backlog(NamedTuple):
    """The features of each row's last `size` cached tokens, which the drafter has yet to see."""

    size: Int[Array, " B"]
    features: tuple[Float[Array, "B L H"], ...]

    def added(
        self, features: Sequence[Float[Array, "B 1 H"]], count: Int[Array, " B"]
    ) -> "Backlog":
        pairs = zip(self.features, features, strict=True)
        kept = tuple(buffers.write(old, self.size[:, None], new) for old, new in pairs)
        return Backlog(self.size + count, kept)


class State(NamedTuple):
    """A batch between rounds. The caches cover every token of a row but its last."""

    settings: Settings
    tokens: Int[Array, "B S"]
    length: Int[Array, " B"]
    shift: Int[Array, " B"]  # rotary position less cache index, after the prompt's images
    status: Int[Array, " B"]
    counts: Int[Array, "B V"]  # of each token in the output so far
    cache: tuple[KVCache, ...]
    drafter: Any
    backlog: Backlog

    @property
    def active(self) -> Bool[Array, " B"]:
        return (self.status == RUNNING) & (self.length < self.settings.limit)

    @property
    def capacity(self) -> int:
        return self.tokens.shape[1]

    def first(self, rows: int) -> "State":
        """Return the first rows. Caches stay whole, since a pass uses only their first rows."""
        return jax.tree.map(lambda x: x if is_cache(x) else x[:rows], self, is_leaf=is_cache)

    def with_first(self, part: "State") -> "State":
        def put(old: Any, new: Any) -> Any:
            whole = is_cache(old) or len(old) == len(new)
            return new if whole else old.at[: len(new)].set(new)

        changing = (state._replace(settings=None) for state in (self, part))  # type: ignore[arg-type]
        return jax.tree.map(put, *changing, is_leaf=is_cache)._replace(settings=self.settings)


def is_cache(node: object) -> bool:
    return isinstance(node, KVCache)


def empty_state(models: Models, rows: int, capacity: int) -> State:
    """Return a batch of idle rows with room for `capacity` tokens each."""
    config = models.verifier.config
    idle = Settings.of_row(config.vocab_size, seed=request_seed(0), limit=0, temperature=0.0)
    zeros, unseen = jnp.zeros(rows, jnp.int32), (rows, BACKLOG, config.hidden_size)
    return State(
        settings=Settings(*(jnp.repeat(value, rows, axis=0) for value in idle)),
        tokens=jnp.zeros((rows, capacity), jnp.int32),
        length=zeros + 1,
        shift=zeros,
        status=zeros + RUNNING,
        counts=jnp.zeros((rows, config.vocab_size), jnp.int32),
        cache=models.verifier.empty_cache(rows, capacity),
        drafter=models.drafter.empty_state(rows, capacity),
        backlog=Backlog(zeros, tuple(jnp.zeros(unseen, jnp.float32) for _ in models.drafter.taps)),
    )

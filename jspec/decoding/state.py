"""The values that decoding works on. Each array that is not shared has a row for every request."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jspec.decoding.keys import request_seed
from jspec.decoding.settings import Settings
from jspec.drafters.base import Context, Drafter
from jspec.drafters.learned import Learned, Recall
from jspec.drafters.tree import Shape
from jspec.layers.decoder import Decoder
from jspec.ops.attention import NULL_PAGE, PageTables, consecutive_pages
from jspec.ops.sampling import CpuBackend
from jspec.stores.base import NO_SLOT, Cache, is_store, snapshot_slots
from pallas_kernels.backends import Backend

MAX_TOP_LOGPROBS = 20
BACKLOG = 32  # rounds that can go by without the drafter
MOST_SCOPES = 16
RUNNING, STOPPED, FAILED = range(3)

Verification = Literal["block", "token", "coupled"]
Rows = TypeVar("Rows")


class Models(NamedTuple):
    verifier: Decoder
    drafter: Drafter


@dataclass(frozen=True)
class Plan:
    """The static choices that a round is compiled for."""

    shape: Shape
    kernels: str  # that sample and reject
    verification: Verification = "block"
    interpret: bool = False
    defers: bool = False  # The drafter does not run, and catches up later from the backlog.
    prunes: bool = False  # The kernels skip padding, so a tree is cut to the nodes that pay.
    grown: Shape | None = None  # the drafter's part, if `shape` is longer to hold a prediction

    @property
    def backend(self) -> Backend:
        return CpuBackend() if self.kernels == "cpu" else Backend(self.kernels, self.interpret)


class Backlog(NamedTuple):
    """The features of each row's last `size` cached tokens, which the drafter has yet to see."""

    size: Int[Array, " B"]
    features: tuple[Float[Array, "S L H"], ...]
    # Each row's index into `features`, if those of all S slots are there. Copying them is slow.
    slots: Int[Array, " B"] | None = None

    @property
    def of_rows(self) -> list[Float[Array, "B L H"]]:
        return [jnp.take(x, self._slots, axis=0, mode="clip") for x in self.features]

    def added(
        self, features: Sequence[Float[Array, "B 1 H"]], count: Int[Array, " B"]
    ) -> "Backlog":
        pairs = zip(self.features, features, strict=True)
        kept = (old.at[self._slots, self.size].set(new[:, 0], mode="drop") for old, new in pairs)
        return self._replace(size=self.size + count, features=tuple(kept))

    @property
    def _slots(self) -> Int[Array, " B"]:
        return jnp.arange(len(self.size)) if self.slots is None else self.slots


class State(NamedTuple):
    """A batch between rounds. The caches cover every token of a row but its last."""

    settings: Settings
    tokens: Int[Array, "B S"]
    length: Int[Array, " B"]
    shift: Int[Array, " B"]  # rotary position less cache index, after the prompt's images
    status: Int[Array, " B"]
    counts: Int[Array, "B V"]  # of each token in the output so far
    page_tables: PageTables  # for the verifier's cache and the drafter's alike
    cache: Cache
    drafter: Any
    backlog: Backlog
    learned: Learned | None
    scopes: Int[Array, " B"]  # each row's part of `learned`
    slots: Int[Array, " B"] | None = None  # in the stores; by default, the rows' own numbers
    drafted: Bool[Array, " B"] | None = None  # whether the drafter's weights serve a row

    @property
    def active(self) -> Bool[Array, " B"]:
        return (self.status == RUNNING) & (self.length < self.settings.limit)

    @property
    def capacity(self) -> int:
        return self.tokens.shape[1]

    @property
    def context(self) -> Context:
        text = (self.tokens, self.length, self.drafter_tables, self.settings.limit)
        return Context(*text, self.shift, self.recall)

    @property
    def recall(self) -> Recall | None:
        return None if self.learned is None else Recall(self.learned, self.scopes)

    @property
    def drafter_tables(self) -> PageTables:
        """To the drafter, a row that it does not serve is idle."""
        if self.drafted is None:
            return self.page_tables
        return jnp.where(self.drafted[:, None], self.page_tables, NULL_PAGE)

    def if_drafted(self, counts: Int[Array, " B"]) -> Int[Array, " B"]:
        return counts if self.drafted is None else counts * self.drafted

    def slots_of(self, rows: Bool[Array, " B"]) -> Int[Array, " B"]:
        """Return the slots of these rows in the stores. Other rows get none."""
        slots = jnp.arange(len(rows), dtype=jnp.int32) if self.slots is None else self.slots
        return jnp.where(rows, slots, NO_SLOT)

    def without_idle_pages(self) -> "State":
        """An idle row gets no pages, so it writes nothing and attention skips it."""
        tables = jnp.where(self.active[:, None], self.page_tables, NULL_PAGE)
        return self._replace(page_tables=tables)


def is_shared(node: object) -> bool:
    """Return whether this part of a state serves all the rows."""
    return is_store(node) or isinstance(node, Learned)


def scopes_for(rows: int) -> int:
    return min(2 * rows, MOST_SCOPES)


def take_rows(tree: Rows, slots: Int[Array, " R"]) -> Rows:
    """Return these rows, with the caches whole. A slot past the end reads the last row."""
    return jax.tree.map(
        lambda x: x if is_shared(x) else jnp.take(x, slots, axis=0, mode="clip"),
        tree,
        is_leaf=is_shared,
    )


def put_rows(tree: Rows, slots: Int[Array, " R"], rows: Rows) -> Rows:
    """Undo `take_rows`. A slot past the end is dropped."""
    return jax.tree.map(
        lambda old, new: new if is_shared(old) else old.at[slots].set(new, mode="drop"),
        tree,
        rows,
        is_leaf=is_shared,
    )


def empty_state(
    models: Models,
    rows: int,
    capacity: int,
    pages: int | None = None,
    window_pages: int | None = None,
) -> State:
    """Return idle rows of up to `capacity` tokens.

    They share a pool of `pages`, for which the caller makes page tables. By default each row gets
    all the pages that it can fill. A shared pool also has `snapshot_slots`, and several scopes.
    """
    verifier, drafter = models
    config = verifier.config
    tables, enough = consecutive_pages(rows, capacity)
    idle = Settings.of_row(config.vocab_size, seed=request_seed(0), limit=0, temperature=0.0)
    zeros = jnp.zeros(rows, jnp.int32)
    unseen = (rows, BACKLOG, config.hidden_size)
    slots = rows if pages is None else snapshot_slots(rows).stop
    with verifier.kernels.in_use():
        return State(
            settings=Settings(*(jnp.repeat(value, rows, axis=0) for value in idle)),
            tokens=jnp.zeros((rows, capacity), jnp.int32),
            length=zeros + 1,
            shift=zeros,
            status=zeros + RUNNING,
            counts=jnp.zeros((rows, config.vocab_size), jnp.int32),
            page_tables=tables if pages is None else jnp.zeros_like(tables),
            cache=verifier.empty_cache(pages or enough, slots, window_pages),
            drafter=drafter.empty_state(rows, pages or enough),
            backlog=Backlog(zeros, tuple(jnp.zeros(unseen, jnp.float32) for _ in drafter.taps)),
            learned=drafter.empty_memory(1 if pages is None else scopes_for(rows)),
            scopes=zeros,
        )


def cleared(state: State) -> State:
    """Return zeros in the place of all that a request leaves in its row. What is shared stays."""
    zeros = jax.tree.map(
        lambda x: x if is_shared(x) else jnp.zeros_like(x), state, is_leaf=is_shared
    )
    return zeros._replace(page_tables=state.page_tables)

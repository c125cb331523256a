"""A handle on the state that the compiled functions update in place."""

from collections.abc import Collection, Generator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jspec.decoding import programs
from jspec.decoding.logits import Logprobs
from jspec.decoding.prefill import Picture, Visual
from jspec.decoding.round import Emitted
from jspec.decoding.settings import Settings
from jspec.decoding.state import BACKLOG, Models, Plan, State
from jspec.meshes import agreed, under

MIN_CAPACITY = 256
SHORT_CHUNK, LONG_CHUNK = 64, 256


def bucket(size: int, smallest: int = 1, step: int = 2) -> int:
    """Round up to `smallest` times a power of `step`, so that few shapes are ever compiled."""
    return smallest if size <= smallest else bucket(size, smallest * step, step)


class RowProgress(NamedTuple):
    """A copy on the host of what one row has just produced, with no batch axis."""

    status: int
    active: bool
    drafter_gave_nan: bool
    emitted: Emitted


class Batch:
    """At least `slots` slots, of `capacity` tokens each."""

    def __init__(self, models: Models, slots: int, capacity: int):
        self._layout, self._leaves = programs.Layout.of(models)
        self._verifier, self._mesh = models.verifier, self._layout.mesh
        self.shards = self._layout.data_shards
        self.slots, self.capacity = slots + -slots % self.shards, capacity
        self.state = self._empty(self.slots)
        self._spare: State | None = None  # the row that prompts are read into
        self._behind, self._rows_behind = 0, 0  # rounds and rows that the drafter has not seen

    def _empty(self, rows: int) -> State:
        with under(self._mesh):
            return programs.empty(self._layout, self._leaves, rows, self.capacity)

    def admit(
        self, slot: int, prompt: Sequence[int], settings: Settings, pictures: Sequence[Picture] = ()
    ) -> None:
        for _ in self.prefill(prompt, settings, pictures):
            pass
        self.insert(slot)

    def prefill(
        self, prompt: Sequence[int], settings: Settings, pictures: Sequence[Picture] = ()
    ) -> Generator[None, None, Logprobs | None]:
        """Read a prompt into the spare row. Yield between chunks, so that rounds can run.

        Return the scores of the tokens after the first, if the settings ask for them.
        """
        length, visual, shift = len(prompt), None, 0
        if pictures:
            assert self._verifier.vision is not None
            with under(self._mesh):
                visual = Visual.of(self._verifier.vision, pictures, length + LONG_CHUNK)
            shift = visual.positions[0, length, 0] - length
        tokens = np.zeros((1, self.capacity), np.int32)
        tokens[0, :length] = prompt
        fields: dict[str, Any] = {
            "settings": settings._replace(seed=agreed(settings.seed, self._mesh)),  # may be entropy
            "tokens": tokens,
            "length": np.array([length], np.int32),
            "shift": np.array([shift], np.int32),
        }
        # A batch of one slot has no request running now, and so needs no spare.
        row = self.state if self.slots == 1 else self._spare or self._empty(1)
        with under(self._mesh):
            self._keep(programs.begin(self._layout, row, fields))
        start, parts = 0, []
        while (left := length - 1 - start) > 0:
            if start:
                yield
            size = LONG_CHUNK if left > LONG_CHUNK - SHORT_CHUNK else SHORT_CHUNK
            scores = self.run_chunk(start, size, visual and visual.chunk(start, size))
            parts += [scores] * bool(settings.prompt_logprobs.any())
            start += size
        return (
            jax.tree.map(lambda *x: np.concatenate(x, 1)[0, : length - 1], *parts)
            if parts
            else None
        )

    def run_chunk(self, start: int, size: int, visual: Visual | None) -> Logprobs:
        assert self._spare is not None
        with under(self._mesh):
            at = np.array([start], np.int32)
            row, scores = programs.prefill(
                self._layout, self._leaves, self._spare, at, visual, size
            )
        self._keep(row)
        return jax.block_until_ready(scores)

    def _keep(self, row: State) -> None:
        self._spare = row
        if self.slots == 1:
            self.state = row

    def insert(self, slot: int) -> None:
        """The spare row replaces all of the slot, so a request sees nothing of the last one."""
        if self.slots > 1:
            self._fill(slot, self._spare, 0)

    def move(self, source: int, slot: int) -> None:
        """Both must be on one shard."""
        self._fill(slot, None, source)

    def _fill(self, slot: int, row: State | None, source: int) -> None:
        with under(self._mesh):
            self.state = programs.insert(
                self._layout, self.state, row, np.int32(slot), np.int32(source)
            )

    def catch_up(self) -> None:
        if self._behind:
            with under(self._mesh):
                self.state = programs.caught_up(
                    self._layout, self._leaves, self.state, self._rows_behind
                )
            self._behind = self._rows_behind = 0

    def advance(
        self, plan: Plan, rounds: int, wanted: Collection[int], rows: int | None = None
    ) -> tuple[list[RowProgress], int]:
        """Run up to `rounds` rounds on the first `rows` slots. Those that are not `wanted` end.

        Return each slot's progress, and how many rounds ran.
        """
        rows = rows or self.slots
        if not plan.defers or self._behind == BACKLOG:
            self.catch_up()
        if plan.defers:
            rounds = min(rounds, BACKLOG - self._behind)
        arguments = (np.isin(np.arange(rows), list(wanted)), np.int32(rounds), plan)
        with under(self._mesh):
            self.state, results = programs.rounds(
                self._layout, self._leaves, self.state, *arguments
            )
        (counts, status, active, nan, emitted), done = jax.tree.map(np.array, results)
        if plan.defers:
            self._behind, self._rows_behind = self._behind + int(done), max(self._rows_behind, rows)

        def progress(slot: int) -> RowProgress:
            own = jax.tree.map(lambda x: x[slot, : counts[slot]], emitted)
            return RowProgress(int(status[slot]), bool(active[slot]), bool(nan[slot]), own)

        return [progress(slot) for slot in range(rows)], int(done)

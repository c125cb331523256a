"""What real rounds have shown about one model, drafter and device."""

import math
import statistics
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jspec.decoding.round import WINDOW

# The least chance of a node that a pruned tree verifies, from the smallest trees to the largest
PRICES = (0.6, 0.3, 0.1, 0.02)
MEMORY = 256  # rounds
SAMPLES = 5  # that are kept of each cost


class Load(NamedTuple):
    """The conditions under which the times of rounds can be compared."""

    size: int  # the rows of the program
    rows: int  # that take time, rounded up
    length: int  # of the longest row, rounded up
    drafted: bool  # whether the drafter's weights serve most rows


class Acceptance:
    """Accepted nodes a round, by their rank and by the highest price that they would have met.

    So one draft also shows what each smaller one would have given, on the very same text.
    """

    def __init__(self, accepted: Any = 0.0, rounds: Any = 0.0):
        self._accepted = np.zeros((WINDOW, len(PRICES))) + accepted
        self._rounds = np.zeros((WINDOW, len(PRICES))) + rounds  # in which each was verified

    @property
    def rounds(self) -> float:
        """The weight of what has been seen, in rounds of one row."""
        return float(self._rounds[0, 0])

    def tokens(self, nodes: int, price: float) -> float:
        """Return the tokens that a row gets from a round."""
        rates = self._accepted / np.maximum(self._rounds, 1)
        return 1 + float(rates[:nodes, : _bands(price)].sum())

    def note(
        self,
        nodes: int,
        price: float,
        rounds: int,
        rows: int,
        ranks: Int[np.ndarray, " A"],
        chances: Float[np.ndarray, " A"],
    ) -> None:
        verified = np.s_[:nodes, : _bands(price)]
        self._fade(math.exp(-rounds / MEMORY), verified)
        self._rounds[verified] += rounds * rows
        bands = (chances[:, None] < np.array(PRICES[: _bands(price) - 1], np.float32)).sum(axis=1)
        np.add.at(self._accepted, (ranks, bands), 1)

    def limit(self, rounds: float) -> None:
        """Let all that has been seen weigh no more than so many rounds."""
        self._fade(min(rounds / max(self.rounds, 1), 1), ...)

    def _fade(self, share: float, part: Any) -> None:
        self._accepted[part] *= share
        self._rounds[part] *= share

    def as_json(self) -> list[Any]:
        return [x.round(3).tolist() for x in (self._accepted, self._rounds)]


def _bands(price: float) -> int:
    return sum(x >= price for x in PRICES)


@dataclass
class Costs:
    """The times of the choices under one load, in a unit of their own.

    A machine's speed drifts by more than choices differ. So each sample compares a choice with the
    rounds just before it, whose cost is known.
    """

    samples: dict[int, list[float]] = field(default_factory=dict)  # by the choice's number
    sampled_at: dict[int, int] = field(default_factory=dict)
    rounds: int = 0  # so far
    leader: int | None = None
    rested: int = 0  # rounds since the drafter was switched off

    def of(self, choice: int) -> float:
        return statistics.median(self.samples[choice])

    def add(self, choice: int, cost: float) -> None:
        self.samples[choice] = [*self.samples.get(choice, []), cost][-SAMPLES:]
        self.sampled_at[choice] = self.rounds


@dataclass
class Measurements:
    # Of rows that the drafter's weights do not serve, and of those that they do
    acceptance: tuple[Acceptance, Acceptance] = field(
        default_factory=lambda: (Acceptance(), Acceptance())
    )
    costs: dict[Load, Costs] = field(default_factory=dict)

    def under(self, load: Load) -> Costs:
        return self.costs.setdefault(load, Costs())

    def as_json(self) -> dict[str, Any]:
        return {
            "acceptance": [x.as_json() for x in self.acceptance],
            "costs": [[load, asdict(x)] for load, x in self.costs.items() if x.samples],
        }

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Measurements":
        def costs(samples: dict[str, Any], sampled_at: dict[str, int], **rest: Any) -> Costs:
            kept = {int(key): list(map(float, x)) for key, x in samples.items()}
            return Costs(kept, {key: sampled_at[str(key)] for key in kept}, **rest)

        without, served = (Acceptance(*x) for x in content["acceptance"])
        return cls((without, served), {Load(*load): costs(**x) for load, x in content["costs"]})

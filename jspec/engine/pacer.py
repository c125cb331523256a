"""Choosing the size of each round's draft, from running acceptance and the cost of a round."""

import logging
import math
import statistics
from collections import deque
from collections.abc import Mapping, Sequence

from jspec.decoding.state import Plan
from jspec.engine.costs import Costs

logger = logging.getLogger("jspec")

# A round is expected to accept `skill * _reach(plan)` drafts. The skill is a running estimate that
# decays towards USUAL_SKILL, so a drafter that was switched off is tried again now and then.
USUAL_SKILL, USUAL_WEIGHT = 2.0, 1.5
MEMORY = 256  # rounds
TIMINGS = 5  # that are kept for each shape
# Changing the shape changes bfloat16's rounding, so it takes a gain larger than timing noise.
LEAST_GAIN = 1.1
CALL_SECONDS = 0.1  # how long the device runs alone, and so how long Ctrl-C can take to arrive


def _reach(plan: Plan) -> float:
    """Return the accepted drafts for a skill of 1. This curve was fitted to the bundled head."""
    return plan.shape.nodes / (plan.shape.nodes + 3)


class Pacer:
    def __init__(
        self, plans: Sequence[Plan], costs: Costs | None, shapes: Mapping[int, int] | None = None
    ):
        """`plans` go from small to large. A single one needs no costs.

        `shapes` limits how many shapes of draft each size of batch may have.
        """
        self.plans, self._costs = tuple(plans), costs
        self._shapes = shapes or {}
        # Both hold seconds for each unit of `Costs`, by plan and rows.
        self._calibrated: dict[tuple[Plan, int], float] = {}
        self._recent: dict[tuple[Plan, int], deque[float]] = {}
        self._accepted, self._reached = 0.0, 0.0
        self._last: Plan | None = None

    def plans_for(self, rows: int) -> Sequence[Plan]:
        """Return the smallest plan, and the drafts that are likeliest to pay in such a batch."""
        most = 2 * self._costs.free_tokens if self._costs else math.inf
        drafts = [
            *self.plans[1:2],
            *(x for x in self.plans[2:] if rows * (x.shape.nodes + 1) <= most),
        ]
        best = sorted(drafts, key=lambda x: -self._speed(x, rows, 1, USUAL_SKILL))
        return [self.plans[0], *(x for x in drafts if x in best[: self._shapes.get(rows)])]

    def usual(self, rows: int, length: int) -> Plan:
        """Return the best plan for a typical drafter, whatever has been seen so far."""
        return max(self.plans_for(rows), key=lambda x: self._speed(x, rows, length, USUAL_SKILL))

    def choose(self, rows: int, length: int, seeded: bool = False) -> Plan:
        """`length` is that of the longest row, and `seeded` says whether any has a seed."""
        if seeded and self.plans[-1].verification != "coupled":  # Its text depends on the shape.
            return self.plans[-1]
        skill = (self._accepted + USUAL_SKILL * USUAL_WEIGHT) / (self._reached + USUAL_WEIGHT)
        plans = self.plans_for(rows)
        speeds = {
            plan: self._speed(plan, rows, length, skill) / self._calibrated.get((plan, rows), 1.0)
            for plan in plans
        }
        usual = self.usual(rows, length)
        best = max(plans, key=speeds.__getitem__)
        if speeds[usual] > max(speeds[plans[0]], speeds[best] / LEAST_GAIN):
            best = usual
        if best != self._last:
            logger.debug("Drafting %d tokens a round for %d row(s).", best.shape.nodes, rows)
        self._last = best
        return best

    def calibrate(self, rows: int, length: int, seconds: Mapping[Plan, float]) -> None:
        """Correct the costs with times of a round, for which all plans took turns.

        Other timings cannot be compared: a machine's speed drifts by more than plans differ.
        """
        for plan in self.plans_for(rows):
            self._calibrated[plan, rows] = seconds[plan] / self._cost(plan, rows, length)

    def rounds_per_call(self, plan: Plan, rows: int, length: int) -> int:
        if not (recent := self._recent.get((plan, rows))):
            return 1
        seconds = statistics.median_low(recent) * self._cost(plan, rows, length)
        return max(int(CALL_SECONDS / seconds), 1)

    def note_time(self, plan: Plan, rows: int, length: int, rounds: int, seconds: float) -> None:
        if (plan, rows) not in self._recent:  # A program's first call is slow.
            self._recent[plan, rows] = deque(maxlen=TIMINGS)
        elif rounds and seconds > 0:
            self._recent[plan, rows].append(seconds / rounds / self._cost(plan, rows, length))

    def note_acceptance(self, plan: Plan, rounds: int, accepted: float) -> None:
        """`accepted` is the mean over the rows, of the drafts that all these rounds kept."""
        fading = math.exp(-rounds / MEMORY)
        self._accepted = fading * self._accepted + accepted
        self._reached = fading * self._reached + rounds * _reach(plan)

    def _speed(self, plan: Plan, rows: int, length: int, skill: float) -> float:
        return (1 + skill * _reach(plan)) / self._cost(plan, rows, length)

    def _cost(self, plan: Plan, rows: int, length: int) -> float:
        return self._costs.of_round(plan, rows, length) if self._costs else 1.0

"""Choosing the size of each round's draft, from running acceptance and the cost of a round."""

import logging
import math
import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

from jspec.decoding.state import Plan
from jspec.drafters.tree import Shape
from jspec.engine.costs import Costs

logger = logging.getLogger("jspec")

# A round is expected to accept `acceptance * _reach(nodes)` drafts, so `acceptance` counts those of
# an endless draft. Its estimate decays towards the usual value, so that a drafter that was switched
# off is tried again now and then.
USUAL_ACCEPTANCE = 2.0
USUAL_WEIGHT = 1.5
MEMORY = 256  # rounds
TIMINGS = 5  # that are kept for each shape
# On XLA, another shape rounds bfloat16 differently, so it takes a gain larger than timing noise.
LEAST_GAIN = 1.1
CALL_SECONDS = 0.1  # how long the device runs alone, and so how long Ctrl-C can take to arrive
FORCED_SLOTS = 10  # that a tree gains for the text that a grammar forces, where they cost little


def _reach(nodes: int) -> float:
    """Return the share of `acceptance` that so many nodes get, as fitted to SmolLM2's head."""
    return nodes / (nodes + 3)


class DraftSizer:
    def __init__(
        self, plans: Sequence[Plan], costs: Costs | None, shapes: Mapping[int, int] | None = None
    ):
        """`plans` go from small to large. A single one needs no costs.

        `shapes` limits how many shapes of draft each size of batch may have.
        """
        self.plans = tuple(plans)
        self._costs = costs
        self._ends = [self.plans[0], *self.plans[1:][-1:]]  # the smallest and the largest
        self._cpp = costs is not None and costs.cpp
        self._shapes = shapes or {}
        # Both hold seconds for each unit of `Costs`, by plan and rows.
        self._calibrated: dict[tuple[Plan, int], float] = {}
        self._recent: dict[tuple[Plan, int], deque[float]] = {}
        self._accepted = 0.0
        self._reached = 0.0
        self._last: Plan | None = None
        self._expected_nodes = 0  # that the last plan to be chosen should verify, if it prunes

    @property
    def _acceptance(self) -> float:
        return (self._accepted + USUAL_ACCEPTANCE * USUAL_WEIGHT) / (self._reached + USUAL_WEIGHT)

    def plans_for(self, rows: int) -> Sequence[Plan]:
        """Return the smallest plan, those likeliest to pay in such a batch, and any for a seed."""
        if self.plans[-1].prunes:
            gains = rows == self._rows_with_smaller_draft
            return self._pruning_plans(rows) if gains else self._ends
        most = 2 * self._costs.memory_bound_tokens if self._costs else math.inf
        drafts = [
            *self.plans[1:2],
            *(x for x in self.plans[2:] if rows * (x.shape.nodes + 1) <= most),
        ]
        best = sorted(drafts, key=lambda x: -self._speed(x, rows, 1, USUAL_ACCEPTANCE))
        kept = best[: self._shapes.get(rows)]
        if self._keeps_one_shape(seeded=True):
            kept.append(self.plans[-1])
        return [self.plans[0], *(x for x in self.plans[1:] if x in kept)]

    def usual(self, rows: int, length: int) -> Plan:
        """Return the best plan for a typical drafter, whatever has been seen so far."""
        plans = self._pruning_plans(rows) if self.plans[-1].prunes else self.plans_for(rows)
        return max(plans, key=lambda x: self._speed(x, rows, length, USUAL_ACCEPTANCE))

    def choose(self, rows: int, length: int, seeded: bool = False, busy: int | None = None) -> Plan:
        """`length` is that of the longest row, and `seeded` says whether any has a seed.

        `busy` counts the rows that are not padding.
        """
        if self._keeps_one_shape(seeded):
            return self.plans[-1]
        plans = self.plans_for(rows)
        paid = self._paid(rows, busy)
        speeds = {
            x: self._speed(x, paid, length, self._acceptance) / self._calibrated.get((x, rows), 1.0)
            for x in plans
        }
        best = max(plans, key=speeds.__getitem__)
        usual = best if self._cpp else self.usual(rows, length)
        if speeds[usual] > max(speeds[plans[0]], speeds[best] / LEAST_GAIN):
            best = usual
        self._expected_nodes = self._best_size(best, paid, length, self._acceptance)[1]
        if best != self._last:
            logger.debug("Drafting %d tokens a round for %d row(s).", best.shape.nodes, rows)
        self._last = best
        return best

    def choose_guided(self, rows: int, seeded: bool, busy: int) -> Plan:
        """Forced text is accepted with any drafter, so the running acceptance does not count.

        Nor does the length, so that a warm-up can list every plan that this returns.
        """
        if self._keeps_one_shape(seeded):
            return self.plans[-1]
        # Of the plans that prune, only the largest has room for forced text.
        plans = self._ends if self.plans[-1].prunes else self.plans_for(rows)
        paid = self._paid(rows, busy)
        return max(plans, key=lambda x: self._speed(x, paid, 1, USUAL_ACCEPTANCE))

    def widened(self, plan: Plan, rows: int) -> Plan:
        """Return the plan for a round in which a grammar may force text."""
        nodes = plan.shape.nodes + FORCED_SLOTS
        depth = plan.shape.depth + FORCED_SLOTS
        free = self._costs and rows * (nodes + 1) <= self._costs.memory_bound_tokens
        if not (plan.shape.branches and (plan.prunes or free)):
            return plan
        return replace(plan, shape=Shape(nodes, depth, plan.shape.width))

    def node_costs(
        self, plan: Plan, rows: int, length: int, acceptance: float | None = None
    ) -> tuple[float, ...] | None:
        """Return the tokens that the time for each further node of a row's tree usually gives."""
        if not plan.prunes:
            return None
        speed = self._speed(
            plan, rows, length, self._acceptance if acceptance is None else acceptance
        )
        costs = [self._cost(plan, rows, length, nodes) for nodes in range(plan.shape.nodes + 1)]
        return tuple(speed * (more - fewer) for fewer, more in pairwise(costs))

    def calibrate(self, rows: int, length: int, seconds: Mapping[Plan, float]) -> None:
        """Correct the costs with times of a round, for which all plans took turns.

        Other timings cannot be compared: a machine's speed drifts by more than plans differ.
        """
        if self._cpp:  # These rounds were nearly all padding.
            return
        for plan in self.plans_for(rows):
            self._calibrated[plan, rows] = seconds[plan] / self._cost(plan, rows, length)

    def rounds_per_call(self, plan: Plan, rows: int, length: int, busy: int | None = None) -> int:
        if not (recent := self._recent.get((plan, rows))):
            return 1
        seconds = statistics.median_low(recent) * self._cost(plan, self._paid(rows, busy), length)
        return max(int(CALL_SECONDS / seconds), 1)

    def note_time(
        self,
        plan: Plan,
        rows: int,
        length: int,
        rounds: int,
        seconds: float,
        busy: int | None = None,
    ) -> None:
        if (plan, rows) not in self._recent:  # A program's first call is slow.
            self._recent[plan, rows] = deque(maxlen=TIMINGS)
        elif rounds and seconds > 0:
            cost = self._cost(plan, self._paid(rows, busy), length)
            self._recent[plan, rows].append(seconds / rounds / cost)

    def note_acceptance(self, plan: Plan, rounds: int, accepted: float) -> None:
        """`accepted` is the mean over the rows, of the drafts that all these rounds kept."""
        fading = math.exp(-rounds / MEMORY)
        self._accepted = fading * self._accepted + accepted
        nodes = self._expected_nodes if plan.prunes else plan.shape.nodes
        self._reached = fading * self._reached + rounds * _reach(nodes)

    def _pruning_plans(self, rows: int) -> list[Plan]:
        """Pruning saves only the verifier's time, so in a batch a smaller draft can be faster."""
        speeds = {x: self._speed(x, rows, 1, USUAL_ACCEPTANCE) for x in self.plans}
        tree = speeds[self.plans[-1]]
        return [x for x in self.plans if x in self._ends or (rows > 1 and speeds[x] > tree)]

    @cached_property
    def _rows_with_smaller_draft(self) -> int | None:
        """To limit the programs, only the size of batch that gains most has such a draft."""

        def gain(rows: int) -> float:
            speeds = [self._speed(x, rows, 1, USUAL_ACCEPTANCE) for x in self.plans]
            return max(speeds[1:-1]) / max(speeds[0], speeds[-1])

        gaining = (x for x in self._shapes if self._pruning_plans(x) != self._ends)
        return max(gaining, key=gain, default=None)

    def _keeps_one_shape(self, seeded: bool) -> bool:
        """Except under the coupled rule, a seed's text depends on the shape of the draft."""
        return seeded and self.plans[-1].verification != "coupled"

    def _paid(self, rows: int, busy: int | None) -> int:
        """Return the rows that take time. The CPU kernels skip those that only pad the batch."""
        return busy if busy and self._cpp else rows

    def _speed(self, plan: Plan, rows: int, length: int, acceptance: float) -> float:
        return self._best_size(plan, rows, length, acceptance)[0]

    def _best_size(
        self, plan: Plan, rows: int, length: int, acceptance: float
    ) -> tuple[float, int]:
        """Return the speed of a plan, and the nodes that it verifies for that."""
        sizes = range(1 if plan.prunes else plan.shape.nodes, plan.shape.nodes + 1)
        return max(
            ((1 + acceptance * _reach(n)) / self._cost(plan, rows, length, n), n) for n in sizes
        )

    def _cost(self, plan: Plan, rows: int, length: int, nodes: int | None = None) -> float:
        return self._costs.of_round(plan, rows, length, nodes) if self._costs else 1.0

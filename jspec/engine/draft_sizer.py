"""Choosing each round's draft, from the times of real rounds and the acceptance that they had.

The fastest choice so far, the leader, runs nearly every round. Now and then another is probed for
a few, the more seldom the slower it was. If no draft pays, the drafter is switched off.
"""

import logging
import math
import statistics
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jspec.cpu import library
from jspec.decoding.state import Models, Plan
from jspec.drafters.growth import USUAL_LEVELS
from jspec.drafters.tree import Shape
from jspec.engine.measurements import PRICES, SAMPLES, Costs, Load, Measurements
from jspec.loading.limits import Limits

logger = logging.getLogger("jspec")

PROBE_LOSS = 0.005  # the share of the time that probes may cost
PROBE_ROUNDS = 4
VARIED_PROBE_ROUNDS = 12  # for the drafts of a few rows, whose time varies with the text
HOPELESS = 3  # times the leader's cost, at which a probe ends early
LEAST_WAIT = 32  # rounds between two probes of a choice
PATIENCE = 128  # rounds of one row, before a probe is worth compiling for good drafts
MARGIN = 0.1  # by which one sample must beat the leader. More samples need less.
EVIDENCE = 32  # rounds of one row, before acceptance is trusted
REST = 4096  # rounds, after which a drafter that was switched off is measured afresh
CALL_SECONDS = 0.1  # how long the device runs alone, and so how long Ctrl-C can take to arrive
FORCED_SLOTS = 10  # that a tree gains for the text that a grammar forces, where they cost little
PREDICTED_SLOTS = 31
SHORTEST_CONTEXT = 1024  # Lengths are told apart in steps of four times this.


class Choice(NamedTuple):
    plan: Plan
    price: float = 0.0  # for a plan that prunes

    @property
    def usual_nodes(self) -> float:
        nodes = self.plan.shape.nodes
        return min(nodes, PRICES[0] / self.price) if self.price else nodes


def _prices(plan: Plan) -> Sequence[float]:
    """A single node costs nearly the same at any price."""
    return (0,) if not plan.prunes else PRICES if plan.shape.nodes > 1 else PRICES[1:2]


class FirstGuess(NamedTuple):
    """It only decides what is measured first, and rounds with a grammar or a prediction."""

    free_tokens: int = 128  # that a pass takes in little more time than one
    draft_step: float = 0.0  # in passes of the verifier
    skips_padding: bool = False
    most_nodes: int = 15

    @classmethod
    def of(cls, models: Models) -> "FirstGuess":
        kernels = models.verifier.kernels
        step = models.drafter.step_bytes / models.verifier.step_bytes
        if kernels.platform != "cpu":
            return cls(draft_step=step)
        return cls(2 * library.tile_rows if kernels.cpp else 16, step, kernels.cpp, most_nodes=7)


class Verdict(NamedTuple):
    """Why a drafter goes unused: what its best draft gave and cost, beside a plain round."""

    rows: int
    tokens: float
    cost: float


@dataclass
class _Probe:
    choice: int
    left: int  # rounds
    seconds: list[float] = field(default_factory=list)  # of each round so far

    @property
    def mean(self) -> float:
        """A call that took twice the usual time was disturbed."""
        usual = statistics.median_low(self.seconds)
        return statistics.mean(x for x in self.seconds if x <= 2 * usual)


class DraftSizer:
    def __init__(
        self,
        plans: Sequence[Plan],
        limits: Limits,
        guess: FirstGuess,
        copies: bool = True,
        measured: Measurements | None = None,
    ):
        """`plans` go from small to large. If there are several, the first drafts nothing.

        `copies` says whether the drafter has anything to propose while its weights are off.
        """
        self.plans = tuple(plans)
        self.measured = measured or Measurements()
        self.verdict: Verdict | None = None  # the first, once drafts are found not to pay
        self._choices = [Choice(x, price) for x in plans for price in _prices(x)]
        self._limits = limits
        self._guess = guess
        self._copies = copies
        self._compiled: set[tuple[Plan, int]] = set()
        self._closed = False  # whether nothing more may compile
        self._seconds: dict[tuple[Plan, int, int], float] = {}  # of the last round, by its rows too
        # The calls since the load or the rows last changed: their rounds, and seconds over cost
        self._stretch: tuple[Load, int] | None = None
        self._recent = deque[tuple[int, float]](maxlen=2 * VARIED_PROBE_ROUNDS)
        self._probe: _Probe | None = None

    def load(self, size: int, busy: int, length: int, drafted: bool = True) -> Load:
        """`busy` counts the rows that are not padding, and `length` is that of the longest."""
        rows = min(2 ** (busy - 1).bit_length(), size) if self._guess.skips_padding else size
        steps = math.ceil(math.log(max(length / SHORTEST_CONTEXT, 1), 4))
        return Load(size, rows, SHORTEST_CONTEXT * 4**steps, drafted)

    def keeps_one_shape(self, seeded: bool) -> bool:
        """Except under the coupled rule, a seed's text depends on the shape of the draft."""
        return len(self.plans) == 1 or (seeded and self.plans[-1].verification != "coupled")

    def choose(self, load: Load, busy: int, seeded: bool = False) -> tuple[Choice, int]:
        """Return the next draft, and for how many rounds the device may run alone with it."""
        if self._stretch != (load, busy):
            self._stretch = (load, busy)
            self._recent.clear()
            self._probe = None
        if self.keeps_one_shape(seeded):
            self._probe = None
            number = len(self._choices) - 1
        else:
            self._probe = self._probe or self._next_probe(load)
            number = self._probe.choice if self._probe else self._leader(load)
        choice = self._choices[number]
        seconds = self._seconds.get((choice.plan, load.size, busy), CALL_SECONDS)
        count = max(int(CALL_SECONDS / seconds), 1)
        if self._probe:  # Several calls make a probe, so that one that is disturbed stands out.
            count = min(count, self._probe.left, self._probe_rounds(load, number) // 3)
        return choice, count

    def uses_weights(self, load: Load) -> bool:
        """Return whether the drafter's weights should serve the rows of such a batch."""
        if len(self.plans) == 1:
            return True
        costs = self.measured.under(load)
        if costs.rested >= REST:
            del self.measured.costs[load]
            self.measured.acceptance[True].limit(EVIDENCE / 4)
            return True
        best = self._best_draft(load)
        if best is None or self._leader(load) or self._unsettled(load):
            return True
        if self.verdict is None:
            self.verdict = Verdict(
                load.rows, self._tokens(load, best), costs.of(best) / costs.of(0)
            )
        return not self._guess.draft_step  # With no weights, there is nothing to switch off.

    def note_time(self, load: Load, busy: int, choice: Choice, rounds: int, seconds: float) -> None:
        costs = self.measured.under(load)
        costs.rounds += rounds
        if not load.drafted:
            self.measured.under(load._replace(drafted=True)).rested += rounds
        first_call = (choice.plan, load.size) not in self._compiled  # which is slow
        self._compiled.add((choice.plan, load.size))
        if first_call or not rounds or seconds <= 0:
            return
        self._seconds[choice.plan, load.size, busy] = seconds / rounds
        if self._stretch != (load, busy) or choice not in self._choices:
            return
        number = self._choices.index(choice)
        if not self._timed(load):
            costs.samples = {}  # Any are of programs that a warm-up has left out.
            costs.add(number, 1.0)
        if (probe := self._probe) and probe.choice == number:
            probe.left -= rounds
            probe.seconds += [seconds / rounds] * rounds
            before, units = np.sum(self._recent, axis=0)
            cost = float(probe.mean / (units / before))
            hopeless = len(probe.seconds) > 2 and cost > HOPELESS * costs.of(self._leader(load))
            if probe.left <= 0 or hopeless:
                costs.add(number, cost)
                self._probe = None
        elif number in costs.samples:
            self._recent.append((rounds, seconds / costs.of(number)))

    def note_acceptance(
        self,
        choice: Choice,
        drafted: bool,
        rounds: int,
        rows: int,
        ranks: Int[np.ndarray, " A"],
        chances: Float[np.ndarray, " A"],
    ) -> None:
        """Take the rank and the chance of each node that these rows accepted in these rounds."""
        nodes = choice.plan.shape.nodes
        self.measured.acceptance[drafted].note(nodes, choice.price, rounds, rows, ranks, chances)

    def usual(self, rows: int) -> Choice:
        """Return the one choice for a batch that cannot change it."""
        load = self.load(rows, rows, 1)
        known = self.measured.under(load).leader is not None and not self.keeps_one_shape(True)
        return self._choices[self._leader(load)] if known else self.guided(rows, rows)

    def guided(self, size: int, busy: int, seeded: bool = False) -> Choice:
        """Forced text is accepted with any drafter, so what was measured does not count.

        Nor does the length, so that a warm-up can list every plan that this returns.
        """
        load = self.load(size, busy, 1)
        if self.keeps_one_shape(seeded):
            return self._choices[-1]
        choice = self._choices[self._first(load) if load.rows <= self._guess.free_tokens else 0]
        if choice.plan.prunes and choice.plan != self.plans[-1]:  # It has no room for forced text.
            return Choice(self.plans[-1], PRICES[0])
        return choice

    def widened(self, plan: Plan, rows: int) -> Plan:
        """Return the plan for a round in which a grammar may force text."""
        nodes = plan.shape.nodes + FORCED_SLOTS
        depth = plan.shape.depth + FORCED_SLOTS
        free = len(self.plans) > 1 and rows * (nodes + 1) <= self._guess.free_tokens
        if not (plan.shape.branches and (plan.prunes or free)):
            return plan
        return replace(plan, shape=Shape(nodes, depth, plan.shape.width))

    def predicting(self, size: int, busy: int) -> Choice:
        """Return the choice for a round in which some row follows a prediction."""
        if self.plans[-1].verification != "coupled":
            return self._choices[-1]
        plan, price = self._choices[self._first(self.load(size, busy, 1))]
        fitting = 2 * self._guess.free_tokens // size - 1
        longest = PREDICTED_SLOTS if self._guess.skips_padding else min(PREDICTED_SLOTS, fitting)
        depth = max(longest, plan.shape.depth, 3)
        shape = replace(plan.shape, nodes=max(depth, plan.shape.nodes), depth=depth)
        return Choice(replace(plan, shape=shape, grown=plan.shape, defers=False), price)

    def plans_for(self, size: int) -> list[Plan]:
        """Return the plans that a warm-up compiles: the smallest, and those nearest to the best."""
        load = self.load(size, size, 1)
        best = self.plans.index(self._choices[self._best_draft(load) or self._first(load)].plan)
        drafts = sorted(self.plans[1:], key=lambda x: abs(self.plans.index(x) - best))
        kept = drafts[: self._limits.draft_shapes[size]]
        kept += self.plans[-1:] * self.keeps_one_shape(seeded=True)
        return [x for x in self.plans if x in (self.plans[0], *kept)]

    def close(self, compiled: Iterable[tuple[Plan, int]]) -> None:
        """From now on, choose only among these programs and those that have run already."""
        self._compiled.update(compiled)
        self._closed = True

    def _offered(self, load: Load) -> list[int]:
        return [
            number
            for number, (plan, _) in enumerate(self._choices)
            if (not self._closed or (plan, load.size) in self._compiled)
            and (not number or load.drafted or self._copies)
        ]

    def _first(self, load: Load) -> int:
        """Guess the largest draft that costs little, or else the smallest."""
        guess = self._guess
        most = min(guess.free_tokens / load.rows - 1, guess.most_nodes)
        sizes = [x.usual_nodes for x in self._choices]
        largest = max((x for x in sizes if x <= most), default=0)
        return sizes.index(largest) if largest else min(1, len(sizes) - 1)

    def _tokens(self, load: Load, number: int) -> float:
        plan, price = self._choices[number]
        return self.measured.acceptance[load.drafted].tokens(plan.shape.nodes, price)

    def _speed(self, load: Load, number: int) -> float:
        return self._tokens(load, number) / self.measured.under(load).of(number)

    def _timed(self, load: Load) -> list[int]:
        return [x for x in self._offered(load) if x in self.measured.under(load).samples]

    def _best_draft(self, load: Load) -> int | None:
        drafts = filter(None, self._timed(load))
        return max(drafts, key=lambda x: self._speed(load, x), default=None)

    def _leader(self, load: Load) -> int:
        costs = self.measured.under(load)
        offered = self._offered(load)
        if not (timed := self._timed(load)):
            return min(offered[1:] or offered, key=lambda x: abs(x - self._first(load)))
        if self.measured.acceptance[load.drafted].rounds < EVIDENCE:
            return self._best_draft(load) or timed[0]

        def standing(number: int) -> float:
            doubt = MARGIN / len(costs.samples[number]) * (number != costs.leader)
            return self._speed(load, number) / (1 + doubt)

        if (best := max(timed, key=standing)) != costs.leader:
            logger.debug("Drafting with %s for %s.", self._choices[best], load)
            costs.leader = best
        return best

    def _rivals(self, load: Load) -> list[int]:
        """Return plain decoding and the drafts around the best; if that loses, the smallest."""
        offered = self._offered(load)
        if (best := self._best_draft(load)) is None:
            return offered[:2]
        place = offered.index(best)
        plan, price = self._choices[best]
        plain = self._speed(load, 0) if 0 in self._timed(load) else 0
        speed = self._speed(load, best)
        padded = plan.prunes and load.rows * (plan.shape.nodes + 1) > self._guess.free_tokens
        smallest = offered[1:2] if speed < plain or padded else []
        above = [x for x in offered[place + 1 :] if self._choices[x].price <= price]
        larger = above[:1] if speed > (1 - MARGIN) * plain else []
        return list(dict.fromkeys([0, offered[place - 1], best, *smallest, *larger]))

    def _unsettled(self, load: Load) -> int | None:
        """Return a choice that must be timed before drafts can be said not to pay."""
        samples = self.measured.under(load).samples
        untimed = [x for x in self._rivals(load) if x not in samples]
        best = self._best_draft(load)
        once = best is not None and len(samples[best]) + len(samples.get(0, ())) < 3
        return untimed[0] if untimed else best if once else None

    def _next_probe(self, load: Load) -> _Probe | None:
        if sum(rounds for rounds, _ in self._recent) < self._probe_rounds(load, self._leader(load)):
            return None
        leader = self._leader(load)
        costs = self.measured.under(load)
        rivals = [x for x in self._rivals(load) if x != leader]
        due = [x for x in rivals if self._is_due(load, costs, leader, x, len(rivals))]
        number = (None if leader else self._unsettled(load)) or next(iter(due), None)
        if number is None:
            return None
        if not leader:  # No draft has been seen for long, so the text may have changed.
            self.measured.acceptance[load.drafted].limit(
                max(2 * EVIDENCE, PROBE_ROUNDS * load.rows)
            )
        return _Probe(number, self._probe_rounds(load, number))

    def _is_due(self, load: Load, costs: Costs, leader: int, number: int, rivals: int) -> bool:
        if (self._choices[number].plan, load.size) not in self._compiled and not (
            costs.rounds * load.rows >= PATIENCE or self._looks_poor(load, leader)
        ):
            return False
        if number not in costs.samples:
            return True
        spent = self._probe_rounds(load, number) * costs.of(number) / costs.of(leader)
        lost = spent * (1 - self._speed(load, number) / self._speed(load, leader))
        wait = lost * rivals / PROBE_LOSS * len(costs.samples[number]) / SAMPLES
        return costs.rounds - costs.sampled_at[number] >= max(wait, LEAST_WAIT)

    def _looks_poor(self, load: Load, number: int) -> bool:
        verifying = load.rows * (self._choices[number].usual_nodes + 1) / self._guess.free_tokens
        cost = 1 + verifying / 2 + USUAL_LEVELS * self._guess.draft_step
        seen = self.measured.acceptance[load.drafted].rounds >= EVIDENCE
        return seen and self._tokens(load, number) < cost

    def _probe_rounds(self, load: Load, number: int) -> int:
        return VARIED_PROBE_ROUNDS if number and load.rows < 4 else PROBE_ROUNDS

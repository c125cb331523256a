"""The choice of a draft, against simulated devices, drafters and time. No clock is read."""

import json
import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pytest

from jspec.decoding.state import Plan
from jspec.drafters.tree import Shape
from jspec.engine.draft_sizer import REST, Choice, DraftSizer, FirstGuess
from jspec.engine.measurements import PRICES, Measurements
from jspec.loading.limits import CPU_CHUNKS, Limits
from jspec.loading.plans import ACCELERATOR_TREES

PLAIN = Plan(Shape.chain(0), "xla", "coupled", defers=True)
TREES = [PLAIN, *(Plan(shape, "xla", "coupled") for shape in ACCELERATOR_TREES)]
PRUNED = [
    PLAIN,
    *(Plan(x, "cpu", "coupled", prunes=True) for x in (Shape.chain(1), Shape(7, 7, 2))),
]
LIMITS = Limits(1024, 32, 100, 100, CPU_CHUNKS, most_rounds=7)


@dataclass
class World:
    """A pass costs the longer of a read and its arithmetic, on a machine whose speed drifts."""

    free_tokens: float = 16
    drafting: float = 0.15
    skill: float = 1.0  # how often a node is accepted, beside its stated chance
    drift: float = 0.25
    padding: float = 0.0  # the cost of a slot for a node, pruned or not

    def chances(self, choice):
        chances = 0.7 / (1 + np.arange(choice.plan.shape.nodes)) ** 1.1
        return chances[chances >= choice.price]

    def cost(self, choice, rows):
        tokens = rows * (1 + len(self.chances(choice)))
        slots = self.padding * rows * choice.plan.shape.nodes
        return max(1, tokens / self.free_tokens) + slots + self.drafting * (choice.plan != PLAIN)

    def speed(self, choice, rows):
        return (1 + self.skill * self.chances(choice).sum()) / self.cost(choice, rows)


def sizer_for(plans, **options):
    pruning = plans[-1].prunes
    guess = FirstGuess(16, 0.05, True, 7) if pruning else FirstGuess(draft_step=0.05)
    return DraftSizer(plans, LIMITS, guess, **{"copies": False} | options)


def simulate(sizer, world, rows=1, rounds=3000, seed=0):
    """Return the speed beside the best choice's, and the rounds of each choice."""
    rng, done, worth, spent, counts = np.random.default_rng(seed), 0, 0.0, 0.0, Counter()
    while done < rounds:
        load = sizer.load(rows, rows, 200)
        load = load._replace(drafted=sizer.uses_weights(load))
        choice, count = sizer.choose(load, rows)
        pace = 0.01 * (1 + world.drift * math.sin(done / 150)) * rng.lognormal(0, 0.04)
        pace *= 3 if rng.random() < 0.01 else 1  # Something else ran.
        sizer.note_time(load, rows, choice, count, count * world.cost(choice, rows) * pace)
        chances = world.chances(choice)
        _, ranks = np.nonzero(rng.random((count * rows, len(chances))) < world.skill * chances)
        if choice.plan != PLAIN:
            sizer.note_acceptance(choice, load.drafted, count, rows, ranks, chances[ranks])
        spent += count * world.cost(choice, rows)
        worth += count * world.cost(choice, rows) * world.speed(choice, rows)
        done += count
        counts[choice if load.drafted else "off"] += count
    every = [Choice(x, y) for x in sizer.plans for y in (PRICES if x.prunes else [0])]
    return worth / spent / max(world.speed(x, rows) for x in every), counts


@pytest.mark.parametrize("plans", [TREES, PRUNED])
@pytest.mark.parametrize("rows", [1, 8, 32])
@pytest.mark.parametrize("free_tokens", [3, 16, 300])
def test_400_rounds_find_a_good_choice_on_a_device_unlike_the_guess(plans, rows, free_tokens):
    for seed in range(3):
        simulate(sizer := sizer_for(plans), World(free_tokens), rows, rounds=400, seed=seed)
        assert simulate(sizer, World(free_tokens), rows, seed=seed + 3)[0] > 0.95


@pytest.mark.parametrize("plans", [TREES, PRUNED])
@pytest.mark.parametrize(
    ("world", "rows"), [(World(skill=0), 1), (World(drafting=2.5), 1), (World(), 32)]
)
def test_a_drafter_that_does_not_pay_is_switched_off_and_costs_little(plans, world, rows):
    share, counts = simulate(sizer := sizer_for(plans), world, rows, rounds=3 * REST)
    assert share > 0.98
    assert counts["off"] > 0.95 * counts.total()
    assert (sizer.verdict.rows, sizer.verdict.tokens < 1.1 * sizer.verdict.cost) == (rows, True)


@pytest.mark.parametrize(("rows", "nodes"), [(1, 7), (4, 1), (8, 1)])
def test_a_batch_in_which_padding_is_dear_drafts_one_token(rows, nodes):
    share, counts = simulate(sizer_for(PRUNED), World(padding=0.03), rows)
    assert (share > 0.97, counts.most_common(1)[0][0].plan.shape.nodes) == (True, nodes)


def test_a_batch_under_a_grammar_keeps_room_for_forced_text():
    sizer = sizer_for(PRUNED)
    assert sizer.widened(sizer.guided(8, 8).plan, 8).shape.nodes == 17


def test_drafting_stops_when_acceptance_falls_and_returns_with_it():
    sizer = sizer_for(PRUNED)
    runs = [simulate(sizer, World(skill=x), rounds=3 * REST)[1] for x in (1, 0, 1)]
    assert [x.most_common(1)[0][0] == "off" for x in runs] == [False, True, False]


def test_a_drafter_that_is_off_in_a_full_batch_still_serves_one_request():
    sizer = sizer_for(PRUNED)
    assert simulate(sizer, World(), 32)[1].most_common(1)[0][0] == "off"
    share, counts = simulate(sizer, World(), 1)
    assert (share > 0.97, counts["off"]) == (True, 0)


def test_a_later_run_starts_from_what_was_measured():
    simulate(first := sizer_for(PRUNED), World(), 32, rounds=300)
    kept = Measurements.from_json(json.loads(json.dumps(first.measured.as_json())))
    assert simulate(sizer_for(PRUNED, measured=kept), World(), 32, 300)[1].keys() == {"off"}
    assert simulate(sizer_for(PRUNED), World(), 32, 300)[1].keys() != {"off"}


def test_a_short_run_with_a_good_drafter_needs_one_program():
    _, counts = simulate(sizer_for(PRUNED), World(), rounds=100)
    assert {choice.plan for choice in counts} == {PRUNED[-1]}


def test_after_a_warm_up_only_its_programs_are_chosen():
    sizer = sizer_for(TREES)
    compiled = sizer.plans_for(32)
    sizer.close((plan, 32) for plan in compiled)
    counts = simulate(sizer, World(free_tokens=3000), 32)[1]
    assert ({choice.plan for choice in counts}, len(compiled)) == (set(compiled), 2)


@pytest.mark.parametrize("rows", [1, 8, 32])
def test_a_seeded_chain_keeps_its_length_and_is_warmed_up(rows):
    plans = [replace(PLAIN, shape=Shape.chain(x), verification="block") for x in (0, 3, 15)]
    sizer = sizer_for(plans)
    sizer.measured.under(load := sizer.load(rows, rows, 200)).add(0, 1.0)
    assert [sizer.choose(load, rows, x)[0].plan for x in (False, True)] == [plans[0], plans[2]]
    assert plans[2] in sizer.plans_for(rows)


def test_the_device_runs_alone_for_a_tenth_of_a_second():
    sizer = sizer_for(PRUNED[-1:])
    choice, first = sizer.choose(load := sizer.load(1, 1, 1), 1)
    for seconds in (9.0, 0.0099):  # The first call is slow.
        sizer.note_time(load, 1, choice, 1, seconds)
    assert (first, sizer.choose(load, 1)[1]) == (1, 10)

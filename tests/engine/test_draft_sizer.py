"""The choice of a draft's size, against simulated devices and drafters. No clock is read."""

from collections import Counter
from types import SimpleNamespace

import jax
import pytest

from jspec.decoding.state import Plan
from jspec.drafters.tree import Shape
from jspec.engine.draft_sizer import DraftSizer
from jspec.engine.measurements import Costs
from jspec.loading.plans import CPU_TREES, choose_plans

PLANS = [Plan(shape, "xla", "coupled") for shape in (Shape.chain(0), *CPU_TREES)]
EXPECTED = Costs(memory_bound_tokens=32, draft_step=0.05, cached_token=2e-4, group=3)


def simulate(sizer, acceptance, device=EXPECTED, rows=1, length=200, rounds=2000):
    """Return the speed over plain decoding, and the commonest size."""
    tokens, seconds, sizes = 0.0, 0.0, Counter()
    for _ in range(rounds):
        plan = sizer.choose(rows, length)
        accepted, cost = (
            acceptance * plan.shape.nodes / (plan.shape.nodes + 3),
            device.of_round(plan, rows, length),
        )
        sizer.note_time(plan, rows, length, 1, cost)
        sizer.note_acceptance(plan, 1, accepted)
        tokens, seconds = tokens + 1 + accepted, seconds + cost
        sizes[plan.shape.nodes] += 1
    return tokens / seconds * device.of_round(PLANS[0], rows, length), sizes.most_common(1)[0][0]


@pytest.mark.parametrize(("length", "smallest"), [(100, 0), (200, 1)])
def test_a_larger_batch_gets_a_smaller_draft(length, smallest):
    """A longer context costs more to read, and one draft shares that cost, so it still pays."""
    batches = (1, 4, 16, 256)
    sizes = [simulate(DraftSizer(PLANS, EXPECTED), 2.0, rows=x, length=length)[1] for x in batches]
    assert sizes == sorted(sizes, reverse=True)
    assert (sizes[0] > 2, sizes[-1]) == (True, smallest)


@pytest.mark.parametrize("rows", [1, 8, 32])
@pytest.mark.parametrize("length", [200, 4096])
def test_a_useless_drafter_costs_little(rows, length):
    speed, size = simulate(DraftSizer(PLANS, EXPECTED), 0.0, rows=rows, length=length)
    assert (speed > 0.95, size) == (True, 0)


def test_drafting_stops_when_acceptance_falls_and_returns_with_it():
    sizer = DraftSizer(PLANS, EXPECTED)
    before, during, after = (simulate(sizer, acceptance)[1] for acceptance in (2.0, 0.0, 2.0))
    assert (during, after) == (0, before)


def test_timings_overrule_a_wrong_expectation():
    sizer, slow = (
        DraftSizer(PLANS, EXPECTED),
        EXPECTED._replace(memory_bound_tokens=2, draft_step=0.5),
    )
    sizer.calibrate(1, 1, {plan: slow.of_round(plan, 1, 1) for plan in PLANS})
    assert simulate(sizer, 2.0, slow, rounds=500)[1] == 0


def test_a_machine_that_slows_down_keeps_its_draft():
    sizer = DraftSizer(PLANS, EXPECTED)
    sizer.calibrate(1, 1, {plan: EXPECTED.of_round(plan, 1, 1) for plan in PLANS})
    before = sizer.choose(1, 200)
    for _ in range(10):
        sizer.note_time(before, 1, 200, 1, 2 * EXPECTED.of_round(before, 1, 200))
    assert sizer.choose(1, 200) == before


def test_a_seeded_chain_keeps_its_length():
    sizer = DraftSizer([Plan(Shape.chain(length), "xla", "block") for length in (0, 2)], EXPECTED)
    simulate(sizer, 0.0)
    assert [sizer.choose(256, 200, seeded).shape.nodes for seeded in (False, True)] == [0, 2]


@pytest.mark.parametrize("rule", ["block", "token", "coupled"])
@pytest.mark.parametrize("rows", [1, 8, 256])
def test_a_seeded_request_takes_a_plan_that_warm_up_compiles(monkeypatch, rule, rows):
    monkeypatch.setattr(jax, "devices", lambda: [SimpleNamespace(platform="gpu")])
    sizer = DraftSizer(choose_plans(None, rule, "gpu", most_drafts=15), EXPECTED, {rows: 1})
    assert sizer.choose(rows, 200, seeded=True) in sizer.plans_for(rows)


PRUNING = [
    Plan(Shape.chain(0), "cpu", "coupled"),
    Plan(Shape(7, 7, 2), "cpu", "coupled", prunes=True),
]
CPP_COSTS = Costs(memory_bound_tokens=6, draft_step=0.05, cached_token=1e-4, group=3, tile_rows=5)


def test_a_node_is_cheap_while_its_arithmetic_hides_behind_the_read():
    sizer = DraftSizer(PRUNING, CPP_COSTS)
    alone, batched = (sizer.node_costs(PRUNING[1], rows, 200) for rows in (1, 8))
    assert 0 < max(alone[:4]) < 0.1 < 0.2 < alone[4] < batched[0]
    assert sizer.node_costs(PRUNING[0], 1, 200) is None


def test_on_the_cpu_kernels_padding_costs_nothing():
    sizer = DraftSizer(PRUNING, CPP_COSTS)
    assert [sizer.choose(32, 200, busy=busy).shape.nodes for busy in (1, 32)] == [7, 0]
    for _ in range(2):
        sizer.note_time(PRUNING[0], 32, 1, 1, 0.0099, busy=1)
    assert [sizer.rounds_per_call(PRUNING[0], 32, 1, busy) for busy in (1, 32)] == [10, 1]


def avx512_sizer(monkeypatch, memory_bound_tokens=19, sizes=(1, 8, 32)):
    """The default costs are those that a Zen 5 gave for SmolLM2-135M."""
    monkeypatch.setattr("jspec.loading.plans.library", SimpleNamespace(tile_rows=8))
    costs = Costs(memory_bound_tokens, draft_step=0.058, cached_token=8.6e-5, group=3, tile_rows=8)
    return DraftSizer(choose_plans(None, "auto", "cpu"), costs, dict.fromkeys(sizes, 1))


def test_a_full_batch_drafts_one_token_where_a_tree_costs_too_much(monkeypatch):
    sizer = avx512_sizer(monkeypatch)
    assert [sizer.choose(8, 150, busy=busy).shape.nodes for busy in (2, 8)] == [7, 1]
    assert sizer.choose_guided(8, False, 8).shape.nodes == 7


def test_the_single_draft_adds_one_program(monkeypatch):
    sizer = avx512_sizer(monkeypatch)
    sizes = [[x.shape.nodes for x in sizer.plans_for(rows)] for rows in (1, 8, 32)]
    assert sizes == [[0, 7], [0, 1, 7], [0, 7]]


@pytest.mark.parametrize(("memory_bound_tokens", "rows"), [(8, 4), (14, 8), (19, 8)])
def test_the_single_draft_goes_to_the_size_that_gains_most(monkeypatch, memory_bound_tokens, rows):
    """With 14 free tokens, a batch of 4 would gain about 1% from it, and one of 8 over 10%."""
    sizer = avx512_sizer(monkeypatch, memory_bound_tokens, sizes=(1, 4, 8))
    assert [x for x in (1, 4, 8) if len(sizer.plans_for(x)) == 3] == [rows]


def test_the_functional_api_gets_the_single_draft_at_any_size_that_it_suits(monkeypatch):
    sizer = avx512_sizer(monkeypatch)
    assert [sizer.usual(rows, 1).shape.nodes for rows in (1, 7, 8)] == [7, 1, 1]

"""The scheduler beside a model of the device, which notes what every entry was computed from.

Tokens cannot show a wrong entry of the drafter's, since it only lowers acceptance. This can.
"""

import random
from collections import Counter
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from jspec.decoding.state import Plan
from jspec.drafters.growth import lookahead
from jspec.drafters.tree import Shape
from jspec.engine.draft_sizer import Choice
from jspec.engine.scheduler import Scheduler
from jspec.engine.work import Owner, Submission
from jspec.loading.limits import CPU_CHUNKS, Limits
from jspec.ops.attention import PAGE_SIZE

LENGTH = 400
PLANS = [Plan(Shape.chain(0), "xla", defers=True), Plan(Shape(7, 7, 4), "xla")]
VERIFIER, DRAFTER = 1, 2  # An entry at `t` depends on the tokens before `t` plus this.


class Device:
    def __init__(self):
        self.entries = {}

    def place(self, model, row, index):
        return model, row.shard, row.pages[index // PAGE_SIZE], index % PAGE_SIZE

    def write(self, model, row, start, end, scratch=0):
        for index in range(start, min(end + scratch, LENGTH)):
            source = hash(tuple(row.tokens[: index + model])) if index < end else None
            self.entries[self.place(model, row, index)] = source

    def check(self, model, row, end):
        for index in {*range(0, end, 5), *range(PAGE_SIZE - 1, end, PAGE_SIZE)}:
            assert self.entries[self.place(model, row, index)] == hash(
                tuple(row.tokens[: index + model])
            )


def new_job(prompt, limit, owner):
    return Submission(prompt, limit, 2, {"prompt_logprobs": False}, owner=owner)


def run_rounds(device, rounds, rng):
    """Return each row with its new tokens and backlog."""
    for row in rounds.rows:
        old, shape = len(row.tokens), rounds.plan.shape
        seen = old - 1 - row.backlog
        device.check(VERIFIER, row, old - 1)
        device.check(DRAFTER, row, seen * row.drafted)
        assert rounds.plan.defers or rounds.catch_up or not (row.backlog and row.drafted)
        count = min(rng.randint(1, min(rounds.most * (shape.depth + 1), 64)), row.job.limit - old)
        new = [rng.randrange(2) for _ in range(count)]
        after = SimpleNamespace(shard=row.shard, pages=row.pages, tokens=row.tokens + new)
        end, scratch = old + count - 1, max(lookahead(shape) - shape.depth - 1, 0)
        device.write(VERIFIER, after, old - 1, end, scratch)
        if row.drafted and not rounds.plan.defers:
            device.write(DRAFTER, after, seen, end, scratch)
        yield row, new, end - seen if rounds.plan.defers and row.drafted else 0


def test_every_row_reads_only_entries_of_its_own_text():
    seen = Counter()

    @settings(max_examples=40, derandomize=True, database=None, deadline=None)
    @given(seed=st.integers(), shards=st.integers(1, 2), pages=st.sampled_from([26, 40, 90]))
    def simulate(seed, shards, pages):
        rng, device, texts = random.Random(seed), Device(), [[0] * 300]
        sizer = SimpleNamespace(
            plans=PLANS,
            load=lambda *_: None,
            choose=lambda *_: (Choice(rng.choices(PLANS, [3, 1])[0]), rng.choice([1, 1, 30])),
            widened=lambda plan, _: plan,
            predicting=lambda *_: Choice(PLANS[1]),
            keeps_one_shape=lambda _: False,
            uses_weights=lambda _: step % 20 < 15,
        )
        scheduler = Scheduler(Limits(LENGTH, 3, pages, pages, CPU_CHUNKS, shards), sizer, True)
        for step in range(10_000):
            if (
                step < 60 and rng.random() < 0.4
            ):  # It goes on from some text, even an unfinished one.
                text = rng.choice(texts[-4:])
                prompt = [*text[: rng.choice([350, rng.randrange(350)])], rng.randrange(2)]
                limit = min(len(prompt) + rng.randint(1, 150), LENGTH)
                scheduler.add([new_job(prompt, limit, Owner(rng.randrange(2), rng.randrange(2)))])
            if scheduler.running and rng.random() < 0.05:
                rng.choice(scheduler.running).job.over = True
            scheduler.drop_ended()
            if step >= 60 and not scheduler.busy:
                break
            before, work = set(scheduler.running), scheduler.schedule()
            seen["paused"] += len(before - set(scheduler.running))
            texts += [row.tokens for row in work.admitted]
            for row, start, end in work.spans:
                seen["drafted", row.drafted] += 1
                for model in (VERIFIER, DRAFTER)[: 1 + row.drafted]:
                    device.check(model, row, start)
                    device.write(model, row, start, end)
                seen["reused", row.shard] += bool(row.cached_tokens)
            for row, new, backlog in (
                list(run_rounds(device, work.rounds, rng)) if work.rounds else ()
            ):
                scheduler.advance(row, new, backlog)
                row.job.over = len(row.tokens) == row.job.limit
        assert not scheduler.busy
        assert all(sorted(pool.free) == list(range(1, pages)) for pool in scheduler.pools)

    simulate()
    assert min(seen[x] for x in ("paused", ("reused", 0), ("reused", 1))) > 10, seen
    assert min(seen["drafted", x] for x in (False, True)) > 10, seen

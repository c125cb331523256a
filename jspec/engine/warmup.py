"""Running every program that an engine can call, so that no request waits for the compiler."""

from itertools import chain, product

import numpy as np

from jspec.decoding.visual import Images
from jspec.engine import packing
from jspec.engine.draft_sizer import DraftSizer
from jspec.engine.guidance import guided_calls, launch_guided
from jspec.engine.runner import Runner
from jspec.engine.work import Rounds, Row, Span, Submission
from jspec.layers.vision import Tower
from jspec.loading.compilation import announcing_compilation

TURNS = 5  # that each round is timed for, after its slow first call


@announcing_compilation("every program that requests can need")
def warm_up(
    runner: Runner, sizer: DraftSizer, tower: Tower | None, job: Submission, grammars: bool
) -> None:
    """No request may be running, and no page may hold a prefix. `job` has a prompt of one token."""
    limits = runner.limits
    row = Row(job, list(job.prompt), pages=[1])
    span = Span(row, 0, 0)
    images: list[dict[Row, Images]] = [{}]
    if tower is not None:
        runner.encode_image(tower.blank())
        images.append({row: Images((), {})})
    prefills = list(product(limits.chunks, images))
    rounds = {
        size: [Rounds([row], size, plan, 1) for plan in sizer.plans_for(size)]
        for size in limits.batch_sizes
    }
    runner.admit(row)
    guided = [x for size in limits.batch_sizes for x in _guided(sizer, row, size) if grammars]
    calls = [runner.rounds_call(one) for one in chain(*rounds.values())]
    calls += [call for one in guided for call in guided_calls(runner, one)]
    for shape, shown in prefills:
        calls += [
            runner.prefill_call(x, shape, shown) for x in packing.chunks([span], shape, limits)
        ]
    runner.compile(calls)
    for shape, shown in prefills:
        runner.prefill([span], shape, shown)
    for one in guided:
        runner.admit(row)
        launch_guided(runner, one)
        runner.wait()

    def timed(one: Rounds) -> float:
        runner.admit(row)
        runner.decode(one)
        seconds = runner.wait()[-1].seconds
        sizer.note_time(one.plan, one.size, 1, 1, seconds, busy=1)
        return seconds

    for size, each in rounds.items():
        _first, *turns = ([timed(one) for one in each] for _ in range(1 + TURNS))
        seconds = np.median(turns, axis=0)
        sizer.calibrate(size, 1, {x.plan: taken for x, taken in zip(each, seconds, strict=True)})


def _guided(sizer: DraftSizer, row: Row, size: int) -> list[Rounds]:
    """Return a round for each plan that a batch with a grammar can take."""
    cases = product((False, True), range(1, size + 1))
    plans = dict.fromkeys(sizer.choose_guided(size, seeded, busy) for seeded, busy in cases)
    return [Rounds([row], size, sizer.widened(x, size), 1, unguided_nodes=0) for x in plans]

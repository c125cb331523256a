"""Running every program that an engine can call, so that no request waits for the compiler."""

from itertools import product

from jspec.decoding.visual import Images
from jspec.engine import packing
from jspec.engine.cache_memory import CacheMemory
from jspec.engine.draft_sizer import DraftSizer
from jspec.engine.guidance import guided_calls, launch_guided
from jspec.engine.runner import Runner
from jspec.engine.work import Rounds, Row, Span, Submission
from jspec.layers.vision import Tower
from jspec.loading.compilation import announcing_compilation
from jspec.loading.limits import Limits


@announcing_compilation("every program that requests can need")
def warm_up(
    runner: Runner,
    memory: CacheMemory,
    sizer: DraftSizer,
    tower: Tower | None,
    job: Submission,
    grammars: bool,
    predictions: bool,
) -> None:
    """No request may be running. `job` has a prompt of one token."""
    limits = runner.limits
    row = Row(job, list(job.prompt), pages=[1])
    span = Span(row, 0, 0)
    images: list[dict[Row, Images]] = [{}]
    if tower is not None:
        runner.encode_image(tower.blank())
        images.append({row: Images((), {})})
    prefills = list(product(limits.chunks, images))
    rounds = [Rounds([row], x, plan, 1) for x in limits.batch_sizes for plan in sizer.plans_for(x)]
    predicting: list[Rounds] = []
    guided: list[Rounds] = []
    for size in limits.batch_sizes:
        predicted = _predicting(sizer, row, size, limits) if predictions else []
        predicting += predicted
        if grammars:
            guided += _guided(sizer, row, size, limits)
            if not sizer.guided(size, size).plan.shape.nodes:  # A prediction then lends its plan.
                guided += [x._replace(predicts=False, unguided_nodes=0) for x in predicted]
    calls = [runner.rounds_call(one) for one in (*rounds, *predicting)]
    calls += [call for one in guided for call in guided_calls(runner, one)]
    for shape, shown in prefills:
        calls += [
            runner.prefill_call(x, shape, shown) for x in packing.chunks([span], shape, limits)
        ]
    runner.read_ahead(calls, memory.most_pages)
    memory.take_all()
    runner.admit(row)
    runner.compile(calls)
    for shape, shown in prefills:
        runner.prefill([span], shape, shown)
    for one in guided:
        runner.admit(row)
        launch_guided(runner, one)
        runner.wait()
    for one in (*rounds, *predicting):
        runner.admit(row)
        runner.decode(one)
        runner.wait()
    sizer.close({(x.plan, x.size) for x in rounds})


def _predicting(sizer: DraftSizer, row: Row, size: int, limits: Limits) -> list[Rounds]:
    plans = dict.fromkeys(sizer.predicting(size, x).plan for x in limits.rows_served(size))
    return [Rounds([row], size, x, 1, predicts=True) for x in plans if x.shape.nodes]


def _guided(sizer: DraftSizer, row: Row, size: int, limits: Limits) -> list[Rounds]:
    """Return a round for each plan that a batch with a grammar can take."""
    cases = product((False, True), limits.rows_served(size))
    plans = dict.fromkeys(sizer.guided(size, busy, seeded).plan for seeded, busy in cases)
    return [Rounds([row], size, sizer.widened(x, size), 1, unguided_nodes=0) for x in plans]

"""Running every program that an engine can call, so that no request waits for the compiler."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain, product

import jax
import numpy as np

from jspec.api.params import SamplingParams
from jspec.decoding.state import Models
from jspec.decoding.visual import Images
from jspec.engine.draft_sizer import Pacer
from jspec.engine.runner import Runner
from jspec.engine.work import Rounds, Row, Span
from jspec.loading.compilation import announcing_compilation
from jspec.loading.limits import Limits
from jspec.ops.meshes import use_mesh

TURNS = 5  # that each round is timed for, after its slow first call


@announcing_compilation("every program that requests can need")
def warm_up(
    runner: Runner,
    pacer: Pacer,
    limits: Limits,
    models: Models,
    new_row: Callable[[SamplingParams], Row],
    grammars: bool,
) -> None:
    """No request may be running, and no page may hold a prefix."""
    key = jax.random.wrap_key_data(jax.device_put(np.zeros(2, np.uint32)), impl="threefry2x32")
    params, verifier = SamplingParams(temperature=0, seed=key), models.verifier
    rows = [row := new_row(params)]
    if (tower := verifier.vision) is not None:
        with use_mesh(verifier.mesh), verifier.kernels.outside_shard_map().in_use():
            tower.encode(tower.blank())
        rows.append(replace(row, images=Images(tower, ())))
    prefills = [(Span(own, 0, 0), shape) for own, shape in product(rows, limits.chunks)]
    rounds = {
        size: [Rounds([row], size, plan, 1) for plan in pacer.plans_for(size)]
        for size in limits.batch_sizes
    }
    runner.admit(row)
    guided = [x for size in limits.batch_sizes for x in _guided(pacer, row, size) if grammars]
    runner.compile(prefills, [*chain(*rounds.values(), guided)])
    for span, shape in prefills:
        runner.prefill([span], shape)
    for one in guided:
        runner.admit(row)
        runner.decode(one)
        runner.wait()

    def timed(one: Rounds) -> float:
        runner.admit(row)
        runner.decode(one)
        seconds = runner.wait()[-1].seconds
        pacer.note_time(one.plan, one.size, 1, 1, seconds, busy=1)
        return seconds

    for size, each in rounds.items():
        _first, *turns = ([timed(one) for one in each] for _ in range(1 + TURNS))
        seconds = np.median(turns, axis=0)
        pacer.calibrate(size, 1, {x.plan: own for x, own in zip(each, seconds, strict=True)})


def _guided(pacer: Pacer, row: Row, size: int) -> list[Rounds]:
    """Return a round for each plan that a batch with a grammar can take."""
    cases = product((False, True), range(1, size + 1))
    plans = dict.fromkeys(pacer.choose_guided(size, seeded, busy) for seeded, busy in cases)
    return [Rounds([row], size, pacer.widened(x, size), 1, unguided_nodes=0) for x in plans]

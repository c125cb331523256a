"""Running every program that an engine can call, so that no request waits for the compiler."""

import math
from collections.abc import Callable
from itertools import product

import jax
import numpy as np
from tqdm.auto import tqdm

from jspec.checkpoints.tensors import BAR
from jspec.decoding.state import Models, Plan
from jspec.decoding.visual import Images
from jspec.engine.compilation import announcing_compilation
from jspec.engine.limits import Limits
from jspec.engine.pacer import Pacer
from jspec.engine.params import SamplingParams
from jspec.engine.runner import Runner
from jspec.engine.work import Rounds, Row, Span
from jspec.models.meshes import use_mesh

TURNS = 5  # that each round is timed for


@announcing_compilation("every program that requests can need")
def warm_up(
    runner: Runner,
    pacer: Pacer,
    limits: Limits,
    models: Models,
    new_row: Callable[[SamplingParams], Row],
) -> None:
    """No request may be running, and no page may hold a prefix."""
    key = jax.random.wrap_key_data(jax.device_put(np.zeros(2, np.uint32)), impl="threefry2x32")
    row, verifier = new_row(SamplingParams(temperature=0, seed=key)), models.verifier
    row.pages, images = [1], list[Images | None]([None])
    if (tower := verifier.vision) is not None:
        patches = np.zeros((tower.config.merge**2, math.prod(tower.config.patch_shape)), np.float32)
        with use_mesh(verifier.mesh), verifier.kernels.in_use():
            tower.encode(patches, 1, 1)
        images.append(Images(tower, ()))
    runner.admit(row)
    for shape, row.images in product(limits.chunks, images):
        runner.prefill([Span(row, 0, 0)], shape)

    def timed(plan: Plan, size: int) -> float:
        runner.admit(row)
        runner.decode(Rounds([row], size, plan, 1))
        seconds = runner.wait()[-1].seconds
        pacer.note_time(plan, size, 1, 1, seconds)
        return seconds

    shapes = [(plan, size) for size in limits.batch_sizes for plan in pacer.plans_for(size)]
    for plan, size in tqdm(shapes, "Warming up", **BAR):
        timed(plan, size)
    for size in limits.batch_sizes:
        plans = pacer.plans_for(size)
        turns = [[timed(plan, size) for plan in plans] for _ in range(TURNS)]
        pacer.calibrate(size, 1, dict(zip(plans, np.median(turns, axis=0), strict=True)))

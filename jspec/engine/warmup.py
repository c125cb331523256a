"""Running every program that a scheduler can call, so that no request waits for the compiler."""

import jax
import numpy as np
from tqdm.auto import tqdm

from jspec.checkpoints.tensors import BAR
from jspec.decoding.batch import LONG_CHUNK, SHORT_CHUNK
from jspec.decoding.keys import request_seed
from jspec.decoding.prefill import Visual
from jspec.decoding.settings import Settings
from jspec.decoding.state import Plan
from jspec.engine.compilation import Stopwatch, announcing_compilation
from jspec.engine.scheduler import Scheduler
from jspec.meshes import agreed
from jspec.models.decoder import Decoder

TURNS = 5  # that each round is timed for


@announcing_compilation("every program that requests can need")
def warm_up(scheduler: Scheduler, verifier: Decoder) -> None:
    batch, pacer, config = scheduler.batch, scheduler.pacer, verifier.config
    seed = request_seed(jax.random.key(0))
    settings = Settings.of_row(config.vocab_size, seed=seed, limit=batch.capacity, temperature=0)
    batch.admit(0, [0], settings)
    for size in (SHORT_CHUNK, LONG_CHUNK):
        batch.run_chunk(0, size, None)
        if verifier.vision is not None:
            embeddings = np.zeros((1, size, config.hidden_size), np.float32)
            positions = np.zeros((1, size + 1, 3), np.int32)
            batch.run_chunk(0, size, Visual(embeddings, np.zeros((1, size), bool), positions))
    sizes = sorted({scheduler.rows_for(count + 1) for count in range(batch.slots)})
    if len(sizes) > 1:
        batch.move(0, 0)

    def timed(plan: Plan, rows: int) -> float:
        batch.admit(0, [0], settings)
        with (watch := Stopwatch()).running():
            _, rounds = batch.advance(plan, 1, [0], rows)
        batch.catch_up()
        seconds = float(agreed(np.array(watch.seconds, np.float32), verifier.mesh))
        pacer.note_time(plan, rows, 1, rounds, seconds)
        return seconds

    shapes = [(plan, rows) for rows in sizes for plan in pacer.plans_for(rows)]
    for plan, rows in tqdm(shapes, "Warming up", **BAR):
        timed(plan, rows)
    for rows in sizes:
        plans = pacer.plans_for(rows)
        turns = [[timed(plan, rows) for plan in plans] for _ in range(TURNS)]
        pacer.calibrate(rows, 1, dict(zip(plans, np.median(turns, axis=0), strict=True)))

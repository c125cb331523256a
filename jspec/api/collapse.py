"""Noticing when a drafter stops helping. Its faults never show in the text."""

import warnings

from jspec.api.job import Job
from jspec.api.outputs import Chunk
from jspec.loading.head_trials import FLOOR

ROUNDS = 100  # judged together
LOW_ACCEPTANCE = "The drafter's first token was accepted"


class CollapseWatch:
    """Warns at most once."""

    def __init__(self, watching: bool):
        self._watching = watching
        self._rounds = self._accepted = 0

    def note(self, job: Job, chunk: Chunk) -> None:
        if self._watching and job.drafter_gave_nan:
            self._watching = False
            warnings.warn(
                "The drafter's logits hold NaN, so it proposes nothing of use. The output is still "
                'exact, but slower than without it. Check its weights, or try dtype="float32".',
                stacklevel=2,
            )
        if (stats := chunk.stats) is None:
            return
        self._rounds += stats.num_drafts
        self._accepted += sum(stats.num_accepted_by_position[:1])
        if not self._watching or self._rounds < ROUNDS:
            return
        rounds = self._rounds
        share = self._accepted / self._rounds
        self._rounds = self._accepted = 0
        if share < FLOOR:
            self._watching = False
            warnings.warn(
                f"{LOW_ACCEPTANCE} in only {share:.0%} of the last {rounds} "
                "rounds. The output is still exact, but drafting is likely to slow it down. Run "
                "`jspec doctor` with --model and --drafter to check how the drafter is wired.",
                stacklevel=2,
            )

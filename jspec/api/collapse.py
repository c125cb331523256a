"""Noticing when a drafter stops helping. Its faults never show in the text."""

import warnings

from jspec.api.job import Job
from jspec.api.outputs import Chunk
from jspec.engine.draft_sizer import DraftSizer, Verdict
from jspec.loading.drafter_choice import Chosen
from jspec.loading.head_trials import FLOOR

ROUNDS = 100  # judged together
LOW_ACCEPTANCE = "The drafter's first token was accepted"
UNUSED = "The drafter is switched off"
DOCTOR = "Run `jspec doctor` with --model and --drafter to check how the drafter is wired."


class CollapseWatch:
    """Warns at most once."""

    def __init__(self, chosen: Chosen, sizer: DraftSizer):
        self._watching = chosen.named or chosen.checkpoint is not None
        self._chosen = chosen
        self._sizer = sizer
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
        if self._watching and self._chosen.named and (verdict := self._sizer.verdict):
            self._watching = False
            warnings.warn(_why_unused(verdict, self._chosen), stacklevel=2)
        self._rounds += stats.num_drafts
        self._accepted += sum(stats.num_accepted_by_position[:1])
        if not (self._watching and self._chosen.checkpoint) or self._rounds < ROUNDS:
            return  # N-grams have no wiring to get wrong.
        rounds = self._rounds
        share = self._accepted / self._rounds
        self._rounds = self._accepted = 0
        if share < FLOOR:
            self._watching = False
            warnings.warn(
                f"{LOW_ACCEPTANCE} in only {share:.0%} of the last {rounds} "
                "rounds. The output is still exact, but drafting is likely to slow it down. "
                + DOCTOR,
                stacklevel=2,
            )


def _why_unused(verdict: Verdict, chosen: Chosen) -> str:
    rows, tokens, cost = verdict
    if chosen.checkpoint and tokens < 1 + FLOOR:
        advice = f"Its drafts are seldom accepted. {DOCTOR}"
    elif rows > 1:
        advice = "Such a batch is bound by arithmetic; drafts pay at a smaller max_num_seqs."
    elif chosen.checkpoint is None:
        advice = 'N-grams return once the text repeats more; "auto" also tries other drafters.'
    elif not chosen.checkpoint.scheme.label:
        advice = 'Its steps take too long; drafter_quantization="int8" or "int4" shortens them.'
    else:
        advice = "Its steps take too long; try a smaller drafter, or a head from `jspec train`."
    return (
        f"{UNUSED} for batches of {rows}: its best round gives {tokens:.2f} tokens a row, and "
        f"takes as long as {cost:.2f} plain steps. {advice}"
    )

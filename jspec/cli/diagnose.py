"""What `jspec doctor` prints about a model and its drafter."""

import json
import shlex
from collections.abc import Sequence

from jspec import Completion, JspecError
from jspec.api.llm_engine import LLMEngine
from jspec.api.outputs import total
from jspec.cli.terminal import printable
from jspec.drafters.formats.layouts import HeadLayout
from jspec.loading.head_trials import FLOOR, Trial
from jspec.tools import diagnosis


def diagnose(engine: LLMEngine) -> None:
    if not engine.plan.shape.nodes:
        raise JspecError("There is no drafting to check; give a drafter, and some draft tokens.")
    checkpoint = engine.setup.chosen.checkpoint
    _show("Loaded", engine.setup.description)
    if engine.setup.suggestion:
        _show("", engine.setup.suggestion)
    if checkpoint is not None:
        _show("Layout", checkpoint.layout.value)
        for index, assumption in enumerate(checkpoint.assumed or ["nothing"]):
            _show("" if index else "Assumed", assumption)
    answers = diagnosis.answer(engine)
    print(f"\nOn {len(answers)} prompts, greedy: {_acceptance(answers)}", flush=True)
    settled = (HeadLayout.MODEL, HeadLayout.MTP, HeadLayout.ASSISTANT)
    if checkpoint is None or checkpoint.layout in settled:
        return  # There is no head's config to doubt.

    print("\nOverlap of the head's distribution with the model's, on those answers:", flush=True)
    best = diagnosis.best_overrides(engine, answers, _show_trial)
    if best is not checkpoint:
        print(f"\nThis helps: {_acceptance(diagnosis.answer(engine, best))}")
        print(f"  --drafter-overrides {shlex.quote(json.dumps(best.overrides))}")
        print(f"  drafter_overrides={best.overrides!r}")
    elif total(x.stats for x in answers).acceptance_by_position[0] < FLOOR:
        print("\nAcceptance is low, and no suspect helps. Was the head trained for this model?")
    else:
        print("\nNo suspect helps: the head seems to be wired as it was trained.")


def _show(label: str, text: str) -> None:
    print(f"{label:<10}{printable(text)}", flush=True)


def _show_trial(trial: Trial) -> None:
    overrides = trial.checkpoint.overrides
    changes = printable(json.dumps(overrides)) if overrides else "as its config says"
    print(f"{trial.overlap.mean():8.3f}  {changes}", flush=True)


def _acceptance(answers: Sequence[Completion]) -> str:
    stats = total(result.stats for result in answers)
    positions = " ".join(f"{share:.2f}" for share in stats.acceptance_by_position)
    return f"mean acceptance length {stats.mean_acceptance_length:.2f} (by position {positions})"

"""Choosing among the drafters of "auto" by timing each, once for a model and a device."""

from collections.abc import Callable, Sequence

from jspec.loading.candidates import Candidate
from jspec.loading.compilation import announce
from jspec.loading.drafter_choice import Chosen
from jspec.loading.notes import Note

# N-grams have learned nothing yet in so short a trial, and they take no memory.
LEAST_GAIN = 1.1

Race = Callable[[Sequence[Chosen]], Sequence[float]]  # returns the tokens a second of each


def fastest(
    ngrams: Chosen,
    candidates: Sequence[Candidate],
    load: Callable[[Candidate], Chosen | None],
    race: Race,
    subject: object,
) -> Chosen:
    """`subject` identifies the model as it runs."""
    if len(candidates) == 1 and candidates[0].certain:
        return load(candidates[0]) or ngrams
    if not candidates:
        return ngrams
    note = Note("drafter", subject, [(x.label, x.version) for x in candidates])
    kept = note.read() or {}
    timed = kept.get("tokens_per_second")
    # One that could not be fetched then may be there now.
    if isinstance(timed, dict) and not any(load(x) for x in candidates if x.label not in timed):
        winner = next((x for x in candidates if x.label == kept.get("fastest")), None)
        return _measured((winner and load(winner)) or ngrams, "at an earlier load")
    loaded = {x.label: chosen for x in candidates if (chosen := load(x))}
    if not loaded:
        return ngrams
    announce("Timing the drafters that fit; this happens once for each model and device.")
    entrants = {"n-grams": ngrams} | loaded
    speeds = dict(zip(entrants, race(list(entrants.values())), strict=True))
    announce(f"Tokens a second: {', '.join(f'{x:.1f} with {k}' for k, x in speeds.items())}.")
    best = max(speeds, key=lambda x: speeds[x] * (1 if x in loaded else LEAST_GAIN))
    note.write({"fastest": best, "tokens_per_second": speeds})
    return _measured(entrants[best], "now")


def _measured(chosen: Chosen, when: str) -> Chosen:
    return chosen._replace(description=f"{chosen.description} (the fastest, as measured {when})")

"""Dividing a run's minutes between writing prompts, answering them and training."""

import math
import time
from pathlib import Path

from jspec.checkpoints.hub import read_json
from jspec.checkpoints.writing import write_json
from jspec.training.folder import FORMAT_VERSION

# The share of the time by which each phase ends. The rest is for the last validation.
WRITING = 0.05
ANSWERING = 0.45
TRAINING = 0.98


class Clock:
    """With no `minutes`, every phase has all the time that it needs."""

    def __init__(self, minutes: float | None):
        self._seconds = math.inf if minutes is None else 60 * minutes
        self._started = time.monotonic()
        self._file: Path | None = None

    def resume(self, work: Path) -> None:
        """Also count the time that the run in this folder has had."""
        if self._seconds < math.inf:
            self._file = work / "clock.json"
            self._started -= read_json(self._file)["seconds"] if self._file.exists() else 0

    def save(self) -> None:
        if self._file:
            seconds = time.monotonic() - self._started
            write_json(self._file, {"format_version": FORMAT_VERSION, "seconds": seconds})

    def left(self, phase: float) -> float:
        """Return the seconds until a phase ends."""
        return self._started + phase * self._seconds - time.monotonic()

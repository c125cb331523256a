"""Keeping the reading of a head's config that measured best, so that only one load measures."""

import hashlib
import json
import logging
from itertools import product
from pathlib import Path

from jspec.checkpoints.hub import read_json
from jspec.checkpoints.tensors import FLOAT_TYPES
from jspec.checkpoints.weight_files import list_tensors
from jspec.checkpoints.writing import write_json
from jspec.drafters.formats.checkpoint import DrafterCheckpoint
from jspec.drafters.formats.overrides import Overrides
from jspec.errors import JspecError
from pallas_kernels.user_cache import cache_folder

FORMAT_VERSION = 1


class Remembered:
    """The file for one head with its overrides, and one model."""

    def __init__(self, head: DrafterCheckpoint, verifier_digest: str):
        values: dict[str, list[object]] = {key: [None] for key in head.open_settings}
        for key, value in (item for group in head.readings for x in group for item in x.items()):
            values[key] += [value] * (value not in values[key])
        # Each setting keeps its default, or takes one of its readings.
        self.choices: list[Overrides] = [
            {key: x for key, x in zip(values, chosen, strict=True) if x is not None}
            for chosen in product(*values.values())
        ]
        about = [FORMAT_VERSION, verifier_digest, head.overrides, head.readings]
        digest = hashlib.sha256(json.dumps(about, sort_keys=True, default=str).encode())
        digest.update(head.source.config_file.read_bytes())
        for name, tensor in sorted(list_tensors(head.source)[0].items()):
            if "norm" in name and tensor.dtype in FLOAT_TYPES:  # small, and changed by training
                digest.update(tensor.read().tobytes())
        self._name = f"{digest.hexdigest()[:16]}.json"

    def read(self) -> Overrides | None:
        """A file that is missing or damaged holds nothing."""
        try:
            content = read_json(folder() / self._name)
        except (JspecError, OSError):
            return None
        reading = content.get("overrides")
        if content.get("format_version") != FORMAT_VERSION or reading not in self.choices:
            return None
        return self.choices[self.choices.index(reading)]

    def write(self, reading: Overrides) -> None:
        try:
            write_json(
                folder() / self._name, {"format_version": FORMAT_VERSION, "overrides": reading}
            )
        except OSError as error:
            logging.getLogger("jspec").warning("The head's measurement is not kept: %s.", error)


def folder() -> Path:
    return cache_folder("head-readings")

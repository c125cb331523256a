"""What was measured on this device, kept between runs. Losing a note only costs a measurement."""

import hashlib
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

from jspec.checkpoints.hub import read_json
from jspec.checkpoints.writing import write_json
from jspec.cpu import library
from jspec.errors import JspecError
from pallas_kernels.user_cache import cache_folder

FORMAT_VERSION = 1


def folder() -> Path:
    return cache_folder("measurements")


class Note:
    """The file for one subject. Several processes must choose alike, so they keep none."""

    def __init__(self, *subject: object):
        device = (jax.devices()[0].device_kind, library.loaded, jax.__version__)
        digest = hashlib.sha256(repr((FORMAT_VERSION, device, subject)).encode()).hexdigest()
        self._name = f"{digest[:16]}.json" if jax.process_count() == 1 else None

    def read(self) -> dict[str, Any] | None:
        with suppress(JspecError, OSError):
            content = read_json(folder() / self._name) if self._name else {}
            if content.pop("format_version", None) == FORMAT_VERSION:
                return content
        return None

    def write(self, content: Mapping[str, Any]) -> None:
        try:
            if self._name:
                write_json(folder() / self._name, {"format_version": FORMAT_VERSION, **content})
        except OSError as error:
            logging.getLogger("jspec").debug("A measurement is not kept: %s.", error)

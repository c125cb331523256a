"""The JSONL file that `jspec generate --prompts` writes, and resumes from."""

import codecs
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from jspec import Completion, JspecError

FORMAT_VERSION = 2  # Version 1 has no `weights_digest`.
LINE_START = b'{"index": '


class Line(NamedTuple):
    where: str
    number: int  # of its prompt
    finish_reason: object
    request_digest: object
    weights_digest: object


class Results:
    def __init__(self, path: Path | None, stack: ExitStack):
        """Read what `path` holds. It is changed only by `add`."""
        self._path = path
        self._lines: list[Line] = []
        self._line_end = ""  # if the file's last line lacks it
        self._size: int | None = None  # without a last line that was cut short
        if path and path.is_file():  # A pipe or a device cannot be resumed.
            self._read(path)
        self.finish_reasons = {x.number: x.finish_reason for x in self._lines}
        self.has_version_1 = any(x.weights_digest is None for x in self._lines)
        # Opening it now finds a bad path before the model loads.
        self._file = stack.enter_context(path.open("a", encoding="ascii")) if path else sys.stdout

    def check(self, digests: Sequence[str], weights_digest: Callable[[], str]) -> None:
        """`digests` has a hash for each prompt, of all else that determines its answer."""
        for line in self._lines:
            if (
                line.number not in range(len(digests))
                or line.request_digest != digests[line.number]
            ):
                raise JspecError(
                    f"{line.where} answers another prompt, or was made with another model or "
                    "settings; repeat the first command, or choose another --output."
                )
        tied = [line for line in self._lines if line.weights_digest is not None]
        weights = weights_digest() if tied else None
        if stale := [line for line in tied if line.weights_digest != weights]:
            raise JspecError(
                f"{stale[0].where} was made before the model's weights or other files changed; "
                "choose another --output."
            )

    def add(
        self,
        index: int,
        completion: Completion,
        columns: Mapping[str, Any],
        request_digest: str,
        weights_digest: str,
    ) -> None:
        stamp = {"request_digest": request_digest, "weights_digest": weights_digest}
        line = {"index": index} | completion.to_dict() | {"format_version": FORMAT_VERSION} | stamp
        for name, value in columns.items():
            key = name
            while key in line or (key != name and key in columns):
                key = f"input_{key}"
            line[key] = value
        if self._path and self._size is not None:
            os.truncate(self._path, self._size)
        self._file.write(self._line_end + json.dumps(line) + "\n")
        self._file.flush()
        self._size = None
        self._line_end = ""
        self.finish_reasons[index] = completion.finish_reason

    def _read(self, path: Path) -> None:
        line = b"\n"
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                record = _parse(text := line.removeprefix(codecs.BOM_UTF8).strip())
                ours = LINE_START.startswith(line[: len(LINE_START)])
                if record is None and ours and not line.endswith(b"\n"):
                    self._size = file.tell() - len(line)
                elif text:
                    self._lines.append(_checked(f"{path}, line {number}", record))
        if self._size is None and not line.endswith(b"\n"):
            self._line_end = "\n"


@contextmanager
def open_results(path: Path | None) -> Iterator[Results]:
    """Lock the file and append to it. With no path, write to stdout."""
    if path is None:
        yield Results(None, ExitStack())
        return
    try:
        with ExitStack() as stack:
            if path.is_file() or not path.exists():
                stack.enter_context(_locked(path.resolve()))
            yield Results(path, stack)
    except Timeout:
        raise JspecError(f"Another run is writing {path}; stop it first.") from None
    except OSError as error:
        raise JspecError(f"Could not write {path}: {error.strerror or error}.") from error


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    lock = path.with_name(f".{path.name}.lock")
    with FileLock(lock, timeout=0):
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()


def _parse(line: bytes) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(line)
    return None


def _checked(where: str, record: Any) -> Line:
    version = record.get("format_version") if isinstance(record, dict) else None
    if type(version) is int and version > FORMAT_VERSION:
        raise JspecError(f"{where} was written by a later jspec; upgrade jspec.")
    keys = ["text", "request_digest"] + ["weights_digest"] * (version != 1)
    ours = version in (1, FORMAT_VERSION) and all(isinstance(record.get(x), str) for x in keys)
    if not ours or type(record.get("index")) is not int:
        raise JspecError(f"{where} is not a result of jspec generate; choose another --output.")
    identity = (
        record.get(x) for x in ("index", "finish_reason", "request_digest", "weights_digest")
    )
    return Line(where, *identity)

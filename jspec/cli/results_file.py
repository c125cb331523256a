"""The JSONL file that `jspec generate --prompts` writes, and resumes from."""

import codecs
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock, Timeout

from jspec import Completion, JspecError

FORMAT_VERSION = 1
LINE_START = b'{"index": '


class Results:
    """`digests` has a hash for each prompt, of everything that determines its answer."""

    def __init__(self, file: TextIO, digests: Sequence[str], finished: dict[int, object]):
        self._file, self._digests = file, digests
        self.finish_reasons = finished  # by index

    def add(self, index: int, completion: Completion) -> None:
        stamp = {"format_version": FORMAT_VERSION, "request_digest": self._digests[index]}
        self._file.write(json.dumps({"index": index} | completion.to_dict() | stamp) + "\n")
        self._file.flush()
        self.finish_reasons[index] = completion.finish_reason


@contextmanager
def open_results(path: Path | None, digests: Sequence[str]) -> Iterator[Results]:
    """Lock the file and append to it. With no path, write to stdout."""
    if path is None:
        yield Results(sys.stdout, digests, {})
        return
    try:
        with ExitStack() as stack:
            finished: dict[int, object] = {}
            if path.is_file() or not path.exists():  # A pipe or a device cannot be resumed.
                stack.enter_context(_locked(path.resolve()))
                finished = _resume(path, digests) if path.exists() else {}
            yield Results(stack.enter_context(path.open("a", encoding="ascii")), digests, finished)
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


def _resume(path: Path, digests: Sequence[str]) -> dict[int, object]:
    """Return finish reasons by index. Drop a truncated last line if all other lines are valid."""
    finished: dict[int, object] = {}
    line, cut = b"\n", False
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            record = _parse(text := line.removeprefix(codecs.BOM_UTF8).strip())
            ours = LINE_START.startswith(line[: len(LINE_START)])
            cut = record is None and ours and not line.endswith(b"\n")
            if text and not cut:
                _check(f"{path}, line {number}", record, digests)
                finished[record["index"]] = record.get("finish_reason")
    if cut:
        os.truncate(path, path.stat().st_size - len(line))
    elif not line.endswith(b"\n"):
        with path.open("ab") as file:
            file.write(b"\n")
    return finished


def _parse(line: bytes) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(line)
    return None


def _check(where: str, record: Any, digests: Sequence[str]) -> None:
    if not (isinstance(record, dict) and type(record.get("index")) is int and "text" in record):
        raise JspecError(f"{where} is not a result of jspec generate; choose another --output.")
    if record.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise JspecError(f"{where} was written by a later jspec; upgrade jspec.")
    index = record["index"]
    if index not in range(len(digests)) or record.get("request_digest") not in (
        None,
        digests[index],
    ):
        raise JspecError(
            f"{where} answers another prompt, or was made with another model or settings; repeat "
            "the first command, or choose another --output."
        )

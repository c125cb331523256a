"""Writing to a terminal."""

import json
import logging
import re
import sys
from collections.abc import Iterable, Iterator

from tqdm import tqdm

from jspec.api.display import in_colour
from jspec.api.outputs import Chunk, summary
from jspec.errors import JspecError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escape control characters other than tab and newline, so text cannot control the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def say(message: str) -> None:
    """Write one line to stderr, above any progress bar."""
    tqdm.write(printable(" ".join(message.splitlines())), file=sys.stderr)


def shown(chunks: Iterable[Chunk], show_drafts: bool) -> Iterator[Chunk]:
    """Print each chunk, and pass it on. The reasoning and the speed go to stderr."""
    calls = []
    for chunk in chunks:
        print(printable(chunk.reasoning), end="", file=sys.stderr, flush=True)
        text = printable(chunk.text) if sys.stdout.isatty() else chunk.text
        if show_drafts:
            text = "".join(in_colour(printable(part), origin) for part, origin in chunk._spans)
        calls += chunk.tool_calls
        print(text, end="\n" if chunk.finish_reason else "", flush=True)
        for call in calls if chunk.finish_reason else ():
            print(json.dumps(call))
        if chunk.error:
            raise JspecError(chunk.error)
        if chunk.stats:
            say(summary(chunk.stats, str(chunk.finish_reason)))
        yield chunk


class LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())

"""Telling an answer's reasoning and tool calls from its text, while it streams.

transformers' response parser cuts at a marker wherever it stands, even inside a JSON string, which
would break an output that its grammar allows. This one reads each call to its own end.
"""

import re
import secrets
import string
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from jspec.text import call_formats as formats
from jspec.text.call_formats import HARMONY_THINKING, THINK_TAGS, Thinking
from jspec.text.call_reading import Read, Unfinished, json_arguments, read_call
from jspec.text.tool_calls import Calls

REACH = 24  # the length of the longest marker
LONGEST_HEADER = 256  # of a Harmony message
ID_LENGTH = 9  # letters and digits, since Mistral's template refuses any other id

ToolCall = dict[str, Any]  # in OpenAI's shape
Kind = Literal["text", "reasoning", "markup"]


class AnswerForm(NamedTuple):
    """What an answer may hold beside its text."""

    reasoning: Literal["none", "optional", "begun"] = "none"
    calls: Calls | None = None
    continues: bool = True  # whether it goes on from the prompt's text, or starts a message
    thinking: Thinking = THINK_TAGS
    ends: tuple[str, ...] = ()  # tokens that end it, beside the model's own

    @property
    def harmony(self) -> bool:
        return self.reasoning != "none" and self.thinking is HARMONY_THINKING

    @property
    def markers(self) -> list[str]:
        thinking = [] if self.reasoning == "none" else list(self.thinking)
        return thinking + (self.calls.format.markers if self.calls else [])


PLAIN_TEXT = AnswerForm()


class Piece(NamedTuple):
    """The pieces of an answer, joined, are all that the model wrote."""

    kind: Kind
    text: str
    call: ToolCall | None = None


class Splitter:
    """Holds back whatever may be the start of a marker, and a call until it is whole."""

    def __init__(self, form: AnswerForm, structured: bool):
        """If the text is `structured`, a marker inside it is data."""
        self._calls = form.calls
        self._thinking = form.thinking
        self._structured = structured
        self._held = ""
        self._over = False
        self._called = False
        self._spoke = False
        self._pieces: list[Piece] = []
        first = {"none": self._start, "optional": self._may_think, "begun": self._start_thought}
        self._state: Callable[[], bool] = first[form.reasoning]  # It returns whether to go on.
        if form.harmony:
            self._state = self._header

    def push(self, text: str, last: bool) -> list[Piece]:
        self._held = self._held + text
        self._over = last
        self._pieces = []
        while self._state():
            pass
        return self._pieces

    def _take(self, kind: Kind, count: int, call: ToolCall | None = None) -> None:
        if count:
            self._pieces.append(Piece(kind, self._held[:count], call))
            self._held = self._held[count:]
            self._spoke |= kind == "text"

    def _then(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True

    def _undecided(self, rest: str, markers: Sequence[str]) -> bool:
        return not self._over and any(x.startswith(rest) and x != rest for x in markers)

    def _until(self, kind: Kind, marker: str) -> bool:
        """Pass on what precedes the marker and the space before it. Return whether it came."""
        if (end := self._held.find(marker)) < 0 and self._over:
            self._take(kind, len(self._held))
            return False
        found = end >= 0
        starts = range(max(len(self._held) - len(marker), 0), len(self._held) + 1)
        end = end if found else next(i for i in starts if marker.startswith(self._held[i:]))
        self._take(kind, len(self._held[:end].rstrip()))
        return found

    def _skip_space(self) -> bool:
        self._take("markup", len(self._held) - len(self._held.lstrip()))
        return bool(self._held)

    def _may_think(self) -> bool:
        opener = self._thinking.opener.rstrip()
        if not self._held.lstrip().startswith(opener):
            return not self._undecided(self._held.lstrip(), [opener]) and self._then(self._start)
        self._take_through(opener)
        return self._then(self._start_thought)

    def _take_through(self, marker: str) -> None:
        self._take("markup", self._held.index(marker) + len(marker))

    def _start_thought(self) -> bool:
        return self._skip_space() and self._then(self._think)

    def _think(self) -> bool:
        if not self._until("reasoning", self._thinking.closer):
            return False
        self._take_through(self._thinking.closer)
        return self._then(self._end_thought)

    def _end_thought(self) -> bool:
        """Line breaks part reasoning from the answer. Under a grammar, further ones are its own."""
        gap = self._thinking.gap
        if self._undecided(self._held, [gap]):
            return False
        start = self._held[: len(gap)]
        self._take("markup", len(start) - len(start.lstrip("\n")))
        return self._then(self._start)

    def _header(self) -> bool:
        """Each of Harmony's messages says whether it holds reasoning, text or a call."""
        header, found, _ = self._held.partition(formats.MESSAGE)
        starts = (formats.NEXT_MESSAGE, formats.CHANNEL, " to=")
        begun = self._held.startswith(starts) or any(x.startswith(self._held) for x in starts)
        if not begun or len(header) > LONGEST_HEADER:
            return self._then(self._only_text)
        if not found:
            self._take("markup", len(self._held) * self._over)
            return False
        if recipient := re.search(r" to=(?:functions\.)?([^\s<]+)", header):
            return self._addressed(recipient[1], len(header + found))
        self._take_through(formats.MESSAGE)
        if f"{formats.CHANNEL}analysis" in header:
            return self._then(partial(self._message, "reasoning"))
        return self._then(self._only_text if self._structured else partial(self._message, "text"))

    def _message(self, kind: Kind) -> bool:
        if not self._until(kind, formats.END_MESSAGE):
            return False
        self._take_through(formats.END_MESSAGE)
        return self._then(self._header)

    def _addressed(self, name: str, start: int) -> bool:
        """A message to anything but one of the tools stays in the text, with its header."""
        try:
            read = self._calls and json_arguments(self._held, start, name)
        except Unfinished:
            if not self._over:
                return False
            read = None
        if read and (call := self._as_call(read)):
            self._take("markup", read.end, call)
        return self._then(self._only_text if self._structured else partial(self._message, "text"))

    def _start(self) -> bool:
        if self._calls is None:
            return self._then(self._only_text)
        written = self._calls.format
        rest = self._held.lstrip()
        openers = [x for x in (written.opener or "{", written.optional_opener) if x]
        if rest.startswith(tuple(openers)):
            return self._then(self._call)
        return not self._undecided(rest, openers) and self._then(self._text)

    def _only_text(self) -> bool:
        self._take("text", len(self._held))
        return False

    def _text(self) -> bool:
        assert self._calls is not None
        if self._structured or not self._calls.format.opener:
            return self._then(self._only_text)
        return self._until("text", self._calls.format.opener) and self._then(self._call)

    def _call(self) -> bool:
        """Read markers and punctuation, and then a call. What turns out to be none is text."""
        assert self._calls is not None
        markers = self._calls.format.fences
        punctuation = re.match(rf"(?:{'|'.join(map(re.escape, markers))}|[\s\[\],;])*", self._held)
        assert punctuation is not None
        start = punctuation.end()
        tails = (self._held[i:] for i in range(max(start - REACH, 0), start + 1))
        if any(self._undecided(tail, markers) for tail in tails):
            return False
        try:
            read = read_call(self._held, start, self._calls) if self._held[start:] else None
        except Unfinished:
            if not self._over:
                return False
            read = Read(start + 1)
        if read:
            if call := self._as_call(read):
                self._take("markup", read.end, call)
                self._called = True
                return True
            self._take("text", read.end)
        elif self._called or re.search(r"\[\s*]", punctuation[0]):  # an empty list of calls
            ending = self._held[: self._calls.format.ending_in(self._held)]
            between_texts = self._spoke and ending != self._held  # The space must part them.
            self._take("markup", len(ending.rstrip() if between_texts else ending))
        else:
            self._take("text", start)
        self._called = False
        return self._then(self._text)

    def _as_call(self, read: Read) -> ToolCall | None:
        assert self._calls is not None
        if read.arguments is None or not any(read.name == x.name for x in self._calls.tools):
            return None
        alphabet = string.ascii_letters + string.digits
        return {
            "id": "".join(secrets.choice(alphabet) for _ in range(ID_LENGTH)),
            "type": "function",
            "function": {"name": read.name, "arguments": read.arguments},
        }

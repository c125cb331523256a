"""Telling an answer's reasoning and tool calls from its text, while it streams.

transformers' response parser cuts at a marker wherever it stands, even inside a JSON string, which
would break an output that its grammar allows. This one reads each call as JSON.
"""

import json
import re
import secrets
import string
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from jspec.text.tool_calls import Calls

THINK = "<think>"
END_THINK = "</think>"
REACH = 16  # the length of the longest marker
ID_LENGTH = 9  # letters and digits, since Mistral's template refuses any other id

ToolCall = dict[str, Any]  # in OpenAI's shape
Kind = Literal["text", "reasoning", "markup"]


class AnswerForm(NamedTuple):
    """What an answer may hold beside its text."""

    reasoning: Literal["none", "optional", "begun"] = "none"
    calls: Calls | None = None
    unknown_calls: bool = False  # whether tools were given, whose calls cannot be told from text
    continues: bool = True  # whether it goes on from the prompt's text, or starts a message

    @property
    def markers(self) -> list[str]:
        thinking = [] if self.reasoning == "none" else [THINK, END_THINK]
        return thinking + (self.calls.format.markers if self.calls else [])


PLAIN_TEXT = AnswerForm()


class Piece(NamedTuple):
    """The pieces of an answer, joined, are all that the model wrote."""

    kind: Kind
    text: str
    call: ToolCall | None = None


class Splitter:
    """Holds back whatever may be the start of a marker, and a call until its JSON is whole."""

    def __init__(self, form: AnswerForm, structured: bool):
        """If the text is `structured`, a marker inside it is data."""
        self._calls = form.calls
        self._structured = structured
        self._held = ""
        self._over = False
        self._called = False
        self._pieces: list[Piece] = []
        first = {"none": self._start, "optional": self._may_think, "begun": self._start_thought}
        self._state: Callable[[], bool] = first[form.reasoning]  # It returns whether to go on.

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
        if not self._held.lstrip().startswith(THINK):
            return not self._undecided(self._held.lstrip(), [THINK]) and self._then(self._start)
        self._take("markup", self._held.index(THINK) + len(THINK))
        return self._then(self._start_thought)

    def _start_thought(self) -> bool:
        return self._skip_space() and self._then(self._think)

    def _think(self) -> bool:
        if not self._until("reasoning", END_THINK):
            return False
        self._take("markup", self._held.index(END_THINK) + len(END_THINK))
        return self._then(self._end_thought)

    def _end_thought(self) -> bool:
        """Line breaks part reasoning from the answer. Under a grammar, further ones are its own."""
        if self._undecided(self._held, ["\n\n"]):
            return False
        self._take("markup", len(self._held[:2]) - len(self._held[:2].lstrip("\n")))
        return self._then(self._start)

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
        markers = self._calls.format.markers
        punctuation = re.match(rf"(?:{'|'.join(map(re.escape, markers))}|[\s\[\],;])*", self._held)
        assert punctuation is not None
        start = punctuation.end()
        if self._held.startswith("{", start):
            try:
                value, end = json.JSONDecoder().raw_decode(self._held, start)
            except (ValueError, RecursionError):
                if not self._over:
                    return False
                value = {}
                end = start + 1
            if call := _as_call(value, self._held[start:end], self._calls):
                self._take("markup", end, call)
                self._called = True
                return True
            self._take("text", end)
        elif any(
            self._undecided(self._held[i:], markers)
            for i in range(max(start - REACH, 0), start + 1)
        ):
            return False
        elif self._called or re.search(r"\[\s*]", punctuation[0]):  # an empty list of calls
            self._take("markup", self._calls.format.ending_in(self._held))
        else:
            self._take("text", start)
        self._called = False
        return self._then(self._text)


def _as_call(value: dict[str, Any], source: str, calls: Calls) -> ToolCall | None:
    """The arguments stay as the model wrote them, since parsing may round a number."""
    keys = [key for key in ("arguments", "parameters") if key in value]
    name = value.get("name")
    arguments = value[keys[0]] if keys else {}
    known = any(name == tool.name for tool in calls.tools) and (keys or calls.format.opener)
    if not known or not isinstance(arguments, dict):
        return None
    written = json.dumps(arguments)
    for key in re.finditer(rf'(?<!\\)"{keys[0]}"\s*:\s*', source) if keys else ():
        found, end = json.JSONDecoder().raw_decode(source, key.end())
        if found == arguments:
            written = source[key.end() : end]
            break
    alphabet = string.ascii_letters + string.digits
    return {
        "id": "".join(secrets.choice(alphabet) for _ in range(ID_LENGTH)),
        "type": "function",
        "function": {"name": name, "arguments": written},
    }

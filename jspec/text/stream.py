"""Turning tokens into text that is safe to stream."""

import codecs
import re
from collections.abc import Collection, Mapping, Sequence

from jspec.text.answers import PLAIN_TEXT, AnswerForm, Splitter
from jspec.text.tokenizer import Tokenizer

# Stop strings can match special tokens that the output skips. For matching, each such token
# is represented by a "mark": a lone surrogate, which never occurs in decoded text.
SURROGATES = range(0xD800, 0xE000)
_MARKS = re.compile("[\ud800-\udfff]")


class Detokenizer:
    """An incremental detokenizer. Its output is what transformers' `decode` adds to the prompt."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skipped: Collection[int]):
        self._tokenizer = tokenizer
        self._skipped = skipped
        self._first = all(token in self._skipped for token in prompt)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._run = bytearray()  # consecutive byte-fallback tokens, which decode as one unit

    def push(self, token: int) -> str:
        """Add a token, and return the text that no later one can change."""
        if token in self._skipped or not (data := self._tokenizer.token_bytes(token)):
            return ""
        if self._first:
            data = self._tokenizer.token_bytes(token, first=True)
            self._first = False
        if self._tokenizer.is_fallback_byte(token):
            self._run += data
            return ""
        return self._end_run() + self._utf8.decode(data)

    def tentative(self) -> str:
        """Return the text of the pending byte-fallback tokens, if they are valid UTF-8 so far."""
        try:
            return self._run.decode()
        except UnicodeDecodeError:
            return ""

    def finish(self) -> str:
        return self._end_run() + self._utf8.decode(b"", final=True)

    def _end_run(self) -> str:
        text = self.tentative() or "\ufffd" * len(self._run)
        self._run.clear()
        return text


class Stops:
    """Finds stop strings, and holds back whatever may be the start of one."""

    def __init__(self, stops: Sequence[str], marks: Mapping[str, str], include_stop: bool):
        """`marks` has the mark for each skipped token's spelling, the longest first."""
        self._stops = {stop: stop for stop in stops}  # the form to match -> the user's string
        for stop in stops:
            sought = stop
            for spelling, mark in marks.items():
                sought = sought.replace(spelling, mark)
            self._stops[sought] = stop
        # A stop string also matches across marks that it does not contain, as it does across any
        # other skipped token.
        between = f"{_MARKS.pattern}*" if marks else ""
        self._patterns = {
            re.compile(f"(?=({between.join(map(re.escape, sought))}))"): stop
            for sought, stop in self._stops.items()
        }
        self._include_stop = include_stop
        self._held = ""
        self._searched = 0  # characters from `_held`'s start
        self.found: str | None = None

    def push(self, new: str, tentative: str, may_stop: bool) -> str:
        """Return the text that is now certain. `tentative` follows `new`, but may still change."""
        if not self._stops:
            return _MARKS.sub("", new)
        text = self._held + new
        so_far = text + tentative
        # Of the stop strings that this token completes, the one that ends first wins, so the
        # result does not depend on token boundaries.
        found = [
            (match.end(1), match.start(), stop)
            for pattern, stop in (self._patterns.items() if may_stop else ())
            for match in pattern.finditer(so_far)
            if match.end(1) > self._searched
        ]
        if found:
            _, at, stop = min(found)
            self.found = stop
            return _MARKS.sub("", so_far[:at]) + (stop if self._include_stop else "")
        certain = next((i for i in range(len(text)) if self._may_start_a_stop(text[i:])), len(text))
        self._held = text[certain:]
        self._searched = max(self._searched, len(so_far)) - certain
        return _MARKS.sub("", text[:certain])

    def release(self) -> str:
        """Return what was held back, now that nothing follows."""
        held = self._held
        self._held = ""
        return _MARKS.sub("", held)

    def _may_start_a_stop(self, ending: str) -> bool:
        forms = (ending, ending[0] + _MARKS.sub("", ending[1:]))
        return any(sought.startswith(form) for sought in self._stops for form in forms)


class TextStream:
    """Holds back an unfinished character, and whatever may be the start of a stop string.

    Stop strings are for the answer. Only one that holds the reasoning's end, such as `</think>`,
    can stop it before that.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stops: Sequence[str] = (),
        *,
        include_stop: bool = False,
        skip_special_tokens: bool = True,
        form: AnswerForm = PLAIN_TEXT,
    ):
        """The markers of `form` are never skipped, since they tell the parts of the answer."""
        skipped = tokenizer.special_tokens if skip_special_tokens else {}
        if shown := form.markers:
            skipped = {token: x for token, x in skipped.items() if not any(x in y for y in shown)}
        self._detokenizer = Detokenizer(tokenizer, prompt, skipped)
        skipped = skipped if stops else {}
        named = [token for token, text in skipped.items() if any(text in stop for stop in stops)]
        named.sort(key=lambda token: -len(skipped[token]))
        self._marks = dict(zip(named, map(chr, SURROGATES), strict=False))
        marks = {skipped[token]: mark for token, mark in self._marks.items()}
        self._in_answer = Stops(stops, marks, include_stop)
        self._in_reasoning = Stops(
            [x for x in stops if form.thinking.closer in x], marks, include_stop
        )
        # It tells where the answer starts, and is dropped there.
        self._splitter: Splitter | None = None
        if stops and form.reasoning != "none":
            self._splitter = Splitter(form._replace(calls=None), structured=True)
        self._undecided = ""  # what the splitter holds
        self._decoded = 0

    @property
    def stopped(self) -> str | None:
        """The stop string that was found, if any."""
        return self._in_answer.found or self._in_reasoning.found

    @property
    def length(self) -> int:
        """The number of characters decoded so far, including those held back."""
        return self._decoded + len(self._detokenizer.tentative())

    def push(self, token: int, may_stop: bool = True) -> str:
        """Add one token, and return the text that is now certain."""
        mark = self._marks.get(token, "")
        new = self._detokenizer.finish() if mark else self._detokenizer.push(token)
        self._decoded += len(new)
        reasoning, answer = self._split(new + mark)
        text = self._in_reasoning.push(reasoning, "", may_stop)
        if self._splitter or self.stopped:
            return text
        text += self._in_reasoning.release()
        return text + self._in_answer.push(answer, self._detokenizer.tentative(), may_stop)

    def _split(self, new: str) -> tuple[str, str]:
        """Return what is now known to precede the answer, and what is known to be part of it."""
        if self._splitter is None:
            return "", new
        pieces = self._splitter.push(new, last=False)
        before = "".join(x.text for x in pieces if x.kind != "text")
        answer = "".join(x.text for x in pieces if x.kind == "text")
        self._undecided = (self._undecided + new)[len(before) + len(answer) :]
        if answer:
            self._splitter = None
        return before, answer

    def finish(self) -> str:
        """Return what was held back, now that nothing follows."""
        if self.stopped:
            return ""
        held = self._in_reasoning.release() + self._in_answer.release()
        return held + _MARKS.sub("", self._undecided) + self._detokenizer.finish()

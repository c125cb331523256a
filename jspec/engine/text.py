"""Turning tokens into text that is safe to stream."""

import codecs
from collections.abc import Sequence


class TextStream:
    """Holds back an unfinished character, and whatever may be the start of a stop string."""

    def __init__(self, stops: Sequence[str]):
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped = False
        self.length = 0  # characters so far, held back or not

    def push(self, data: bytes, may_stop: bool = True) -> str:
        """Add one token's bytes, and return the text that is now certain."""
        text = self._held + self._decoder.decode(data)
        self.length += len(text) - len(self._held)
        # The stop string that this token completes first wins, however the text was cut up.
        found = [
            (at + len(stop), at)
            for stop in (self._stops if may_stop else ())
            if (at := text.find(stop, max(len(self._held) - len(stop) + 1, 0))) >= 0
        ]
        if found:
            self.stopped = True
            return text[: min(found)[1]]
        starts = (i for i in range(len(text)) for stop in self._stops if stop.startswith(text[i:]))
        certain = next(starts, len(text))
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        """Return what was held back, now that nothing follows."""
        return "" if self.stopped else self._held + self._decoder.decode(b"", final=True)

"""Following one request's output through its grammar, and looking ahead along drafts."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np
from jaxtyping import UInt32

from jspec.errors import first_line

Path = tuple[int, ...]  # tokens that may follow the output so far


class Guide:
    """Wraps llguidance's matcher, which raises nothing, and after an error only ends the text."""

    def __init__(self, matcher: Any, end_tokens: frozenset[int]):
        self._matcher = matcher
        self._end_tokens = end_tokens
        self._committed = 0
        self._ahead: Path = ()  # what the matcher has consumed beyond the output
        self._forced: dict[Path, Path] = {}  # Each call would tokenize the whole run again.

    @property
    def error(self) -> str | None:
        return first_line(self._matcher.get_error()) if self._matcher.is_error() else None

    def follow(self, output: Sequence[int]) -> None:
        """Take the whole output so far."""
        self._at(tuple(output[self._committed :]))
        self._committed = len(output)
        self._ahead = ()
        self._forced = {}

    def mask(self, path: Path) -> UInt32[np.ndarray, " W"]:
        return np.frombuffer(self._at(path).compute_bitmask(), np.uint32)

    def forced(self, path: Path) -> Path:
        """Return the tokens after `path` for which the mask leaves no choice."""
        if path not in self._forced:
            earlier = self._forced.get(path[:-1], ())
            rest = earlier[1:] if earlier[:1] == path[-1:] else ()
            self._forced[path] = rest or tuple(self._at(path).compute_ff_tokens())
        return self._forced[path]

    def allows(self, path: Path) -> bool:
        """Return whether the last token may follow the others, which must be allowed."""
        return not path or self._at(path[:-1]).validate_tokens([path[-1]]) == 1

    def ends(self, path: Path) -> bool:
        return bool(path) and path[-1] in self._end_tokens

    def _at(self, path: Path) -> Any:
        pairs = zip(self._ahead, path, strict=False)
        common = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        if common < len(self._ahead):
            self._matcher.rollback(len(self._ahead) - common)
        if common < len(path):
            self._matcher.consume_tokens(list(path[common:]))
        self._ahead = path
        return self._matcher

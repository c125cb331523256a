"""Which salt each part of the drafter's memory belongs to, on one data shard."""

from collections import OrderedDict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jspec.drafters.learned import ANSWER_TOKENS, MATCHES, NO_SCOPE

NEW_ANSWER_TOKENS = 2048  # that one arrival can bring to the device


class Entry(NamedTuple):
    scope: int = NO_SCOPE
    emptied: bool = False  # whether the device must first clear it
    answers: Sequence[int] = ()  # that it has yet to learn, with -1 after each


NO_ENTRY = Entry()


class Scopes:
    """A new salt takes the scope that was used longest ago, and finds it empty."""

    def __init__(self, count: int):
        self._free = list(range(count))
        self._scopes = OrderedDict[str | None, int]()
        self._unsent: dict[str | None, list[int]] = {}

    def enter(self, salt: str | None, running: Collection[str | None]) -> Entry:
        """If the `running` rows' salts hold every scope, the request has none."""
        if new := salt not in self._scopes:
            if not self._free:
                if not (idle := [x for x in self._scopes if x not in running]):
                    return NO_ENTRY
                self._free.append(self._scopes.pop(idle[0]))
                del self._unsent[idle[0]]
            self._scopes[salt] = self._free.pop()
            self._unsent[salt] = []
        self._scopes.move_to_end(salt)
        unsent = self._unsent[salt]
        self._unsent[salt] = unsent[NEW_ANSWER_TOKENS:]
        return Entry(self._scopes[salt], new, unsent[:NEW_ANSWER_TOKENS])

    def add_answer(self, salt: str | None, tokens: Sequence[int], prompt_length: int) -> None:
        """The prompt's last tokens go with it, so that the answer's start can be found."""
        if salt in self._unsent and len(tokens) > prompt_length:
            answer = tokens[max(prompt_length - max(MATCHES), 0) :]
            self._unsent[salt] = [*self._unsent[salt], *answer, -1][-ANSWER_TOKENS:]

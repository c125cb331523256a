"""Following a request's prediction through the output, across insertions and deletions."""

import bisect
import math
from collections import defaultdict
from collections.abc import Sequence

LONGEST_MATCH = 16
SURE_MATCH = 4  # tokens. A shorter match may be chance, so it does not move the anchor.
SETTLED_MATCH = 8  # After this many, no better place is looked for.
NEAREST = 32  # places of a token on each side of the anchor that are compared
LEAST_CHANCE = 0.2
LONGEST_EDIT = 24  # tokens. After so many with no sure match, only a sure one is drafted.


class Follower:
    """Its state depends on the output alone, so it is the same however the rounds fall."""

    def __init__(self, prediction: Sequence[int]):
        self._prediction = prediction
        self._places = defaultdict[int, list[int]](list)
        for place, token in enumerate(prediction):
            self._places[token].append(place)
        self._output: list[int] = []
        self._cursor = 0  # the place of the token that should come next
        self._run = SETTLED_MATCH  # tokens that match before it. The start counts as a match.
        self._anchor = 0  # where the last sure match ended
        self._strayed = 0  # tokens of the output since then
        self._appeared: set[int] = set()

    @property
    def num_accepted(self) -> int:
        """The predicted tokens that the output holds, other than in a match that may be chance."""
        return len(self._appeared)

    def follow(self, output: Sequence[int]) -> None:
        """`output` is all of it so far."""
        for token in output[len(self._output) :]:
            self._push(token)

    def draft(self, count: int, after: Sequence[int] = ()) -> tuple[list[int], list[float]]:
        """Return the next predicted tokens, and the chance that the output follows as far as each.

        They come `after` tokens that the output is known to go on with.
        """
        start = self._cursor + len(after)
        least = 1 if self._strayed <= LONGEST_EDIT else SURE_MATCH
        if self._run < least or list(self._prediction[self._cursor : start]) != list(after):
            return [], []
        tokens = list(self._prediction[start : start + count])
        run = self._run + len(after)
        chances = [(run + 1) / (run + 2 + index) for index in range(len(tokens))]
        kept = sum(chance >= LEAST_CHANCE for chance in chances)
        return tokens[:kept], chances[:kept]

    def _push(self, token: int) -> None:
        self._output.append(token)
        expected = self._run and list(self._prediction[self._cursor : self._cursor + 1]) == [token]
        if expected and self._run >= SETTLED_MATCH:
            self._cursor += 1
            self._run += 1
            matched = 1
        else:
            self._cursor, matched = self._best_place(token)
            self._run = matched
        self._strayed += 1
        if self._run >= SURE_MATCH:
            self._strayed = 0
            self._anchor = self._cursor
            self._appeared.update(range(self._cursor - matched, self._cursor))

    def _best_place(self, token: int) -> tuple[int, int]:
        """Prefer a long match, then a near one, and one ahead of the anchor to one behind it."""
        places = self._places.get(token, [])
        middle = bisect.bisect_left(places, self._anchor)
        best = (-math.inf, self._anchor, 0)
        for place in places[max(middle - NEAREST, 0) : middle + NEAREST]:
            matched = self._matched(place)
            distance = math.log2(1 + abs(place - self._anchor) / 8)
            score = matched - (distance / 2 if place >= self._anchor else 1 + distance)
            best = max(best, (score, place + 1, matched))
        return best[1:]

    def _matched(self, place: int) -> int:
        most = min(LONGEST_MATCH, place + 1, len(self._output))
        differing = (x for x in range(most) if self._prediction[place - x] != self._output[-1 - x])
        return next(differing, most)

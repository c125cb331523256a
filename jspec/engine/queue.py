"""The rows that wait for a slot, and the rule by which clients and their calls share the slots."""

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain, islice

from jspec.engine.work import Owner, Row


class Shares:
    """How many slots each client holds, and each of its calls."""

    def __init__(self, running: Sequence[Row]):
        self.clients = Counter(row.job.owner.client for row in running)
        self.calls = Counter(row.job.owner for row in running)

    def largest(self, rows: Sequence[Row]) -> Row:
        """Return the last of these rows among those whose owner holds most."""
        return max(
            reversed(rows),
            key=lambda x: (self.clients[x.job.owner.client], self.calls[x.job.owner]),
        )

    def yielding_to(self, owner: Owner, running: Sequence[Row]) -> Row | None:
        """Return a row whose owner could give `owner` a slot, and still hold no fewer."""
        rows = [
            row
            for row in running
            if self.clients[row.job.owner.client] > self.clients[owner.client] + 1
            or (
                row.job.owner.client == owner.client
                and self.calls[row.job.owner] > self.calls[owner] + 1
            )
        ]
        return self.largest(rows) if rows else None


class Queue:
    """Each call's rows keep their order. No operation walks all the rows."""

    def __init__(self) -> None:
        # Both levels are in the order of their turns.
        self._clients = OrderedDict[Hashable, OrderedDict[Owner, deque[Row]]]()

    def __bool__(self) -> bool:
        return bool(self._clients)

    def __iter__(self) -> Iterator[Row]:
        return chain.from_iterable(self._lines())

    def append(self, row: Row) -> None:
        self._line(row.job.owner).append(row)

    def put_back(self, row: Row) -> None:
        self._line(row.job.owner).appendleft(row)
        self.promote(row)

    def firsts(self, running: Sequence[Row]) -> Iterator[list[Row]]:
        """Yield the next rows of each client's calls. At both levels, the fewest slots go first."""
        shares = Shares(running)
        for client in sorted(self._clients, key=shares.clients.__getitem__):
            calls = self._clients[client]
            yield [calls[x][0] for x in sorted(calls, key=shares.calls.__getitem__)]

    def promote(self, first: Row) -> None:
        """Let this row go before all others whose owners hold as many slots."""
        self._move(first.job.owner, last=False)

    def remove(self, first: Row) -> None:
        """Take a row that `firsts` gave. Its owner has had its turn."""
        owner = first.job.owner
        self._line(owner).popleft()
        self._move(owner, last=True)
        self._drop_ended(owner)

    def upcoming(self, count: int) -> Iterator[Row]:
        """Yield rows among which are the next `count`."""
        return chain.from_iterable(islice(line, count) for line in self._lines())

    def drop_ended(self) -> None:
        """A cancelled row is dropped once it is the first of its call."""
        for owner in [line[0].job.owner for line in self._lines() if line[0].job.over]:
            self._drop_ended(owner)

    def _drop_ended(self, owner: Owner) -> None:
        line = self._line(owner)
        while line and line[0].job.over:
            line.popleft()
        if not line:
            del self._clients[owner.client][owner]
        if not self._clients[owner.client]:
            del self._clients[owner.client]

    def _lines(self) -> Iterator[deque[Row]]:
        return (line for calls in self._clients.values() for line in calls.values())

    def _line(self, owner: Owner) -> deque[Row]:
        return self._clients.setdefault(owner.client, OrderedDict()).setdefault(owner, deque())

    def _move(self, owner: Owner, last: bool) -> None:
        self._clients.move_to_end(owner.client, last)
        self._clients[owner.client].move_to_end(owner, last)

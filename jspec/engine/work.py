"""What the scheduler asks of the runner in one step, and what comes back."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jspec.api.job import Job
from jspec.decoding.logits import Logprobs
from jspec.decoding.programs import Progress
from jspec.decoding.state import Plan
from jspec.decoding.visual import Images


@dataclass(eq=False)
class Row:
    """A request as the scheduler knows it. While it waits, it has no slot and no pages."""

    job: Job
    tokens: list[int]  # the prompt, and the output so far
    keys: list[bytes] = field(default_factory=list)  # of its full pages
    started: bool = False  # whether its prompt has been read once, and so its job has begun
    passed: Sequence["Row"] = ()  # those that were ahead of it, and had no room, when it started
    shard: int = 0
    slot: int = 0
    pages: list[int] = field(default_factory=list)
    published: int = 0  # pages that were offered for reuse
    prefilled: int = 0  # tokens that were reused, or that prefill has been scheduled for
    decoding: bool = False
    backlog: int = 0  # tokens that the drafter has yet to see
    images: Images | None = None
    prompt_scores: list[Logprobs] = field(default_factory=list)
    # Slots of snapshots, by position: the one that it starts from, and those that it takes.
    # The latter are chosen only when their tokens are scheduled.
    restores: dict[int, int] = field(default_factory=dict)
    saves: dict[int, int | None] = field(default_factory=dict)

    @property
    def scores_prompt(self) -> bool:
        return self.job.request.params.prompt_logprobs is not None and not self.started


def busiest_shard(rows: Sequence[Row]) -> int:
    """Return the most of these rows that one data shard has."""
    return max(Counter(row.shard for row in rows).values())


class Span(NamedTuple):
    """The tokens of a row that one step prefills."""

    row: Row
    start: int
    end: int


class Rounds(NamedTuple):
    rows: list[Row]
    size: int  # the rows of each shard that the program runs
    plan: Plan
    most: int  # They stop sooner if a row ends.
    catch_up: Plan | None = None  # the plain plan, if the drafter must first see its backlog
    prices: tuple[float, ...] | None = None  # for a plan that prunes; by default, nodes are free
    # If any row has a grammar: the most drafts of a row that has none.
    unguided_nodes: int | None = None

    @property
    def guided(self) -> bool:
        return self.unguided_nodes is not None


class Work(NamedTuple):
    admitted: list[Row]
    spans: list[Span]
    rounds: Rounds | None


class Prefilled(NamedTuple):
    spans: list[Span]
    scores: dict[Row, list[Logprobs]]  # of the rows that asked for them
    seconds: float


class Decoded(NamedTuple):
    rounds: Rounds
    progress: list[Progress]  # for each row, with only its new tokens
    ran: int  # rounds
    seconds: float

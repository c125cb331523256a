"""The data that passes between the front end, the scheduler and the runner."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jspec.decoding.logits import Logprobs
from jspec.decoding.programs import Progress
from jspec.decoding.state import Plan
from jspec.decoding.visual import Picture
from jspec.engine.measurements import Load
from jspec.engine.prediction import Follower
from jspec.text.guide import Guide


class Owner(NamedTuple):
    """Whose share of the slots a job counts towards."""

    client: Hashable = None
    call: Hashable = None  # of the Python API, or a request to the server


@dataclass(eq=False)
class Submission:
    """One sequence to generate. The front end owns it, and the engine only reads it."""

    prompt: list[int]
    limit: int  # on prompt plus output
    vocab_size: int
    sampling: Mapping[str, Any]  # the keywords of `Settings.of_row`
    seeded: bool = False
    cache_salt: str | None = None
    pictures: Sequence[Picture] = ()
    guides: Callable[[], Guide] | None = None  # if a grammar constrains the output
    prediction: Sequence[int] = ()
    streaming: bool = False  # whether it wants its tokens after every round
    has_stop_strings: bool = False
    keeps_drafter_entries: bool = False
    owner: Owner = field(default_factory=Owner)
    over: bool = False  # Any thread may set this. The next step frees its slot and its pages.

    @property
    def is_watched(self) -> bool:
        """Whether the host must see each of its rounds."""
        return self.streaming or self.has_stop_strings or bool(self.prediction)

    @property
    def generates(self) -> bool:
        return self.limit > len(self.prompt)


@dataclass(eq=False)
class Row:
    """A request as the scheduler knows it. While it waits, it has no slot and no pages."""

    job: Submission
    tokens: list[int]  # the prompt, and the output so far
    keys: list[bytes] = field(default_factory=list)  # of its full pages
    passed: Sequence["Row"] = ()  # those that were ahead of it, and had no room, when it started
    shard: int = 0
    slot: int = 0
    pages: list[int] = field(default_factory=list)
    window_pages: list[int] = field(default_factory=list)  # null where the window has passed
    passed_pages: int = 0  # how many of those are
    forks: tuple[int, ...] = ()  # counts of pages that other prompts may share with it
    published: int = 0  # pages that were offered for reuse
    prefilled: int = 0  # tokens that were reused, or that prefill has been scheduled for
    decoding: bool = False
    backlog: int = 0  # tokens that the drafter has yet to see
    drafted: bool = True  # whether the drafter's weights serve it
    follower: Follower | None = None  # of its prediction
    cached_tokens: int | None = None  # of the prompt, once the row has been admitted
    # Slots of snapshots, by position: the one that it starts from, and those that it takes.
    # The latter are chosen only when their tokens are scheduled.
    restores: dict[int, int] = field(default_factory=dict)
    saves: dict[int, int | None] = field(default_factory=dict)

    # The scheduler writes all the fields above, and the core those below.
    started: bool = False  # whether its prompt has been read once
    prompt_scores: list[Logprobs] = field(default_factory=list)
    prefill_seconds: float = 0.0
    guide: Guide | None = None  # A matcher is large, so it is made for the first round.

    def predicted(self, count: int, after: Sequence[int] = ()) -> tuple[list[int], list[float]]:
        """See `Follower.draft`."""
        if not self.job.prediction:
            return [], []
        self.follower = self.follower or Follower(self.job.prediction)
        self.follower.follow(self.tokens[len(self.job.prompt) :])
        return self.follower.draft(count, after)

    @property
    def scores_prompt(self) -> bool:
        return self.job.sampling["prompt_logprobs"] and not self.started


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
    price: float = 0.0  # for a plan that prunes; by default, nodes are free
    # If any row has a grammar: the most drafts of a row that has none.
    unguided_nodes: int | None = None
    predicts: bool = False  # whether the rows' predictions join the draft
    load: Load | None = None  # if the sizer should learn from these rounds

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


class Output(NamedTuple):
    """News for the front end. With neither `progress` nor an `error`, the prompt has been read."""

    job: Submission
    cached_tokens: int
    prefill_seconds: float
    prompt_scores: Logprobs | None = None
    progress: Progress | None = None
    draft_size: int = 0  # of the rounds that made the progress
    decode_seconds: float = 0.0
    error: str | None = None  # With `progress`, it is the grammar's.
    drafter_entries: np.ndarray | None = None

    @classmethod
    def of(cls, row: Row, **fields: Any) -> "Output":
        return cls(row.job, row.cached_tokens or 0, row.prefill_seconds, **fields)

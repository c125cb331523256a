"""What generation returns."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from itertools import zip_longest
from typing import Any, Literal, get_args

from jspec.api.display import as_html
from jspec.decoding.logits import Logprobs
from jspec.text.answers import Piece, ToolCall

FinishReason = Literal["stop", "length", "tool_calls", "error"]
Origin = Literal["plain", "accepted", "resampled", "bonus"]  # as the round numbers them
ORIGINS: tuple[Origin, ...] = get_args(Origin)
UNLIKELY = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def for_json(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else UNLIKELY


@dataclass(frozen=True, kw_only=True)
class Logprob:
    """A token with the verifier's log-probability for it."""

    token_id: int
    token: str
    bytes: bytes  # exact, where `token` can only show part of a character as U+FFFD
    logprob: float
    top: list["Logprob"]  # the likeliest tokens at this position, best first


def _record_as_dict(record: Logprob) -> dict[str, Any]:
    top = list(map(_record_as_dict, record.top))
    return vars(record) | {
        "bytes": list(record.bytes),
        "logprob": for_json(record.logprob),
        "top": top,
    }


@dataclass(frozen=True, kw_only=True)
class Stats:
    """How speculation went, over the returned tokens only. The ratios are defined as in vLLM."""

    num_output_tokens: int
    num_drafts: int  # rounds that drafted
    num_draft_tokens: int
    num_accepted_by_position: list[int]
    num_rounds_by_draft_size: dict[int, int]  # the sizes that the engine chose, 0 included
    num_cached_tokens: int = 0  # of the prompt, that an earlier request had already read
    num_accepted_prediction_tokens: int = 0  # tokens of the `prediction` that the output holds
    num_rejected_prediction_tokens: int = 0  # its other tokens
    prefill_seconds: float
    decode_seconds: float

    @property
    def num_accepted_tokens(self) -> int:
        return sum(self.num_accepted_by_position)

    @property
    def mean_acceptance_length(self) -> float:
        return 1 + self.num_accepted_tokens / max(self.num_drafts, 1)

    @property
    def acceptance_by_position(self) -> list[float]:
        """The share of drafting rounds that accepted a token at each position of the draft."""
        return [count / max(self.num_drafts, 1) for count in self.num_accepted_by_position]

    @property
    def tokens_per_second(self) -> float:
        """Output tokens over the time of prefill and decoding, without compilation."""
        return self.num_output_tokens / max(self.prefill_seconds + self.decode_seconds, 1e-9)


def _stats_as_dict(stats: Stats) -> dict[str, Any]:
    derived = (name for name, member in vars(Stats).items() if isinstance(member, property))
    by_size = {str(size): rounds for size, rounds in stats.num_rounds_by_draft_size.items()}
    values = asdict(stats) | {"num_rounds_by_draft_size": by_size}
    return values | {name: getattr(stats, name) for name in derived}


def summary(stats: Stats, reason: str) -> str:
    line = f"{stats.num_output_tokens} tokens ({reason}) at {stats.tokens_per_second:.1f} tokens/s"
    if not stats.num_drafts:
        return f"{line}; nothing was drafted."
    return (
        f"{line}; mean acceptance length {stats.mean_acceptance_length:.2f} "
        f"({stats.num_accepted_tokens} of {stats.num_draft_tokens} draft tokens accepted); "
        f"{sizes_in_words(stats.num_rounds_by_draft_size)}."
    )


def sizes_in_words(rounds_by_size: Mapping[Any, int]) -> str:
    return ", ".join(f"{rounds} rounds of {size} drafts" for size, rounds in rounds_by_size.items())


def total(stats: Iterable[Stats]) -> Stats:
    """Add up the statistics of requests that ran one after another."""
    parts = list(stats)
    by_position = zip_longest(*(part.num_accepted_by_position for part in parts), fillvalue=0)
    by_size = sum((Counter(part.num_rounds_by_draft_size) for part in parts), Counter[int]())
    return Stats(
        num_output_tokens=sum(part.num_output_tokens for part in parts),
        num_drafts=sum(part.num_drafts for part in parts),
        num_draft_tokens=sum(part.num_draft_tokens for part in parts),
        num_accepted_by_position=[sum(counts) for counts in by_position],
        num_rounds_by_draft_size=dict(sorted(by_size.items())),
        num_cached_tokens=sum(part.num_cached_tokens for part in parts),
        num_accepted_prediction_tokens=sum(x.num_accepted_prediction_tokens for x in parts),
        num_rejected_prediction_tokens=sum(x.num_rejected_prediction_tokens for x in parts),
        prefill_seconds=sum(part.prefill_seconds for part in parts),
        decode_seconds=sum(part.decode_seconds for part in parts),
    )


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A whole answer. `token_ids` ends with the token that stopped it; `text` leaves that out."""

    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    origins: list[Origin] = field(default_factory=list, repr=False, compare=False)  # by token
    logprobs: list[Logprob] | None  # one for each token, when asked for
    prompt_logprobs: list[Logprob | None] | None = None  # the same, with `None` for the first
    finish_reason: FinishReason
    error: str | None
    stats: Stats
    reasoning: str | None = None  # what a reasoning model wrote before its answer
    tool_calls: list[ToolCall] = field(default_factory=list)
    # `text`, cut by origin
    _spans: list[tuple[str, Origin]] = field(default_factory=list, repr=False, compare=False)

    @property
    def cumulative_logprob(self) -> float | None:
        """The sum of `logprobs`. As in vLLM, it is `None` unless those were asked for."""
        return None if self.logprobs is None else sum((x.logprob for x in self.logprobs), 0.0)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as plain data for `json.dumps`. Minus infinity becomes -9999."""

        def records(given: Sequence[Logprob | None] | None) -> list[Any] | None:
            return None if given is None else [x and _record_as_dict(x) for x in given]

        cumulative = self.cumulative_logprob
        return {
            "text": self.text,
            "reasoning": self.reasoning,
            "tool_calls": deepcopy(self.tool_calls),
            "finish_reason": self.finish_reason,
            "error": self.error,
            "token_ids": list(self.token_ids),
            "prompt_token_ids": list(self.prompt_token_ids),
            "origins": list(self.origins),
            "cumulative_logprob": cumulative and for_json(cumulative),
            "logprobs": records(self.logprobs),
            "prompt_logprobs": records(self.prompt_logprobs),
            "stats": self.stats and _stats_as_dict(self.stats),
        }

    def _repr_html_(self) -> str:
        """Show the text in a notebook, coloured by origin."""
        return as_html(self._spans, self.error or summary(self.stats, self.finish_reason))


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """What is new in a stream. Only the last chunk has `finish_reason` and `stats`."""

    text: str
    token_ids: list[int]
    origins: list[Origin] = field(default_factory=list, repr=False, compare=False)
    logprobs: list[Logprob] | None  # always a list when asked for
    prompt_logprobs: list[Logprob | None] | None = None  # in the first chunk, when asked for
    finish_reason: FinishReason | None = None
    error: str | None = None
    stats: Stats | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # each whole, once it is written
    _spans: list[tuple[str, Origin]] = field(default_factory=list, repr=False, compare=False)
    _pieces: list[Piece] = field(default_factory=list, repr=False, compare=False)  # in order
    _stop: str | None = field(default=None, repr=False, compare=False)  # that ended the text
    _prompt_scores: Logprobs | None = field(default=None, repr=False, compare=False)

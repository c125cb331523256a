"""Turning a row's new tokens into chunks. Streams and whole completions are both made of them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, groupby, repeat
from operator import itemgetter

import numpy as np

from jspec.api.outputs import ORIGINS, Chunk, Completion, FinishReason, Logprob, Origin, Stats
from jspec.api.requests import Request
from jspec.decoding.logits import Logprobs
from jspec.decoding.programs import Progress
from jspec.decoding.round import ACCEPTED, PLAIN
from jspec.decoding.state import FAILED, STOPPED
from jspec.engine.prediction import Follower
from jspec.engine.work import Output, Submission
from jspec.text.answers import Splitter
from jspec.text.stream import TextStream
from jspec.text.tokenizer import Tokenizer

ABOUT_NAN = 'check its weights, or try dtype="float32" (float16 can overflow)'
NO_TOKEN = (
    f"The model's logits held a NaN or no finite value, so no token could be drawn; {ABOUT_NAN}. "
    "logit_bias, min_tokens and a grammar must leave a token."
)
NAN_SCORES = f"The model's logits for the prompt held a NaN; {ABOUT_NAN}."


class Job(Submission):
    """A request on its way. Unless it is cancelled, its last chunk has a `finish_reason`."""

    def __init__(self, request: Request, tokenizer: Tokenizer, depth: int, streaming: bool):
        """`depth` is that of the deepest draft. A `streaming` job gets a chunk for every round."""
        params = request.params
        super().__init__(
            request.prompt,
            request.limit,
            request.vocab_size,
            request.sampling,
            seeded=params.seed is not None,
            cache_salt=params.cache_salt,
            pictures=request.pictures,
            guides=request.guides,
            prediction=request.prediction,
            streaming=streaming,
            has_stop_strings=bool(params.stop),
        )
        self.request = request
        self.deliver: Callable[[Chunk], object] = lambda _: None
        self.length = len(request.prompt)
        self.drafter_entries: np.ndarray | None = None  # with `keeps_drafter_entries`
        self._cached_tokens = 0
        self._prefill_seconds = self._decode_seconds = 0.0
        self._tokenizer = tokenizer
        self._text = text_stream(tokenizer, request, request.params.stop or ())
        self._splitter = Splitter(request.form, request.params.structured_outputs is not None)
        self._called = False
        self.drafter_gave_nan = False
        self._unsent: list[Origin] = []  # for each character that is held back
        self._prompt_scores: Logprobs | None = None
        self._drafts = self._draft_tokens = self._run = 0
        self._by_position = [0] * depth
        self._by_size = Counter[int]()
        self._output: list[int] = []

    def cancel(self) -> None:
        self.over = True

    def take(self, output: Output) -> None:
        """Deliver a chunk, if the core's output makes one."""
        if self.over:
            return
        self._cached_tokens = output.cached_tokens
        self._prefill_seconds = output.prefill_seconds
        if output.progress is not None:
            return self._read(output.progress, output)
        if output.error is not None:
            return self._send("", [], [], [], "error", output.error)
        self._prompt_scores = scores = output.prompt_scores
        if not self.generates:
            broken = scores is not None and np.isnan(scores.logprob).any()
            self._send(
                "", [], [], [], "error" if broken else "length", NAN_SCORES if broken else None
            )

    def with_prompt_logprobs(self, chunk: Chunk) -> Chunk:
        """Make records of a chunk's scores. That takes long, so its reader does, not the engine."""
        if chunk._prompt_scores is None:
            return chunk
        top = self.request.params.prompt_logprobs
        records = self._records(self.request.prompt[1:], chunk._prompt_scores, top)
        # Nothing predicts the first token.
        return replace(chunk, prompt_logprobs=[None, *records], _prompt_scores=None)

    def _read(self, row: Progress, output: Output) -> None:
        params = self.request.params
        emitted = row.emitted
        self._decode_seconds += output.decode_seconds
        self.drafter_entries = output.drafter_entries
        self.drafter_gave_nan |= bool(row.drafter_gave_nan)
        tokens = []
        origins = []
        text = ""
        for token, origin, drafted in zip(*(x.tolist() for x in emitted[:3]), strict=True):
            tokens.append(token)
            self._output.append(token)
            origins.append(ORIGINS[origin])
            self._count(origin, drafted, output.draft_size)
            ends = row.status == STOPPED and len(tokens) == len(emitted.tokens)
            if not ends or params.include_stop_str_in_output:
                may_stop = self.length - len(self.request.prompt) > params.min_tokens
                before = self._text.length
                text += self._text.push(token, may_stop)
                self._unsent += origins[-1:] * (self._text.length - before)
            if self._text.stopped:
                break
        reason = self._finish_reason(row)
        records = self._records(tokens, emitted.scores, params.logprobs)
        error = None
        if reason == "error":
            problem = output.error
            error = f"The grammar could not be followed: {problem}" if problem else NO_TOKEN
        self._send(text, tokens, origins, records, reason, error)

    def _count(self, origin: int, drafted: int, draft_size: int) -> None:
        self.length += 1
        self._drafts += drafted > 0
        self._draft_tokens += drafted
        self._by_size[draft_size] += self._run == 0
        self._run = self._run + 1 if origin == ACCEPTED else 0  # A round ends with a drawn token.
        if self._run:  # Text that a grammar forces may go deeper than any draft.
            self._by_position += [0] * (self._run - len(self._by_position))
            self._by_position[self._run - 1] += 1

    def _finish_reason(self, row: Progress) -> FinishReason | None:
        if self._text.stopped or row.status == STOPPED:
            return "stop"
        if row.status == FAILED:
            return "error"
        return None if row.active else "length"

    def _records(
        self, tokens: Sequence[int], scores: Logprobs | None, top: int | None
    ) -> list[Logprob]:
        if scores is None or top is None:
            return []
        record = partial(token_record, self._tokenizer)
        count = min(top, self.request.vocab_size)
        columns = (scores.logprob, scores.top_ids[:, :count], scores.top_logprobs[:, :count])
        return [
            record(token, logprob, [record(*pair) for pair in zip(ids, values, strict=True)])
            for token, logprob, ids, values in zip(
                tokens, *(x.tolist() for x in columns), strict=False
            )
        ]

    def _send(
        self,
        text: str,
        tokens: list[int],
        origins: list[Origin],
        records: list[Logprob],
        reason: FinishReason | None,
        error: str | None,
    ) -> None:
        pieces = self._splitter.push(text + (self._text.finish() if reason else ""), bool(reason))
        calls = [piece.call for piece in pieces if piece.call]
        self._called |= bool(calls)
        reason = "tool_calls" if reason == "stop" and self._called else reason
        # A character that was left unfinished has no token of its own.
        labels = chain(self._unsent, repeat(ORIGINS[PLAIN]))
        each = [(piece.kind, x, next(labels)) for piece in pieces for x in piece.text]
        self._unsent = self._unsent[len(each) :]
        runs = groupby((x for x in each if x[0] == "text"), itemgetter(2))
        chunk = Chunk(
            text="".join(piece.text for piece in pieces if piece.kind == "text"),
            reasoning="".join(piece.text for piece in pieces if piece.kind == "reasoning"),
            tool_calls=calls,
            token_ids=tokens,
            origins=origins,
            logprobs=None if self.request.params.logprobs is None else records,
            finish_reason=reason,
            error=error,
            stats=self._stats() if reason else None,
            _spans=[("".join(map(itemgetter(1), run)), origin) for origin, run in runs],
            _pieces=pieces,
            _stop=self._text.stopped,
            _prompt_scores=self._prompt_scores,
        )
        self._prompt_scores = None
        self.deliver(chunk)
        if reason:
            self.over = True

    def _stats(self) -> Stats:
        follower = Follower(self.prediction)  # The engine's own may have gone past a stop string.
        follower.follow(self._output if self.prediction else ())
        return Stats(
            num_output_tokens=self.length - len(self.request.prompt),
            num_drafts=self._drafts,
            num_draft_tokens=self._draft_tokens,
            num_accepted_by_position=self._by_position,
            num_rounds_by_draft_size=dict(sorted(self._by_size.items())),
            num_cached_tokens=self._cached_tokens,
            num_accepted_prediction_tokens=follower.num_accepted,
            num_rejected_prediction_tokens=len(self.prediction) - follower.num_accepted,
            prefill_seconds=self._prefill_seconds,
            decode_seconds=self._decode_seconds,
        )


def text_stream(tokenizer: Tokenizer, request: Request, stops: Sequence[str] = ()) -> TextStream:
    # SentencePiece drops the space in front of a new text. A grammar, though, has counted it.
    continues = request.form.continues or request.params.structured_outputs is not None
    return TextStream(
        tokenizer,
        request.prompt if continues else (),
        stops,
        include_stop=request.params.include_stop_str_in_output,
        skip_special_tokens=request.params.skip_special_tokens,
        form=request.form,
    )


def token_record(
    tokenizer: Tokenizer, token_id: int, logprob: float, top: Sequence[Logprob] = ()
) -> Logprob:
    data = tokenizer.token_bytes(token_id)
    token = data.decode(errors="replace")
    return Logprob(token_id=token_id, token=token, bytes=data, logprob=logprob, top=list(top))


def completion(request: Request, chunks: Sequence[Chunk]) -> Completion:
    """Join all the chunks of a finished request."""
    last = chunks[-1]
    assert last.finish_reason is not None and last.stats is not None
    logprobs = [record for chunk in chunks for record in chunk.logprobs or ()]
    return Completion(
        text="".join(chunk.text for chunk in chunks),
        token_ids=[token for chunk in chunks for token in chunk.token_ids],
        prompt_token_ids=list(request.prompt),
        origins=[origin for chunk in chunks for origin in chunk.origins],
        logprobs=None if last.logprobs is None else logprobs,
        prompt_logprobs=chunks[0].prompt_logprobs,
        finish_reason=last.finish_reason,
        error=last.error,
        stats=last.stats,
        reasoning="".join(chunk.reasoning for chunk in chunks) or None,
        tool_calls=[call for chunk in chunks for call in chunk.tool_calls],
        _spans=[span for chunk in chunks for span in chunk._spans],
    )

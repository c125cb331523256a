"""Formatting engine chunks as OpenAI responses.

A non-streaming response is made by joining the pieces that would be streamed, so the two agree.
"""

import time
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

from jspec.api.job import text_stream, token_record
from jspec.api.outputs import UNLIKELY, Chunk, Logprob, Stats, for_json, total
from jspec.api.requests import Request
from jspec.server.bodies import Body, StreamOptions
from jspec.server.errors import Refusal
from jspec.server.wire import DONE, event
from jspec.text.tokenizer import Tokenizer

Json = dict[str, Any]


def _value(record: Logprob) -> float:
    return max(for_json(record.logprob), UNLIKELY)


def _name(record: Logprob) -> str:
    """Return the token's text, or its escaped bytes for a partial character, to keep it unique."""
    if record.token.encode() == record.bytes:
        return record.token
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in record.bytes)


class Reply:
    """What a route makes of the engine's chunks: events, or one whole response."""

    def __init__(self, requests: Sequence[Request]):
        self.requests = requests

    def opening(self) -> str:
        return ""

    def events(self, index: int, chunk: Chunk) -> str:
        raise NotImplementedError

    def closing(self) -> str:
        return ""

    def failure(self, refusal: Refusal) -> str:
        """Return the events that end a stream in the place of `closing`."""
        raise NotImplementedError

    def whole(self, chunks: Iterable[Sequence[Chunk]]) -> Json:
        raise NotImplementedError


class ChoicesReply(Reply):
    """A response with one choice per engine request. `n` consecutive requests share a prompt."""

    prefix: str
    whole_object: str
    piece_object: str

    def __init__(self, model: str, requests: Sequence[Request], body: Body):
        super().__init__(requests)
        self._head: Json = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._options = body.stream_options or StreamOptions()
        self._with_ids = body.return_token_ids
        self._begun: set[int] = set()
        self._stats: dict[int, Stats] = {}
        self._generated = 0
        firsts = requests[:: requests[0].params.n]  # A prompt counts once.
        self._prompt_tokens = sum(len(request.prompt) for request in firsts)

    def piece(self, index: int, chunk: Chunk) -> tuple[str, dict[str, list[Any]] | None]:
        """Return a chunk's text, and its logprobs as lists that later chunks extend."""
        raise NotImplementedError

    def said(self, index: int, text: str, chunks: Sequence[Chunk], streamed: bool) -> Json:
        raise NotImplementedError

    def events(self, index: int, chunk: Chunk) -> str:
        head = {} if self._begun else self._prompt_ids()
        head |= self._head | {"object": self.piece_object}
        piece = head | {"choices": [self._choice(index, [chunk], streamed=True)]}
        if self._options.continuous_usage_stats:
            return event(piece | {"usage": self._counts()})
        return event(piece | {"usage": None} if self._options.include_usage else piece)

    def closing(self) -> str:
        last = {**self._head, "object": self.piece_object, "choices": [], "usage": self._usage()}
        return event(last) * self._options.include_usage + DONE

    def failure(self, refusal: Refusal) -> str:
        return event(refusal.body) + DONE

    def whole(self, chunks: Iterable[Sequence[Chunk]]) -> Json:
        choices = [
            self._choice(index, of_choice, streamed=False) for index, of_choice in enumerate(chunks)
        ]
        head = self._head | self._prompt_ids() | {"object": self.whole_object}
        return head | {"choices": choices, "usage": self._usage()}

    def _prompt_ids(self) -> Json:
        """vLLM puts a chat's beside its choices, and a completion's in each."""
        return {}

    def _choice(self, index: int, chunks: Sequence[Chunk], streamed: bool) -> Json:
        text = ""
        logprobs = dict[str, list[Any]]()
        ids: Json = {"token_ids": [token for chunk in chunks for token in chunk.token_ids]}
        self._generated += len(ids["token_ids"])
        if index not in self._begun and not self._prompt_ids():
            ids["prompt_token_ids"] = self.requests[index].prompt
        for chunk in chunks:
            new_text, lists = self.piece(index, chunk)
            text += new_text
            for name, values in (lists or {}).items():
                logprobs.setdefault(name, []).extend(values)
            self._begun.add(index)
            self._stats |= {index: chunk.stats} if chunk.stats else {}
        said = self.said(index, text, chunks, streamed)
        return {
            "index": index,
            **said,
            **(ids if self._with_ids else {}),
            "logprobs": logprobs or None,
            "finish_reason": chunk.finish_reason,
        }

    def _counts(self) -> Json:
        counts = {"prompt_tokens": self._prompt_tokens, "completion_tokens": self._generated}
        return counts | {"total_tokens": sum(counts.values())}

    def _usage(self) -> Json:
        stats = total(self._stats.values())
        firsts = range(0, len(self.requests), self.requests[0].params.n)
        cached = sum(self._stats[index].num_cached_tokens for index in firsts)
        accepted = stats.num_accepted_tokens
        rejected = stats.num_draft_tokens - accepted
        if self.requests[0].params.prediction is not None:
            accepted = stats.num_accepted_prediction_tokens
            rejected = stats.num_rejected_prediction_tokens
        return self._counts() | {
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": rejected,
            },
        }


class ChatReply(ChoicesReply):
    prefix = "chatcmpl"
    whole_object = "chat.completion"
    piece_object = "chat.completion.chunk"

    def __init__(self, model: str, requests: Sequence[Request], body: Body):
        super().__init__(model, requests, body)
        self._calls: dict[int, int] = {}  # how many each choice has sent, once it has begun

    def _prompt_ids(self) -> Json:
        return {"prompt_token_ids": self.requests[0].prompt} if self._with_ids else {}

    def piece(self, index: int, chunk: Chunk) -> tuple[str, dict[str, list[Any]] | None]:
        def entry(record: Logprob) -> Json:
            return {"token": _name(record), "logprob": _value(record), "bytes": list(record.bytes)}

        if chunk.logprobs is None:
            return chunk.text, None
        content = [entry(x) | {"top_logprobs": list(map(entry, x.top))} for x in chunk.logprobs]
        return chunk.text, {"content": content}

    def said(self, index: int, text: str, chunks: Sequence[Chunk], streamed: bool) -> Json:
        message: Json = {} if index in self._calls else {"role": "assistant"}
        calls = [call for chunk in chunks for call in chunk.tool_calls]
        message["content"] = None if calls and not text else text
        if reasoning := "".join(chunk.reasoning for chunk in chunks):
            message["reasoning"] = reasoning
        sent = self._calls.get(index, 0)
        self._calls[index] = sent + len(calls)
        if calls:
            numbered = [{"index": number} | call for number, call in enumerate(calls, sent)]
            message["tool_calls"] = numbered if streamed else calls
        return {"delta" if streamed else "message": message}


class TextReply(ChoicesReply):
    prefix = "cmpl"
    whole_object = "text_completion"
    piece_object = "text_completion"

    def __init__(
        self,
        model: str,
        requests: Sequence[Request],
        body: Body,
        tokenizer: Tokenizer,
        echoes: Sequence[str] | None,
    ):
        """`echoes` has the text of each prompt, if replies start with it."""
        super().__init__(model, requests, body)
        self._tokenizer = tokenizer
        self._echoes = echoes
        self._texts = [text_stream(tokenizer, x) for x in requests]  # only for `text_offset`

    def piece(self, index: int, chunk: Chunk) -> tuple[str, dict[str, list[Any]] | None]:
        request = self.requests[index]
        echo = self._echoes[index // request.params.n] if self._echoes else ""
        text = chunk.text if index in self._begun else echo + chunk.text
        if chunk.logprobs is None:
            return text, None
        records = []
        offsets = []
        if chunk.prompt_logprobs:
            records = [
                token_record(self._tokenizer, request.prompt[0], 0.0),
                *filter(None, chunk.prompt_logprobs),
            ]
            offsets = _offsets_in(echo, records)
        for record in chunk.logprobs:
            records.append(record)
            offsets.append(len(echo) + self._texts[index].length)
            self._texts[index].push(record.token_id)
        values: list[Any] = [_value(record) for record in records]
        # Insert the least likely first, so that of two tokens with the same text the likelier wins.
        tops: list[Any] = [
            dict(reversed({_name(x): _value(x) for x in [drawn, *drawn.top[::-1]]}.items()))
            for drawn in records
        ]
        if chunk.prompt_logprobs:  # Nothing predicts the first token.
            values[0] = tops[0] = None
        tokens = list(map(_name, records))
        return text, {
            "tokens": tokens,
            "token_logprobs": values,
            "top_logprobs": tops,
            "text_offset": offsets,
        }

    def said(self, index: int, text: str, chunks: Sequence[Chunk], streamed: bool) -> Json:
        return {"text": text}


def _offsets_in(text: str, records: Sequence[Logprob]) -> list[int]:
    """Return each token's offset in `text`, allowing for an added BOS token or leading space."""
    data = text.encode()
    at = 0
    characters = 0
    offsets = []
    for record in records:
        inside = at < len(data) and data[at] & 0xC0 == 0x80
        offsets.append(characters - inside)
        forms = (record.bytes, record.bytes.removeprefix(b" "), b"")
        found = next(form for form in forms if data.startswith(form, at))
        at += len(found)
        characters += sum(byte & 0xC0 != 0x80 for byte in found)
    return offsets

"""An answer as blocks of reasoning, text and calls, which Responses and Messages both stream."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from jspec.api.outputs import Chunk
from jspec.api.requests import Request
from jspec.server.replies import Json, Reply
from jspec.server.wire import named_event
from jspec.text.answers import ToolCall


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    call: ToolCall = field(default_factory=dict)
    pieces: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


class BlockReply(Reply):
    """A whole response is what the stream's last events hold."""

    def __init__(self, model: str, requests: Sequence[Request]):
        super().__init__(requests)
        self.model = model
        self.id = uuid.uuid4().hex
        self.blocks: list[Block] = []
        self.last: Chunk | None = None

    def started(self, block: Block) -> Iterable[Json]:
        raise NotImplementedError

    def grew(self, block: Block, piece: str) -> Json:
        raise NotImplementedError

    def ended(self, block: Block) -> Iterable[Json]:
        raise NotImplementedError

    def response(self) -> Json:
        raise NotImplementedError

    def sent(self, events: Iterable[Json]) -> str:
        return "".join(map(named_event, events))

    def events(self, index: int, chunk: Chunk) -> str:
        return self.sent(self._read(chunk))

    def whole(self, chunks: Iterable[Sequence[Chunk]]) -> Json:
        (of_choice,) = chunks
        for chunk in of_choice:
            list(self._read(chunk))
        return self.response()

    def _read(self, chunk: Chunk) -> Iterator[Json]:
        for kind, text, call in chunk._pieces:
            if call:
                arguments = call["function"]["arguments"]
                yield from self._add(Block("call", len(self.blocks), call), arguments)
            elif kind != "markup":
                yield from self._add(Block(kind, len(self.blocks)), text)
        if chunk.finish_reason and not self.blocks:
            yield from self._add(Block("text", 0), "")
        if chunk.finish_reason:
            self.last = chunk
            yield from self.ended(self.blocks[-1])

    def _add(self, new: Block, piece: str) -> Iterator[Json]:
        if not self.blocks or self.blocks[-1].kind != new.kind or new.call:
            yield from self.ended(self.blocks[-1]) if self.blocks else ()
            self.blocks.append(new)
            yield from self.started(new)
        self.blocks[-1].pieces.append(piece)
        yield self.grew(self.blocks[-1], piece)

"""From text to a model's token ids, and from each id back to its bytes."""

import hashlib
import json
import math
import re
from functools import cache, cached_property
from pathlib import Path

from jspec.checkpoints.hub import read_json
from jspec.errors import JspecError, PromptTooLong
from jspec.text.tokenizer_class import open_tokenizer

PIECE = 2**15  # characters tokenized at a time when estimating a long text's token count
SLACK = 1.1  # Cutting a text into pieces changes its count of tokens by far less than this.


@cache
def _byte_of_character() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the rest from U+0100 on."""
    printable = [b for b in range(256) if chr(b).isprintable() and b != ord(" ")]
    others = [b for b in range(256) if b not in printable]
    return {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}


def check_unicode(text: str) -> str:
    if re.search("[\ud800-\udfff]", text):
        raise JspecError("The prompt is not valid Unicode; check its encoding.")
    return text


def _too_long(characters: int, limit: float) -> PromptTooLong:
    return PromptTooLong(
        f"The prompt has {characters:,} characters, which leaves no room in a context of "
        f"{limit} tokens; shorten it."
    )


class Tokenizer:
    def __init__(self, folder: Path):
        self.inner = open_tokenizer(folder)  # transformers' object
        self._backend = self.inner.backend_tokenizer
        steps = json.loads(self._backend.decoder.__getstate__()) if self._backend.decoder else {}
        self._decoders = {step.get("type") for step in steps.get("decoders", [steps])}
        added = self.inner.added_tokens_decoder
        self.special_tokens = {i: token.content for i, token in added.items() if token.special}
        self.end_token_id = self._written_end_token(folder)
        self.token_bytes = cache(self._token_bytes)  # Each logprob asks for its token's.

    def _written_end_token(self, folder: Path) -> int | None:
        """Return the EOS id, unless it is a tokenizer class's default that the model never saw."""
        end = self.inner.eos_token_id
        paths = (folder / name for name in ("tokenizer_config.json", "special_tokens_map.json"))
        named = any(read_json(path).get("eos_token") for path in paths if path.exists())
        return end if named or (end is not None and end < self.inner.vocab_size) else None

    def id_of(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def vocabulary(self) -> dict[str, int]:
        """Return the vocabulary without added tokens, whose names vary within a model family."""
        return self._backend.get_vocab(with_added_tokens=False)

    @cached_property
    def vocabulary_digest(self) -> str:
        return hashlib.sha256(json.dumps(self.vocabulary(), sort_keys=True).encode()).hexdigest()[
            :16
        ]

    def encode(self, text: str, limit: float = math.inf, special_tokens: bool = True) -> list[int]:
        """Text that is far over `limit` tokens is refused before it is tokenized whole."""
        self.check_length(len(text), limit)
        if len(text) > max(PIECE, limit) and self._far_longer(text, limit):
            raise _too_long(len(text), limit)
        return self._ids(text, special_tokens)

    def check_length(self, characters: int, limit: float) -> None:
        """Refuse a length that not even the longest tokens could fit into `limit`."""
        if characters > max(PIECE, limit) and characters > limit * self._longest_token:
            raise _too_long(characters, limit)

    def _ids(self, text: str, special_tokens: bool) -> list[int]:
        return self.inner.encode(
            check_unicode(text), add_special_tokens=special_tokens, verbose=False
        )

    def _far_longer(self, text: str, limit: float) -> bool:
        """Count tokens in pieces and stop early, since tokenizing needs 100 bytes per character."""
        count = 0
        for start in range(0, len(text), PIECE):
            count += len(self._ids(text[start : start + PIECE], False))
            if count > SLACK * limit:
                return True
        return False

    @cached_property
    def _longest_token(self) -> int:
        """A bound on the characters that one token stands for."""
        return max(map(len, self.inner.get_vocab()))

    def is_fallback_byte(self, token_id: int) -> bool:
        """SentencePiece spells a character that it lacks with tokens such as `<0xC3>`."""
        piece = "ByteFallback" in self._decoders and self._backend.id_to_token(token_id)
        return bool(piece and re.fullmatch("<0x[0-9A-Fa-f]{2}>", piece))

    def _token_bytes(self, token_id: int, first: bool = False) -> bytes:
        """Return what a token adds to a text, which may be part of a character.

        SentencePiece drops the space in front of the `first` token of a text.
        """
        piece = self._backend.id_to_token(token_id)
        decode = self._backend.decode
        if piece is None:  # Embedding tables are often padded past the tokenizer.
            return b""
        if "ByteLevel" in self._decoders and set(piece) <= _byte_of_character().keys():
            return bytes(_byte_of_character()[character] for character in piece)
        if self.is_fallback_byte(token_id) and (byte := int(piece[3:5], 16)) != ord(" "):
            return bytes([byte])
        alone = decode([token_id], skip_special_tokens=False)
        twice = decode([token_id] * 2, skip_special_tokens=False)
        return (alone if first else twice[len(alone) :]).encode()

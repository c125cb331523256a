"""The verifier's tokenizer and chat template."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from jspec.checkpoints.hub import read_json
from jspec.conversations import Conversation, check_conversation
from jspec.errors import JspecError, first_line


@contextmanager
def no_warnings() -> Iterator[None]:
    """Hide transformers' notices about torch and class names, which do not apply here."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)


@cache
def _byte_of_character() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the rest from U+0100 on."""
    printable = [b for b in range(256) if chr(b).isprintable() and b != ord(" ")]
    others = [b for b in range(256) if b not in printable]
    return {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}


class Tokenizer:
    def __init__(self, folder: Path):
        if not (folder / "tokenizer.json").exists():
            raise JspecError(f"{folder} has no tokenizer.json; save the model's tokenizer there.")
        with no_warnings():
            # `AutoTokenizer` would import torch wherever it is installed.
            from transformers import PreTrainedTokenizerFast

            try:
                self._inner: Any = PreTrainedTokenizerFast.from_pretrained(folder)
            except Exception as error:  # The tokenizers library raises bare exceptions.
                raise JspecError(
                    f"Could not read the tokenizer in {folder}: {first_line(error)}"
                ) from error
        # Vision models keep their template here, and may have one for text alone elsewhere.
        own = folder / "chat_template.json"
        if own.exists() and not own.with_suffix(".jinja").exists():
            self._inner.chat_template = read_json(own).get("chat_template")
        decoder = self._inner.backend_tokenizer.decoder
        steps = json.loads(decoder.__getstate__()) if decoder else {}
        self._decoders = {step.get("type") for step in steps.get("decoders", [steps])}
        self._added = self._inner.added_tokens_decoder
        self.special_ids = frozenset(i for i, token in self._added.items() if token.special)

    def vocabulary(self) -> dict[str, int]:
        """Return the ids of ordinary tokens. Models of one family name their added ones freely."""
        return self._inner.backend_tokenizer.get_vocab(with_added_tokens=False)

    @cached_property
    def longest_token(self) -> int:
        """A bound on the characters that one token stands for."""
        return max(map(len, self._inner.get_vocab()))

    @property
    def has_chat_template(self) -> bool:
        return bool(self._inner.chat_template)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if re.search("[\ud800-\udfff]", text):
            raise JspecError("The prompt is not valid Unicode; check its encoding.")
        return self._inner.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def encode_chat(self, messages: Conversation) -> list[int]:
        """Apply the chat template, up to the start of the answer."""
        checked = check_conversation(messages)
        if not self.has_chat_template:
            raise JspecError("This model has no chat template; use generate(), or --raw.")
        try:
            text = self._inner.apply_chat_template(
                checked, tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise JspecError(f"The chat template refused this: {first_line(error)}") from error
        return self.encode(text, add_special_tokens=False)

    def token_bytes(self, token_id: int) -> bytes:
        """Return what a token adds to a text, which may be part of a character."""
        if token_id in self._added:
            return self._added[token_id].content.encode()
        piece = self._inner.backend_tokenizer.id_to_token(token_id)
        if piece is None:  # Embedding tables are often padded past the tokenizer.
            return b""
        if "ByteLevel" in self._decoders and set(piece) <= _byte_of_character().keys():
            return bytes(_byte_of_character()[character] for character in piece)
        if "ByteFallback" in self._decoders and re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes([int(piece[3:5], 16)])
        # Decoders drop the space that starts a text, so see what a second copy adds.
        decode = self._inner.backend_tokenizer.decode
        return decode([token_id] * 2)[len(decode([token_id])) :].encode()

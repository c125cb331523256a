"""Keeping a message's text from becoming special tokens, which would start a turn of its own.

The template is rendered again with some characters of the messages *masked*: each is replaced by a
lone surrogate, which no valid text holds. A special token is the template's own if that second text
spells it too.
"""

import re
import secrets
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any

from jspec.errors import JspecError
from jspec.text.rendering import Rendering, with_texts
from jspec.text.stream import SURROGATES
from jspec.text.tokenizer import Tokenizer

LABELS = ("name", "tool_call_id")  # Templates write these beside a message's content.


class ChatEncoder:
    """Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer):
        self._tokenizer = tokenizer
        spellings = [x for x in tokenizer.special_tokens.values() if x]
        firsts = sorted({x[0] for x in spellings})
        self._masks = dict(zip(map(ord, firsts), SURROGATES, strict=False))
        self._unmasks = {mask: first for first, mask in self._masks.items()}
        self._spelled = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self._copying = threading.Lock()

    def masked(self, rendering: Rendering, text: str) -> str:
        """Return the rendered `text` with masks. This runs the template, which may raise."""
        # Masking every first character also stops a token that the template would put together.
        masked = self._rendered(rendering, text, lambda x: x.translate(self._masks))
        if masked.translate(self._unmasks) == text:
            return masked
        # The template looks for such characters, as Qwen3's does in "<tool_response>".
        return self._rendered(rendering, text, lambda x: self._spelled.sub(self._mask_first, x))

    def encode(self, masked: str, limit: float) -> list[int]:
        """Give the ids that transformers gives, unless a message spells a special token."""
        text = masked.translate(self._unmasks)
        ids = self._tokenizer.encode(text, limit, special_tokens=False)
        special = self._tokenizer.special_tokens
        if text == masked:
            return ids
        encoding = self._tokenizer.inner.backend_tokenizer.encode(text, add_special_tokens=False)
        found = [
            (i, x) for i, x in zip(encoding.ids, encoding.offsets, strict=True) if i in special
        ]
        places = [(token, masked.find(special[token], *span)) for token, span in found]
        of_template = [(token, start) for token, start in places if start >= 0]
        return ids if len(of_template) == len(found) else self._encode_with_only(text, of_template)

    def _mask_first(self, match: re.Match[str]) -> str:
        return match[0][0].translate(self._masks) + self._spelled.sub(
            self._mask_first, match[0][1:]
        )

    def _rendered(self, rendering: Rendering, text: str, mask: Callable[[str], str]) -> str:
        def masked(message: dict[str, Any]) -> dict[str, Any]:
            if message["role"] == "assistant":  # The model's own turns hold its own markers.
                return message
            labels = {key: mask(x) for key in LABELS if isinstance(x := message.get(key), str)}
            return with_texts(message, mask) | labels

        messages = list(map(masked, rendering.messages))
        if messages == rendering.messages:
            return text
        result = rendering._replace(messages=messages).text()
        for code in self._unmasks:
            if (escaped := f"\\u{code:04x}") not in text:  # as `tojson(ensure_ascii=True)` has it
                result = result.replace(escaped, chr(code))
        return result

    def _encode_with_only(self, text: str, of_template: list[tuple[int, int]]) -> list[int]:
        """Tokenize the text whole, since a piece alone may get SentencePiece's leading space."""
        special = self._tokenizer.special_tokens
        with self._copying:
            copy, aliases = self._aliased
        pieces = []
        end = 0
        for token, start in of_template:
            pieces += [text[end:start], aliases[token]]
            end = start + len(special[token])
        originals = {copy.token_to_id(alias): token for token, alias in aliases.items()}
        ids = copy.encode("".join([*pieces, text[end:]]), add_special_tokens=False).ids
        if sum(token in special for token in ids) > ids.count(self._tokenizer.inner.unk_token_id):
            raise JspecError("A message spells a special token that cannot be encoded as text.")
        return [originals.get(token, token) for token in ids]

    @cached_property
    def _aliased(self) -> tuple[Any, dict[int, str]]:
        """A copy of the tokenizer that knows its special tokens only by secret names."""
        import tokenizers

        original = self._tokenizer.inner.backend_tokenizer
        copy = tokenizers.Tokenizer.from_str(original.to_str())
        copy.encode_special_tokens = True
        secret = secrets.token_hex(16)
        aliases = {token: f"[{secret}:{token}]" for token in self._tokenizer.special_tokens}
        added = original.get_added_tokens_decoder()
        flags = ("lstrip", "rstrip", "normalized")
        copy.add_tokens(
            [
                tokenizers.AddedToken(alias, **{x: getattr(added[token], x) for x in flags})
                for token, alias in aliases.items()
            ]
        )
        return copy, aliases

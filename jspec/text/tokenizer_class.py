"""Opening a tokenizer with the class that `AutoTokenizer` would choose.

The class matters, because most rebuild the normalizer and pre-tokenizer of `tokenizer.json`.
`AutoTokenizer` itself imports torch wherever that is installed, which adds seconds to every start.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jspec.checkpoints.hub import read_json
from jspec.errors import JspecError, first_line
from jspec.families import FAMILIES, family_of

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
AS_WRITTEN = "TokenizersBackend"  # the class that takes `tokenizer.json` as it is


@contextmanager
def no_warnings() -> Iterator[None]:
    """Hide transformers' notices about torch and class names, which do not apply here."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno > logging.WARNING

    logger = logging.getLogger("transformers")
    logger.addFilter(is_error)  # for those of the import, which makes the handler
    handlers: list[logging.Handler] = []
    try:
        import transformers  # noqa: F401

        for handler in (handlers := list(logger.handlers)):
            handler.addFilter(is_error)
        yield
    finally:
        for filtered in (logger, *handlers):
            filtered.removeFilter(is_error)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in VOCABULARY_FILES)


def open_tokenizer(folder: Path) -> Any:
    if not has_tokenizer(folder):
        raise JspecError(f"{folder} has no tokenizer.json; save the model's tokenizer there.")
    name = _class_name(folder)
    with no_warnings():
        import transformers

        generic = transformers.PreTrainedTokenizerFast
        try:
            named: Any = getattr(transformers, name, None)
            usable = isinstance(named, type) and issubclass(named, generic)
            tokenizer = (named if usable else generic).from_pretrained(folder)
        except Exception as error:  # The tokenizers library raises bare exceptions.
            cause = first_line(error)
            if "tiktoken" in cause:  # transformers tries that format last.
                cause = "tokenizer.model is damaged, or needs: pip install sentencepiece protobuf"
            raise JspecError(f"Could not read the tokenizer in {folder}: {cause}") from error
    # Vision-language models keep their template here, and may have a text-only one elsewhere.
    path = folder / "chat_template.json"
    if path.exists() and not path.with_suffix(".jinja").exists():
        tokenizer.chat_template = read_json(path).get("chat_template")
    return tokenizer


def _class_name(folder: Path) -> str:
    def read(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    config = read("config.json")
    model_type = str(config.get("model_type"))
    family = family_of(model_type) if model_type in FAMILIES else None
    named = read("tokenizer_config.json").get("tokenizer_class") or config.get("tokenizer_class")
    if family and (not named or model_type in family.overrules_tokenizer):
        named = family.tokenizer
    name = str(named or AS_WRITTEN).removesuffix("Fast")
    # Qwen2Tokenizer needs a byte-level vocabulary, and LlamaTokenizer one that is not. Given the
    # other kind, each produces garbage.
    if name in ("LlamaTokenizer", "Qwen2Tokenizer") and (written := read("tokenizer.json")):
        byte_level = "ByteLevel" in str([written.get("pre_tokenizer"), written.get("decoder")])
        if byte_level != (name == "Qwen2Tokenizer"):
            return AS_WRITTEN
    return name

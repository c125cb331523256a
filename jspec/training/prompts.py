"""The prompts of a training run, and telling whether a saved run had the same ones."""

import hashlib
import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from jspec.distillation.recipe import MIN_ANSWER_ROOM
from jspec.errors import JspecError, PromptTooLong
from jspec.text.prompt_files import FilePrompt
from jspec.text.prompts import Encoded, PromptReader
from jspec.text.templates import ChatOptions
from jspec.training.answers import AnswerStore
from jspec.training.folder import STATE

logger = logging.getLogger("jspec.training")


def fitting(
    reader: PromptReader, prompts: Sequence[FilePrompt], chat: ChatOptions, length: int
) -> tuple[list[FilePrompt], list[Encoded]]:
    """Return the prompts that leave room for an answer, and their ids."""
    reader.limit = length
    kept = []
    encoded = []
    for prompt in prompts:
        with suppress(PromptTooLong):
            if len((ids := reader.from_file(prompt, chat)).ids) + MIN_ANSWER_ROOM <= length:
                kept.append(prompt)
                encoded.append(ids)
    return kept, encoded


def encode(
    reader: PromptReader, prompts: Sequence[FilePrompt], chat: ChatOptions, length: int, own: bool
) -> tuple[list[FilePrompt], list[Encoded]]:
    """Return the `fitting` prompts. Warn of the others, unless they are jspec's `own`."""
    kept, encoded = fitting(reader, prompts, chat, length)
    fits = set(map(id, kept))
    skipped = [prompt.where for prompt in prompts if id(prompt) not in fits]
    if len(kept) < 2:
        raise JspecError(
            f"Training needs at least 2 prompts that leave room for an answer in {length} tokens, "
            f"and found {len(kept)}; add prompts, or raise --max-length."
        )
    if unused := [prompt for prompt in kept if prompt.settings]:
        logger.warning(
            "Training samples its own answers, so it does not use %s of %s.",
            *(", ".join(unused[0].settings), unused[0].where),
        )
    if skipped and not own:
        logger.warning(
            "Skipping %d prompt(s) too long for --max-length %d; the first is %s.",
            *(len(skipped), length, skipped[0]),
        )
    return kept, encoded


def digest(prompts: Sequence[Encoded]) -> str:
    hashed = hashlib.sha256(json.dumps([prompt.ids for prompt in prompts]).encode())
    for picture in (picture for prompt in prompts for picture in prompt.pictures):
        hashed.update(picture.tile().patches.tobytes())
    return hashed.hexdigest()[:16]


def were_answered(reader: PromptReader, prompts: Sequence[FilePrompt], work: Path) -> bool:
    """Return whether the answers stored in `work` are for these prompts.

    Each stored prompt, once decoded, must contain the last message of the prompt with its number.
    """
    store = AnswerStore(work)
    tokenizer = reader.tokenizer.inner
    numbers = set(store.lengths)
    expected = set(range(len(prompts)))
    if not numbers <= expected or ((work / STATE).exists() and numbers != expected):
        return False

    def matches(number: int) -> bool:
        content = prompts[number].messages[-1]["content"]
        texts = [content] if isinstance(content, str) else [x.get("text", "") for x in content]
        stored = tokenizer.decode(store.read(number, "prompt").tolist())
        spelled = (tokenizer.decode(tokenizer.encode(x, add_special_tokens=False)) for x in texts)
        return all(text.strip() in stored for text in spelled)

    return all(map(matches, numbers))

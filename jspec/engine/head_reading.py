"""Settling what a head's config leaves open, by measuring its readings at its first load."""

import warnings
from pathlib import Path

import numpy as np

from jspec.checkpoints.drafter import DrafterCheckpoint
from jspec.checkpoints.heads.overrides import Overrides
from jspec.checkpoints.heads.remembered import Remembered
from jspec.checkpoints.hub import read_json
from jspec.engine.cache_memory import unless_out_of_memory
from jspec.engine.collapse import FLOOR
from jspec.engine.compilation import announce
from jspec.engine.head_trials import DEPTH, Search, Text
from jspec.errors import JspecError
from jspec.models.decoder import Decoder
from jspec.models.meshes import broadcast
from jspec.text.conversations import user_turn
from jspec.text.prompt_files import FilePrompt
from jspec.text.prompts import PromptReader

ANSWERS = Path(__file__).with_name("trial_answers.json")  # by their questions; model-written
LONGEST = 192  # tokens of a question and its answer
UNKNOWN = -1


def best_reading(
    head: DrafterCheckpoint, verifier: Decoder, reader: PromptReader
) -> tuple[DrafterCheckpoint, str]:
    """Return the head as it is best read, and what the load message should add."""
    remembered = Remembered(head, verifier.digest())
    # Hosts have caches of their own, and all follow the first one's.
    known = remembered.read()
    index = UNKNOWN if known is None else remembered.choices.index(known)
    index = int(broadcast(np.array(index, np.int32), verifier.mesh))
    settings = ", ".join(head.open_settings)
    if index != UNKNOWN:
        reading = remembered.choices[index]
    elif (measured := unless_out_of_memory(lambda: _measure(head, verifier, reader))) is None:
        warnings.warn(
            f"There is too little memory, or too little text that the tokenizer can encode, to "
            f"measure the head's {settings}; using the defaults.",
            stacklevel=1,
        )
        return head, ""
    else:
        reading = measured
        remembered.write(reading)
    outcome = "chosen" if reading else "left as read"
    when = "now" if index == UNKNOWN else "at an earlier load"
    return head.with_reading(reading), f" ({settings} {outcome} by measuring {when})"


def _measure(head: DrafterCheckpoint, verifier: Decoder, reader: PromptReader) -> Overrides | None:
    """Return the overrides to add, or `None` if the tokenizer leaves too little text."""
    if not (texts := _texts(reader, verifier)):
        return None
    announce("Trying the readings of the head's config; this happens once for each model.")
    best = Search(verifier, head, texts, lambda _: head.readings).best()
    # A head that predicts nothing overlaps most where its distribution is flattest.
    if best.first_acceptance < FLOOR:
        return {}
    return {key: x for key, x in best.checkpoint.overrides.items() if key not in head.overrides}


def _texts(reader: PromptReader, verifier: Decoder) -> list[Text]:
    vocab = verifier.config.vocab_size
    longest = min(LONGEST, verifier.config.max_positions)
    texts = []
    for question, answer in read_json(ANSWERS).items():
        try:
            prompt = reader.from_file(FilePrompt(ANSWERS.name, user_turn(question))).ids
        except JspecError:  # A request may bring a template that works.
            prompt = reader.text(question).ids
        prompt = [token for token in prompt if token < vocab][-(longest // 2) :]
        ids = [x for x in reader.tokenizer.encode(answer, special_tokens=False) if x < vocab]
        texts.append(Text(prompt, ids[: longest - len(prompt)]))
    return [text for text in texts if len(text.answer) > DEPTH]

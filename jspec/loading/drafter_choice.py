"""From the `drafter` arguments of `LLM` to a drafter."""

import json
import os
import re
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from jspec.checkpoints.hub import Source, locate
from jspec.checkpoints.quantization.choice import check_quantization
from jspec.drafters.base import Drafter
from jspec.drafters.config import HeadConfig
from jspec.drafters.copy_first import CopyFirstDrafter
from jspec.drafters.formats.assistant import AssistantCheckpoint, is_assistant
from jspec.drafters.formats.checkpoint import DrafterCheckpoint
from jspec.drafters.formats.keys import BLOCK_SIZE, FROM_ANCHOR
from jspec.drafters.formats.mtp import MtpCheckpoint
from jspec.drafters.formats.self_copy import SelfCheckpoint
from jspec.drafters.head import HeadDrafter
from jspec.drafters.ngram import NgramDrafter
from jspec.errors import JspecError, check_object
from jspec.families.checkpoint import Checkpoint
from jspec.families.known_models import KNOWN_MODELS, shaped_like
from jspec.layers.config import DecoderConfig
from jspec.layers.decoder import Decoder
from jspec.loading.candidates import Candidate, candidates, open_without_overrides
from jspec.loading.head_trials import best_reading
from jspec.loading.limits import unless_out_of_memory
from jspec.ops.meshes import in_any_process
from jspec.text.prompts import PromptReader
from jspec.text.tokenizer import Tokenizer
from jspec.text.tokenizer_class import has_tokenizer

METHODS = {
    "eagle1": "EAGLE-1",
    "eagle3": "EAGLE-3",
    "dflash": "DFlash",
    "dspark": "DSpark",
    "mtp": "MTP",
    "assistant": "Gemma 4 assistant",
}
KEYWORDS = ("auto", "bundled", "mtp", "ngram", "self")


class Chosen(NamedTuple):
    drafter: Drafter
    description: str
    checkpoint: DrafterCheckpoint | None = None
    named: bool = False  # whether the user asked for this drafter


class DrafterChoice:
    """It checks what it can before the verifier loads, which may take minutes."""

    def __init__(
        self,
        name: str | os.PathLike[str] | None,
        quantization: str | None = None,
        overrides: Mapping[str, Any] | None = None,
        revision: str | None = None,
    ):
        self.name = name
        self._revision = revision
        self._quantization = check_quantization("drafter_quantization", quantization)
        self._overrides = check_object("drafter_overrides", overrides)
        self._checkpoint: DrafterCheckpoint | None = None
        check_drafter_name(name, revision)
        if name in (None, "ngram"):
            self._refuse_options()

    def check(self, model: Checkpoint, tokenizer: Callable[[], Tokenizer]) -> None:
        verifier = model.config
        if self.name in ("mtp", "self"):
            kind = MtpCheckpoint if self.name == "mtp" else SelfCheckpoint
            options = (self._quantization, self._overrides)
            self._checkpoint = open_without_overrides(kind, model, *options)
        elif self.name == "bundled":
            self._checkpoint = self._open(bundled_head_for(verifier), verifier)
        elif self.name is not None and self.name not in KEYWORDS:
            self._checkpoint = self._open(locate(self.name, "drafter", self._revision), verifier)
            _check_tokenizer(self._checkpoint, tokenizer(), verifier.vocab_size)

    @property
    def most_drafts(self) -> int | None:
        """The longest draft of a block head, once it has been checked."""
        config = self._checkpoint and self._checkpoint.config
        return config.block.drafts if isinstance(config, HeadConfig) and config.block else None

    def check_count(self, count: int | None, loaded: bool) -> None:
        """Until a head has loaded, a measurement may still change the length of its draft."""
        unsettled = self._checkpoint.open_settings if self._checkpoint and not loaded else []
        if FROM_ANCHOR in unsettled or BLOCK_SIZE in unsettled:
            return
        if count and count > (most := self.most_drafts or count):
            raise JspecError(f"This head drafts at most {most} tokens; lower num_draft_tokens.")

    def load(self, verifier: Decoder, reader: Callable[[], PromptReader], drafting: bool) -> Chosen:
        """Load any drafter but those of "auto". Unless it is `drafting`, no head is measured."""
        checkpoint = self._checkpoint
        vocab = verifier.config.vocab_size
        if checkpoint is None:
            weightless = no_drafter(vocab) if self.name is None else ngrams(vocab)
            return weightless._replace(named=self.name == "ngram")
        measured = ""
        if drafting and checkpoint.readings:
            checkpoint, measured = best_reading(checkpoint, verifier, reader())
            self._checkpoint = checkpoint
        own = isinstance(checkpoint, MtpCheckpoint)
        source = "the model's own" if own else with_revision(self.name, self._revision)
        chosen = _loaded(checkpoint, verifier, source, measured)._replace(named=True)
        return _copying(chosen) if self.name == "self" else chosen

    def candidates(
        self,
        model: Checkpoint,
        verifier: Decoder,
        tokenizer: Callable[[], Tokenizer],
        measuring: bool,
    ) -> list[Candidate]:
        """Return what "auto" may draft with beside n-grams. With options, it tries no other."""
        found = candidates(model, verifier, tokenizer, self._quantization, self._overrides)
        if measuring and not self.has_options:
            return found
        likely = [x._replace(certain=True) for x in found if x.likely][:1]
        if not likely:
            self._refuse_options()
        return likely

    def load_candidate(self, candidate: Candidate, verifier: Decoder) -> Chosen | None:
        """Return `None`, with a warning, if it cannot be fetched or does not serve."""
        chosen = None
        problem = "another host could not load it."
        try:
            checkpoint = candidate.open()
            checkpoint.expects_other_weights = True
            chosen = unless_out_of_memory(partial(_loaded, checkpoint, verifier, candidate.label))
            problem = problem if chosen else "there is too little memory."
        except JspecError as error:
            problem = str(error)
        if in_any_process(chosen is None, verifier.mesh) or chosen is None:
            self.pass_over(candidate, problem)
            return None
        return _copying(chosen)

    def pass_over(self, candidate: Candidate, problem: str) -> None:
        """A drafter that was given options must serve."""
        if self.has_options:
            raise JspecError(f"The drafter ({candidate.label}) cannot be used: {problem}")
        warnings.warn(f"Passing over a drafter ({candidate.label}): {problem}", stacklevel=1)

    @property
    def has_options(self) -> bool:
        return bool(self._quantization or self._overrides)

    def _open(self, name: Path | Source, verifier: DecoderConfig) -> DrafterCheckpoint:
        if isinstance(name, Source) and name.config_file.exists() and is_assistant(name):
            return AssistantCheckpoint(name, verifier, self._quantization, self._overrides)
        return DrafterCheckpoint(name, verifier, self._quantization, self._overrides)

    def _refuse_options(self) -> None:
        if self.has_options:
            option = "drafter_quantization" if self._quantization else "drafter_overrides"
            raise JspecError(f"{option} needs a drafter with weights: a head or a draft model.")


def check_drafter_name(name: object, revision: str | None) -> None:
    """A bare word, such as the name of a method, is not worth a request to the hub."""
    if name is None or name in KEYWORDS:
        if revision is not None:
            raise JspecError(f"drafter_revision needs a drafter from the hub, not {name!r}.")
    elif isinstance(name, str) and re.fullmatch(r"\w[\w.-]*", name) and not os.path.exists(name):
        raise JspecError(
            f'Unknown drafter {name!r}: there is no such folder. It must be "auto", "bundled", '
            '"mtp", "ngram", "self", None (none on the command line), or the hub id or folder of a '
            "head or a smaller model, whose kind jspec tells from its files."
        )


def _check_tokenizer(drafter: DrafterCheckpoint, verifier: Tokenizer, vocab_size: int) -> None:
    """A head takes the verifier's tokens by construction, but a whole model may not."""
    if isinstance(drafter.config, HeadConfig):
        return
    if has_tokenizer(folder := drafter.source.folder):
        same = Tokenizer(folder).vocabulary() == verifier.vocabulary()
    else:
        same = drafter.config.vocab_size == vocab_size
        drafter.assumed.append("tokenizer.json is absent: the model's tokenizer")
    if not same:
        raise JspecError(
            f"The draft model in {folder} has another tokenizer than the model, so its drafts "
            "would be noise; use a model of the same family."
        )


def bundled_head_for(verifier: DecoderConfig) -> Path:
    """Any model of the right shape may have it. Loading warns if the weights are others."""
    known = shaped_like(verifier)
    if not known or not known.head:
        names = " or ".join(x.name for x in KNOWN_MODELS if x.head)
        raise JspecError(
            f'A bundled head is for {names}, or a fine-tune; use drafter="ngram", '
            "or train a head for this model with `jspec train`."
        )
    return known.head


def with_revision(name: object, revision: str | None) -> str:
    return f"{name}@{revision}" if revision else str(name)


def no_drafter(vocab_size: int) -> Chosen:
    return Chosen(Drafter(vocab_size), "no drafter")


def ngrams(vocab_size: int) -> Chosen:
    return Chosen(NgramDrafter(vocab_size), "n-gram drafter")


def _copying(chosen: Chosen) -> Chosen:
    described = f"{chosen.description}, copying where the text repeats"
    return chosen._replace(drafter=CopyFirstDrafter(chosen.drafter), description=described)


def _loaded(
    checkpoint: DrafterCheckpoint, verifier: Decoder, source: str, measured: str = ""
) -> Chosen:
    drafter = checkpoint.load(verifier)
    described = describe(checkpoint, source) + measured
    if isinstance(drafter, HeadDrafter) and drafter.rotation is not None:
        described += ", corrected for QuaRot"
    return Chosen(drafter, described, checkpoint)


def describe(checkpoint: DrafterCheckpoint, name: str) -> str:
    config = checkpoint.config
    label = checkpoint.scheme.label
    details = ", ".join([name, label] if label else [name])
    if isinstance(checkpoint, SelfCheckpoint):
        return f"a copy of the model in {label} as its drafter"
    if not isinstance(config, HeadConfig):
        return f"draft model ({details})"
    reads = "reading the final state"
    if not config.reads_final_state:
        reads = f"tapping the inputs of layers {list(config.taps)}"
    changed = f" with {json.dumps(checkpoint.overrides, default=str)}" * bool(checkpoint.overrides)
    return f"{METHODS[config.method]} head ({details}) {reads}{changed}"

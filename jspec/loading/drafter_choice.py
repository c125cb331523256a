"""From the `drafter` arguments of `LLM` to a drafter."""

import json
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jspec.checkpoints.hub import Source, locate
from jspec.checkpoints.quantization.choice import check_quantization
from jspec.drafters.base import Drafter
from jspec.drafters.config import HeadConfig
from jspec.drafters.copy_first import CopyFirstDrafter
from jspec.drafters.formats.checkpoint import DrafterCheckpoint
from jspec.drafters.formats.keys import BLOCK_SIZE, FROM_ANCHOR
from jspec.drafters.formats.mtp import MtpCheckpoint, has_mtp
from jspec.drafters.head import HeadDrafter
from jspec.drafters.ngram import NgramDrafter
from jspec.errors import JspecError, check_object
from jspec.families import family_of
from jspec.families.checkpoint import Checkpoint
from jspec.families.known_models import KNOWN_MODELS, shaped_like
from jspec.layers.config import DecoderConfig
from jspec.layers.decoder import Decoder
from jspec.loading.head_trials import best_reading
from jspec.ops.meshes import in_any_process
from jspec.text.prompts import PromptReader
from jspec.text.tokenizer import Tokenizer
from jspec.text.tokenizer_class import has_tokenizer

# Four times SmolLM2-135M in int8. With fewer bytes, as in a quantized 360M, n-grams are faster.
SMALLEST_SIBLING_BYTES = 540e6
METHODS = {
    "eagle1": "EAGLE-1",
    "eagle3": "EAGLE-3",
    "dflash": "DFlash",
    "dspark": "DSpark",
    "mtp": "MTP",
}
OTHER_WEIGHTS = "-(base|instruct|thinking)"  # After a listed name, these mark another model.
SMALLER_BY = 5  # A model a third of the size, in the same type, hardly speeds another up.
KEYWORDS = ("auto", "bundled", "mtp", "ngram")


class Chosen(NamedTuple):
    drafter: Drafter
    description: str
    checkpoint: DrafterCheckpoint | None = None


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

    def check(self, model: Checkpoint, tokenizer: Tokenizer) -> None:
        verifier = model.config
        if self.name == "mtp":
            self._checkpoint = self._mtp(model)
        elif self.name == "bundled":
            self._checkpoint = self._open(bundled_head_for(verifier), verifier)
        elif self.name is not None and self.name not in KEYWORDS:
            self._checkpoint = self._open(locate(self.name, "drafter", self._revision), verifier)
            _check_tokenizer(self._checkpoint, tokenizer, verifier.vocab_size)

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

    def load(
        self, model: Checkpoint, verifier: Decoder, reader: PromptReader, drafting: bool = True
    ) -> Chosen:
        """Unless it is `drafting`, "auto" downloads nothing, and no head is measured."""
        name = self.name
        checkpoint = self._checkpoint
        vocab = verifier.config.vocab_size
        if name == "auto":
            checkpoint = self._automatic(model, verifier, drafting)
        if checkpoint is None:
            return no_drafter(vocab) if name is None else _ngrams(vocab)
        measured = ""
        if drafting and checkpoint.readings:
            checkpoint, measured = best_reading(checkpoint, verifier, reader)
            self._checkpoint = checkpoint
        try:
            drafter = checkpoint.load(verifier)
        except JspecError as error:
            if name != "auto" or not isinstance(checkpoint, MtpCheckpoint) or self._quantization:
                raise
            warnings.warn(f"Drafting with n-grams, not the MTP head: {error}", stacklevel=1)
            return _ngrams(vocab)
        described = describe(checkpoint, self._source(checkpoint)) + measured
        if isinstance(drafter, HeadDrafter) and drafter.rotation is not None:
            described += ", corrected for QuaRot"
        if name != "auto":
            return Chosen(drafter, described, checkpoint)
        described += ", copying where the text repeats"
        return Chosen(CopyFirstDrafter(drafter), described, checkpoint)

    def _automatic(
        self, model: Checkpoint, verifier: Decoder, drafting: bool
    ) -> DrafterCheckpoint | None:
        """Return what "auto" drafts with beside n-grams."""
        known = shaped_like(verifier.config)
        known = known if known and known.digest == verifier.digest() else None
        if known and known.head:
            # A CPU reads the head at every level of a tree, and int8 halves that.
            if jax.default_backend() == "cpu" and verifier.dtype == "bfloat16":
                self._quantization = "int8"
            return self._open(known.head, verifier.config)
        if (
            drafting
            and known
            and known.draft_model
            and verifier.step_bytes >= SMALLEST_SIBLING_BYTES
        ):
            return self._small_sibling(known.draft_model, verifier)
        if drafting and has_mtp(model):
            return self._mtp(model)
        self._refuse_options()
        return None

    def _source(self, checkpoint: DrafterCheckpoint) -> str:
        if isinstance(checkpoint, MtpCheckpoint):
            return "the model's own"
        if self.name != "auto":
            return with_revision(self.name, self._revision)
        return "bundled" if isinstance(checkpoint.config, HeadConfig) else checkpoint.source.name

    def _mtp(self, model: Checkpoint) -> MtpCheckpoint:
        if self._overrides:
            raise JspecError("drafter_overrides changes a head's config, and an MTP head has none.")
        return MtpCheckpoint(model, self._quantization)

    def _small_sibling(self, name: str, verifier: Decoder) -> DrafterCheckpoint | None:
        if self._overrides:
            raise JspecError(
                'drafter_overrides is for a head, and "auto" drafts with a model here.'
            )
        checkpoint = None
        problem = "another host could not fetch it."
        try:
            checkpoint = DrafterCheckpoint(name, verifier.config, "int8")
        except JspecError as error:
            problem = str(error)
        if in_any_process(checkpoint is None, verifier.mesh) or checkpoint is None:
            warnings.warn(f"Drafting with n-grams, not {name}: {problem}", stacklevel=1)
            return None
        return checkpoint

    def _open(self, name: Path | Source, verifier: DecoderConfig) -> DrafterCheckpoint:
        return DrafterCheckpoint(name, verifier, self._quantization, self._overrides)

    def _refuse_options(self) -> None:
        if self._quantization or self._overrides:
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
            '"mtp", "ngram", None (none on the command line), or the hub id or folder of a head '
            "or a smaller model, whose kind jspec tells from its files."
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


def faster_drafter(name: str, config: DecoderConfig) -> str:
    """Return a line on what would beat n-grams. `name` is the model's hub id or folder."""
    family = family_of(config.family)
    listed = family.published_heads.items()
    heads = [head for key, head in listed if re.search(f"{key}(?!{OTHER_WEIGHTS})", name.lower())]
    small = family.small_models.get(config.vocab_size)
    size = config.hidden_size**2 * config.num_layers
    other = ""
    if (known := shaped_like(config)) and known.head:
        other = f'drafter="bundled", if this is a fine-tune of {known.name.partition("/")[2]}, or '
    elif heads:
        other = f'the published head drafter="{heads[0]}", or '
    elif small and size >= SMALLER_BY * small.hidden_size**2 * small.num_layers:
        other = f'the smaller model drafter="{small.name}", or '
    return (
        "Drafting with n-grams, which help only where text repeats; for more speed, try "
        f"{other}a head from `jspec train`."
    )


def with_revision(name: object, revision: str | None) -> str:
    return f"{name}@{revision}" if revision else str(name)


def no_drafter(vocab_size: int) -> Chosen:
    return Chosen(Drafter(vocab_size), "no drafter")


def _ngrams(vocab_size: int) -> Chosen:
    return Chosen(NgramDrafter(vocab_size), "n-gram drafter")


def describe(checkpoint: DrafterCheckpoint, name: str) -> str:
    config = checkpoint.config
    label = checkpoint.scheme.label
    details = ", ".join([name, label] if label else [name])
    if not isinstance(config, HeadConfig):
        return f"draft model ({details})"
    reads = "reading the final state"
    if not config.reads_final_state:
        reads = f"tapping the inputs of layers {list(config.taps)}"
    changed = f" with {json.dumps(checkpoint.overrides, default=str)}" * bool(checkpoint.overrides)
    return f"{METHODS[config.method]} head ({details}) {reads}{changed}"

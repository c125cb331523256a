"""From the `drafter` arguments of `LLM` to a drafter."""

import json
import os
import re
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jspec.checkpoints.drafter import DrafterCheckpoint
from jspec.checkpoints.heads.keys import BLOCK_SIZE, FROM_ANCHOR
from jspec.checkpoints.hub import Source, locate, read_json
from jspec.checkpoints.mtp import MtpCheckpoint, has_mtp
from jspec.checkpoints.quantization.choice import check_quantization
from jspec.checkpoints.verifier import Checkpoint
from jspec.drafters.base import Drafter
from jspec.drafters.copy_first import CopyFirstDrafter
from jspec.drafters.head import HeadDrafter
from jspec.drafters.ngram import NgramDrafter
from jspec.engine.head_reading import best_reading
from jspec.errors import JspecError, check_object
from jspec.models.config import DecoderConfig, HeadConfig
from jspec.models.decoder import Decoder, with_kernels
from jspec.models.meshes import in_any_process
from jspec.models.packed import is_matrix
from jspec.text.prompts import PromptReader
from jspec.text.tokenizer import Tokenizer
from jspec.text.tokenizer_class import has_tokenizer

BUNDLED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUNDLED_HEAD = Path(__file__).parent.parent / "heads" / "smollm2-135m-instruct"
BUNDLED_SHAPE = (576, 30, 49152)  # that model's width, depth and vocabulary
# The digests of SmolLM2-360M-Instruct and SmolLM2-1.7B-Instruct, which that model drafts for.
LARGER_SIBLINGS = ("da0b559bcdc1ca28", "4e7d9e31d02b3c5c")
# Four times that model in int8. With fewer bytes, as in a quantized 360M, n-grams are faster.
SMALLEST_SIBLING_BYTES = 540e6
METHODS = {
    "eagle1": "EAGLE-1",
    "eagle3": "EAGLE-3",
    "dflash": "DFlash",
    "dspark": "DSpark",
    "mtp": "MTP",
}
KEYWORDS = ("auto", "bundled", "mtp", "ngram")


class Chosen(NamedTuple):
    drafter: Drafter
    description: str
    checkpoint: DrafterCheckpoint | None = None

    def refreshed(self, old: Decoder, new: Decoder) -> tuple[Decoder, "Chosen"]:
        """Return `new` with the kernels of `old`, and this drafter borrowing from it."""
        flat = partial(jax.tree.leaves, is_leaf=is_matrix)
        replaced = {_identity(x): after for x, after in zip(flat(old), flat(new), strict=True)}
        drafter = jax.tree.map(
            lambda x: replaced.get(_identity(x), x), self.drafter, is_leaf=is_matrix
        )
        head = drafter.other if isinstance(drafter, CopyFirstDrafter) else drafter
        if self.checkpoint is not None and isinstance(head, HeadDrafter):
            self.checkpoint.refresh_lm_head(head, new)
        new, drafter = with_kernels((new, drafter), old.kernels)
        return new, self._replace(drafter=drafter)


def _identity(node: object) -> int:
    """A matrix is known by its first array, since copies of a model share only their arrays."""
    return id(jax.tree.leaves(node)[0])


class DrafterChoice:
    """It checks what it can before the verifier loads, which may take minutes."""

    def __init__(
        self,
        name: str | os.PathLike[str] | None,
        quantization: str | None = None,
        overrides: Mapping[str, Any] | None = None,
        revision: str | None = None,
    ):
        self.name, self._revision = name, revision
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
        name, checkpoint, vocab = self.name, self._checkpoint, verifier.config.vocab_size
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
        if _is_bundled_model(verifier):
            # A CPU reads the head at every level of a tree, and int8 halves that.
            if jax.default_backend() == "cpu" and verifier.dtype == "bfloat16":
                self._quantization = "int8"
            return self._open(BUNDLED_HEAD, verifier.config)
        if drafting and _is_larger_sibling(verifier):
            return self._small_sibling(verifier)
        if drafting and has_mtp(model):
            return self._mtp(model)
        self._refuse_options()
        return None

    def _source(self, checkpoint: DrafterCheckpoint) -> str:
        if isinstance(checkpoint, MtpCheckpoint):
            return "the model's own"
        if self.name != "auto":
            return with_revision(self.name, self._revision)
        return "bundled" if isinstance(checkpoint.config, HeadConfig) else BUNDLED_MODEL

    def _mtp(self, model: Checkpoint) -> MtpCheckpoint:
        if self._overrides:
            raise JspecError("drafter_overrides changes a head's config, and an MTP head has none.")
        return MtpCheckpoint(model, self._quantization)

    def _small_sibling(self, verifier: Decoder) -> DrafterCheckpoint | None:
        if self._overrides:
            raise JspecError(
                'drafter_overrides is for a head, and "auto" drafts with a model here.'
            )
        checkpoint, problem = None, "another host could not fetch it."
        try:
            checkpoint = DrafterCheckpoint(BUNDLED_MODEL, verifier.config, "int8")
        except JspecError as error:
            problem = str(error)
        if in_any_process(checkpoint is None, verifier.mesh) or checkpoint is None:
            warnings.warn(f"Drafting with n-grams, not {BUNDLED_MODEL}: {problem}", stacklevel=1)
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


def fits_bundled_head(verifier: DecoderConfig) -> bool:
    return (verifier.hidden_size, verifier.num_layers, verifier.vocab_size) == BUNDLED_SHAPE


def bundled_head_for(verifier: DecoderConfig) -> Path:
    """Any model of the right shape may have it. Loading warns if the weights are others."""
    if not fits_bundled_head(verifier):
        raise JspecError(
            f'The bundled head is for {BUNDLED_MODEL} and its fine-tunes; use drafter="ngram", or '
            "train a head for this model with `jspec train`."
        )
    return BUNDLED_HEAD


def with_revision(name: object, revision: str | None) -> str:
    return f"{name}@{revision}" if revision else str(name)


def no_drafter(vocab_size: int) -> Chosen:
    return Chosen(Drafter(vocab_size), "no drafter")


def _ngrams(vocab_size: int) -> Chosen:
    return Chosen(NgramDrafter(vocab_size), "n-gram drafter")


def describe(checkpoint: DrafterCheckpoint, name: str) -> str:
    config, label = checkpoint.config, checkpoint.scheme.label
    details = ", ".join([name, label] if label else [name])
    if not isinstance(config, HeadConfig):
        return f"draft model ({details})"
    reads = "reading the final state"
    if not config.reads_final_state:
        reads = f"tapping the inputs of layers {list(config.taps)}"
    changed = f" with {json.dumps(checkpoint.overrides, default=str)}" * bool(checkpoint.overrides)
    return f"{METHODS[config.method]} head ({details}) {reads}{changed}"


def _is_bundled_model(verifier: Decoder) -> bool:
    """Judge by the weights, since a copy has another name and a fine-tune has the same shape."""
    return read_json(BUNDLED_HEAD / "config.json")["jspec_verifier_digest"] == verifier.digest()


def _is_larger_sibling(verifier: Decoder) -> bool:
    return verifier.step_bytes >= SMALLEST_SIBLING_BYTES and verifier.digest() in LARGER_SIBLINGS

"""From the `drafter` arguments of `LLM` to a drafter."""

import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jspec.checkpoints.drafter import DrafterCheckpoint
from jspec.checkpoints.hub import read_json
from jspec.checkpoints.quantization.choice import check_quantization
from jspec.checkpoints.tokenizer import Tokenizer
from jspec.drafters.base import Drafter
from jspec.drafters.copy_first import CopyFirstDrafter
from jspec.drafters.eagle import EagleDrafter
from jspec.drafters.ngram import NgramDrafter
from jspec.errors import JspecError, check_object
from jspec.models.config import DecoderConfig, HeadConfig
from jspec.models.decoder import Decoder

BUNDLED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUNDLED_HEAD = Path(__file__).parent.parent / "heads" / "smollm2-135m-instruct"


class Chosen(NamedTuple):
    drafter: Drafter
    description: str
    checkpoint: DrafterCheckpoint | None = None

    def for_weights(self, verifier: Decoder) -> Drafter:
        """Return the same drafter, with what it borrows taken from another verifier."""
        if self.checkpoint is None or not isinstance(self.checkpoint.config, HeadConfig):
            return self.drafter
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of other weights
            head = self.checkpoint.load(verifier)
        return CopyFirstDrafter(head) if isinstance(self.drafter, CopyFirstDrafter) else head


class DrafterChoice:
    """It checks what it can before the verifier loads, which may take minutes."""

    def __init__(
        self,
        name: str | os.PathLike[str] | None,
        quantization: str | None = None,
        overrides: Mapping[str, Any] | None = None,
    ):
        self._name = name
        self._quantization = check_quantization("drafter_quantization", quantization)
        self._overrides = check_object("drafter_overrides", overrides)
        self._checkpoint: DrafterCheckpoint | None = None
        if name in (None, "ngram"):
            self._refuse_options()

    def check(self, verifier: DecoderConfig, tokenizer: Tokenizer) -> None:
        if self._name is not None and self._name not in ("auto", "bundled", "ngram"):
            self._checkpoint = self._open(self._name, verifier)
            self._checkpoint.check_tokenizer(tokenizer, verifier.vocab_size)

    def load(self, verifier: Decoder) -> Chosen:
        name, checkpoint, vocab = self._name, self._checkpoint, verifier.config.vocab_size
        # QuaRot leaves nothing to know a model by, so there the caller's word is taken.
        rotated = name == "bundled" and verifier.rotation is not None
        if rotated or (name in ("auto", "bundled") and _is_bundled_model(verifier)):
            # A CPU reads the head at every level of a tree, and int8 halves that.
            if name == "auto" and jax.default_backend() == "cpu" and verifier.dtype == "bfloat16":
                self._quantization = "int8"
            checkpoint = self._open(BUNDLED_HEAD, verifier.config)
        elif name == "bundled":
            raise JspecError(
                f'The bundled head is for {BUNDLED_MODEL}; use drafter="ngram", or train a head '
                "for this model with `jspec train`."
            )
        if checkpoint is None:
            self._refuse_options()
            return (
                no_drafter(vocab) if name is None else Chosen(NgramDrafter(vocab), "n-gram drafter")
            )
        drafter = checkpoint.load(verifier)
        described = describe(checkpoint, "bundled" if name == "auto" else str(name))
        if isinstance(drafter, EagleDrafter) and drafter.rotation is not None:
            described += ", corrected for QuaRot"
        if name != "auto":
            return Chosen(drafter, described, checkpoint)
        described += ", copying where the text repeats"
        return Chosen(CopyFirstDrafter(drafter), described, checkpoint)

    def _open(self, name: str | os.PathLike[str], verifier: DecoderConfig) -> DrafterCheckpoint:
        return DrafterCheckpoint(name, verifier, self._quantization, self._overrides)

    def _refuse_options(self) -> None:
        if self._quantization or self._overrides:
            option = "drafter_quantization" if self._quantization else "drafter_overrides"
            raise JspecError(f"{option} needs a drafter with weights: a head or a draft model.")


def no_drafter(vocab_size: int) -> Chosen:
    return Chosen(Drafter(vocab_size), "no drafter")


def describe(checkpoint: DrafterCheckpoint, name: str) -> str:
    config, label = checkpoint.config, checkpoint.scheme.label
    details = ", ".join([name, label] if label else [name])
    if not isinstance(config, HeadConfig):
        return f"draft model ({details})"
    reads = "reading the final state"
    if not config.reads_final_state:
        reads = f"tapping the inputs of layers {list(config.taps)}"
    changed = f" with {json.dumps(checkpoint.overrides, default=str)}" * bool(checkpoint.overrides)
    return f"EAGLE-{config.method[-1]} head ({details}) {reads}{changed}"


def _is_bundled_model(verifier: Decoder) -> bool:
    """Judge by the weights, since a copy has another name and a fine-tune has the same shape."""
    return read_json(BUNDLED_HEAD / "config.json")["jspec_verifier_digest"] == verifier.digest()

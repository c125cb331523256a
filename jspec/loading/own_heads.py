"""The heads that `jspec train` keeps in the user's cache, and finding one that fits a model."""

from pathlib import Path
from typing import NamedTuple

from jspec.families.checkpoint import Checkpoint
from jspec.families.known_models import shaped_like
from jspec.layers.decoder import Decoder
from jspec.text.tokenizer import Tokenizer
from pallas_kernels.user_cache import cache_folder


class Fitting(NamedTuple):
    folder: Path
    bundled: bool
    exact: bool  # whether it was trained for these weights, and not for a relative's


def root() -> Path:
    return cache_folder("heads")


def folder_for(checkpoint: Checkpoint, verifier: Decoder, tokenizer: Tokenizer) -> Path:
    """Return where the head of exactly this model is kept. Its relatives' are beside it."""
    name = f"{tokenizer.vocabulary_digest}-{verifier.digest()}-{checkpoint.weights_digest()}"
    return _of_shape(checkpoint) / name


def fitting_head(checkpoint: Checkpoint, verifier: Decoder, tokenizer: Tokenizer) -> Fitting | None:
    """Return this model's own head, or else that of a model with its shape and its tokenizer."""
    try:
        kept = [path.parent for path in _of_shape(checkpoint).glob("*/config.json")]
        kept.sort(key=lambda folder: -(folder / "config.json").stat().st_mtime)
    except OSError:
        kept = []
    found = []
    if kept:
        own = folder_for(checkpoint, verifier, tokenizer)
        vocabulary, norm, _ = own.name.split("-")
        related = [x for x in kept if x.name.startswith(vocabulary)]
        related.sort(key=lambda folder: norm not in folder.name)
        found = [Fitting(folder, False, folder == own) for folder in related]
    if (known := shaped_like(checkpoint.config)) and known.head:
        exact = known.digest == verifier.digest()
        if exact or known.vocabulary == tokenizer.vocabulary_digest:
            found.append(Fitting(known.head, True, exact))
    return max(found, key=lambda head: head.exact, default=None)


def _of_shape(checkpoint: Checkpoint) -> Path:
    config = checkpoint.config
    return root() / f"{config.hidden_size}x{config.num_layers}x{config.vocab_size}"

"""The heads that `jspec train` keeps in the user's cache, and finding one that fits a model."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax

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


def fitting_heads(
    checkpoint: Checkpoint, verifier: Decoder, tokenizer: Callable[[], Tokenizer]
) -> list[Fitting]:
    """Return the cache's best head and a bundled one, for this model or for a relative.

    A relative has the same shape and tokenizer. The model's own heads come first.
    """
    try:
        kept = [path.parent for path in _of_shape(checkpoint).glob("*/config.json")]
        kept.sort(key=lambda folder: -(folder / "config.json").stat().st_mtime)
    except OSError:
        kept = []
    found = []
    if kept and jax.process_count() == 1:  # Each host has a cache of its own.
        own = folder_for(checkpoint, verifier, tokenizer())
        vocabulary, norm, _ = own.name.split("-")
        related = [x for x in kept if x.name.startswith(vocabulary)]
        related.sort(key=lambda folder: (folder != own, norm not in folder.name))
        found = [Fitting(folder, False, folder == own) for folder in related[:1]]
    if (known := shaped_like(checkpoint.config)) and known.head:
        exact = known.digest == verifier.digest()
        if exact or known.vocabulary == tokenizer().vocabulary_digest:
            found.append(Fitting(known.head, True, exact))
    return sorted(found, key=lambda head: not head.exact)


def _of_shape(checkpoint: Checkpoint) -> Path:
    config = checkpoint.config
    return root() / f"{config.hidden_size}x{config.num_layers}x{config.vocab_size}"

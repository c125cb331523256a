"""Adapting a head that was trained on an unrotated model to that model's QuaRot checkpoint.

In a QuaRot checkpoint the residual stream is `h @ Q`, and each norm's weight is folded into the
matrices that follow it.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jspec.errors import JspecError
from jspec.models.config import HeadConfig
from jspec.models.decoder import Decoder
from jspec.models.matrices import Matrix, Unrotated

SAMPLE = 512  # rows that are compared
TOLERANCE = 0.1  # relative error, which allows for int8 rounding. Unrelated tables give about 1.


def plain_tables(config: HeadConfig, verifier: Decoder, needs_rows: bool) -> Matrix:
    """Return the un-rotated embedding, which for a tied model is also its `lm_head`."""
    assert verifier.rotation is not None
    if config.reads_final_state:
        raise JspecError(
            "This model was rotated by QuaRot, which folds its final norm away, so a head that "
            "reads the final state cannot serve it; use an EAGLE-3 head that taps layers."
        )
    if needs_rows and not _was_tied(verifier):
        raise JspecError(
            "This model was rotated by QuaRot, and its lm_head was not tied to its embedding, so "
            "the original lm_head is lost; use a head that has its own lm_head."
        )
    return Unrotated(verifier.embedding, verifier.rotation)


def _was_tied(verifier: Decoder) -> bool:
    """Return whether the LM head was tied to the embedding before the rotation.

    If so, each channel of the unrotated LM head is the embedding's, times the final norm's weight.
    """
    ids = np.linspace(0, verifier.config.vocab_size - 1, SAMPLE).astype(np.int32)
    tables = (
        x.select(ids).rows(jnp.arange(SAMPLE)) for x in (verifier.embedding, verifier.lm_head)
    )
    embedding, rows = (x @ np.asarray(verifier.rotation).T for x in jax.device_get(tuple(tables)))
    gains = (embedding * rows).sum(0) / np.maximum((embedding**2).sum(0), 1e-30)
    return bool(np.linalg.norm(rows - gains * embedding) < TOLERANCE * np.linalg.norm(rows))

"""Building a head from its own tensors, and from those that it shares with the verifier."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from jspec.checkpoints.builder import Builder
from jspec.checkpoints.quantization.scheme import Scheme
from jspec.checkpoints.tensors import Tensors
from jspec.drafters.block import BlockDrafter, BlockHead
from jspec.drafters.config import HeadConfig
from jspec.drafters.eagle import Eagle1Head, Eagle3Head, EagleDrafter, Head
from jspec.drafters.formats.block import build_block_head
from jspec.drafters.formats.config import LAYER
from jspec.drafters.head import HeadDrafter
from jspec.errors import JspecError
from jspec.families.common.assembly import build_attention, build_layers, build_part
from jspec.layers.decoder import Decoder
from jspec.layers.linear import RMSNorm
from jspec.ops.matrices import Dense, Matrix, Unrotated

INTEGER_TYPES = ("int64", "int32")


def build_head(config: HeadConfig, builder: Builder, verifier_norm: RMSNorm) -> Head | BlockHead:
    if config.block:
        return build_block_head(config, builder)
    layer = config.layer
    taps = len(config.taps)
    hidden = layer.hidden_size
    eps = layer.norm_eps
    width = config.verifier_hidden_size
    eagle1 = config.method == "eagle1"
    fc = None
    if eagle1 or not config.reads_final_state:
        fc = builder.linear({"fc": hidden}, 2 * hidden if eagle1 else taps * width, config.fc_bias)
    body = (
        config,
        build_attention(layer.attention, builder, LAYER, layer, hidden if eagle1 else 2 * hidden),
        build_part(layer.feed_forward, builder, LAYER, layer),
        build_layers(layer, builder, "layers", first=1),
    )
    if eagle1 and fc is not None:
        return Eagle1Head(body, verifier_norm=verifier_norm, fc=fc)
    sizes = {f"fc_norm.{index}": width for index in range(taps) if config.fc_norm}
    sizes |= {"input_norm": taps * width} if config.norm_before_fc else {}
    return Eagle3Head(
        body,
        feature_norms=[verifier_norm]
        if config.reads_final_state
        else [builder.norm(name, size, eps) for name, size in sizes.items()],
        fc=fc,
        embedding_norm=builder.norm(f"{LAYER}.input_layernorm", hidden, eps),
        hidden_norm=builder.norm(f"{LAYER}.hidden_norm", hidden, eps),
        norm=builder.norm("norm", hidden, eps),
    )


def borrows(config: HeadConfig, builder: Builder, name: str) -> bool:
    """Return whether the verifier supplies `embed_tokens` or `lm_head`."""
    return config.layer.hidden_size == config.verifier_hidden_size and not builder.has_matrix(name)


def build_drafter(
    config: HeadConfig, builder: Builder, verifier: Decoder, unrotate: bool
) -> HeadDrafter:
    """With `unrotate`, undo QuaRot's rotation on the features and tables from the verifier."""
    hidden = config.layer.hidden_size
    vocab = config.layer.vocab_size
    token_ids = read_token_ids(builder.tensors, config.draft_vocab_size, vocab)
    embedding = verifier.embedding
    rows = verifier.lm_head
    if unrotate:
        embedding = rows = plain_tables(config, verifier, borrows(config, builder, "lm_head"))
    if not borrows(config, builder, "embed_tokens"):
        embedding = builder.table("embed_tokens", vocab, hidden, multiplied=False)
    if not borrows(config, builder, "lm_head"):
        rows = builder.table("lm_head", len(token_ids), hidden)
    elif len(token_ids) < vocab:
        rows = draft_rows(rows, token_ids, builder.scheme)
    head = build_head(config, builder, verifier.norm)
    # These are unused: copies of the verifier's tensors that were saved for training, and the
    # vocabulary maps of a head whose vocabulary is not reduced.
    builder.tensors.discard("verifier_norm.weight", "verifier_lm_head.weight", "d2t", "t2d")
    kind = BlockDrafter if config.block else EagleDrafter
    return kind(head, embedding, rows, token_ids, verifier.rotation if unrotate else None)


def draft_rows(table: Matrix, token_ids: Int[Any, " W"], scheme: Scheme) -> Matrix:
    """Copy the LM head's rows for `token_ids`, and quantize them like the drafter's own weights."""
    rows = table.select(token_ids)
    return scheme.quantize(rows, rows.weight.shape[1]) if isinstance(rows, Dense) else rows


def read_token_ids(tensors: Tensors, size: int, vocab: int) -> Int[np.ndarray, " W"]:
    """Return the verifier's id for each draft id. `d2t` holds offsets, not ids."""
    if size == vocab:
        return np.arange(vocab)
    described = tensors.describe("d2t")
    ids = np.arange(size) + tensors.read("d2t", size, types=INTEGER_TYPES)
    if ids.min() < 0 or ids.max() >= vocab or len(set(ids)) < size:
        raise JspecError(f"{described} must hold offsets to distinct ids below {vocab}.")
    if "t2d" in tensors:
        kept = tensors.read("t2d", vocab, types=("bool", "uint8", *INTEGER_TYPES))
        if not np.array_equal(np.flatnonzero(kept), ids):
            raise JspecError(f"{described} and its t2d name different tokens.")
    return ids


SAMPLE = 512  # rows that are compared
TOLERANCE = 0.1  # relative error, which allows for int8 rounding. Unrelated tables give about 1.


def plain_tables(config: HeadConfig, verifier: Decoder, needs_rows: bool) -> Matrix:
    """Return the un-rotated embedding, which for a tied model is also its `lm_head`.

    In a QuaRot checkpoint the residual stream is `h @ Q`, and each norm's weight is folded into the
    matrices that follow it.
    """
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

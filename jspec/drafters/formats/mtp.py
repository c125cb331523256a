"""Loading the multi-token prediction (MTP) head that a model's own checkpoint holds."""

from dataclasses import replace

import numpy as np

from jspec.checkpoints.builder import Builder
from jspec.checkpoints.locations import by_leaf
from jspec.checkpoints.names import MTP
from jspec.checkpoints.quantization.choice import choose_scheme
from jspec.checkpoints.shards import Shards
from jspec.checkpoints.tensors import Tensors
from jspec.drafters.config import HeadConfig
from jspec.drafters.eagle import EagleDrafter, MtpHead
from jspec.drafters.formats.checkpoint import DrafterCheckpoint
from jspec.drafters.formats.layouts import HeadLayout
from jspec.errors import JspecError
from jspec.families.checkpoint import Checkpoint
from jspec.families.common.assembly import build_layers, stream_norm
from jspec.layers.config import DecoderConfig, LayerConfig
from jspec.layers.decoder import Decoder
from jspec.layers.linear import RMSNorm

LAYERS = f"{MTP}layers"


def has_mtp(model: Checkpoint) -> bool:
    return any(name.startswith(f"{MTP}fc.") for name in _own_tensors(model))


def _own_tensors(model: Checkpoint) -> Tensors:
    tensors = model.tensors()
    tensors.discard(*(name for name in tensors if not name.startswith(MTP)))
    return tensors


class MtpCheckpoint(DrafterCheckpoint):
    """Its files are the model's, so their `quantization_config` is its own too."""

    config: HeadConfig

    def __init__(self, model: Checkpoint, quantization: str | None = None):
        if not has_mtp(model):
            raise JspecError(
                f"The model in {model.source.folder} has no MTP head (no tensor {MTP}fc.weight). "
                'transformers drops it on saving. Use drafter="ngram", or give a head.'
            )
        self._model = model
        self.source = model.source
        self.layout = HeadLayout.MTP
        self.quantization = quantization
        self.overrides = {}
        self.assumed = []
        self.scheme = choose_scheme(model.source, quantization)
        self.config = mtp_config(model.config)

    def load(self, verifier: Decoder) -> EagleDrafter:
        if verifier.rotation is not None:
            raise JspecError("The MTP head of a model that QuaRot has rotated is not supported.")
        tensors = _own_tensors(self._model)
        builder = Builder(tensors, verifier.dtype, self.scheme, Shards(verifier.mesh))
        with builder.building("Loading the drafter"):
            drafter = build_mtp(self.config, builder, verifier)
        self.locations = by_leaf(builder.locations, drafter)
        return drafter


def mtp_config(model: DecoderConfig) -> HeadConfig:
    """The head is one layer like the model's last, and always has full attention."""
    attention = replace(model.attention, window=None)
    layer = replace(model, layers=(LayerConfig(attention, model.feed_forward),))
    final = (model.num_layers,)
    width = model.hidden_size
    return HeadConfig("mtp", layer, final, True, width, model.vocab_size, False, norm_output=True)


def build_mtp(config: HeadConfig, builder: Builder, verifier: Decoder) -> EagleDrafter:
    head = build_mtp_head(config, builder, verifier.norm)
    token_ids = np.arange(config.layer.vocab_size)
    return EagleDrafter(head, verifier.embedding, verifier.lm_head, token_ids)


def build_mtp_head(config: HeadConfig, builder: Builder, verifier_norm: RMSNorm) -> MtpHead:
    shape = config.layer
    hidden = config.layer.hidden_size
    (layer,) = build_layers(shape, builder, LAYERS)
    return MtpHead(
        (config, layer.mixer, layer.feed_forward, ()),
        verifier_norm=verifier_norm,
        embedding_norm=stream_norm(builder, f"{MTP}pre_fc_norm_embedding", shape),
        hidden_norm=stream_norm(builder, f"{MTP}pre_fc_norm_hidden", shape),
        fc=builder.linear({f"{MTP}fc": hidden}, 2 * hidden),
        input_norm=layer.norm,
        norm=stream_norm(builder, f"{MTP}norm", shape),
    )

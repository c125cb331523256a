"""Loading the model's own files again in 4 bits, to draft for it."""

from dataclasses import replace

from jspec.checkpoints.builder import Builder
from jspec.checkpoints.locations import by_leaf
from jspec.checkpoints.names import EMBEDDING, MTP, SIDE_EMBEDDING, VISUAL, drop_tied_copy
from jspec.checkpoints.quantization.scheme import AtLoad
from jspec.checkpoints.shards import Shards
from jspec.drafters.draft_model import SelfDrafter
from jspec.drafters.formats.checkpoint import DrafterCheckpoint
from jspec.drafters.formats.layouts import HeadLayout
from jspec.errors import JspecError
from jspec.families.checkpoint import Checkpoint
from jspec.families.common.assembly import build_decoder
from jspec.layers.decoder import Decoder


def refusal(model: Checkpoint, quantization: str = "int4") -> str | None:
    """Return why a quantized copy cannot draft for this model, if it cannot."""
    if not model.config.paged:
        return "its recurrent layers cannot be rolled back for a draft model"
    if model.scheme.label and not isinstance(model.scheme, AtLoad):
        return "its checkpoint is already quantized"
    if model.scheme.label in ("int4", quantization):
        return f"it runs in {model.scheme.label}, so the copy would be no faster"
    return None


class SelfCheckpoint(DrafterCheckpoint):
    def __init__(self, model: Checkpoint, quantization: str | None = None):
        self.quantization = quantization or "int4"
        if reason := refusal(model, self.quantization):
            raise JspecError(f'drafter="self" cannot serve this model: {reason}.')
        self._model = model
        self.source = model.source
        self.layout = HeadLayout.MODEL
        self.overrides = {}
        self.assumed = []
        self.scheme = AtLoad(self.quantization)
        self.config = model.config

    def load(self, verifier: Decoder) -> SelfDrafter:
        config = self._model.config
        tensors = self._model.tensors()
        if config.tied_head:
            drop_tied_copy(tensors)
        tensors.discard_under(VISUAL, MTP, *SIDE_EMBEDDING)
        builder = Builder(tensors, verifier.dtype, self.scheme, Shards(verifier.mesh))
        with builder.building("Loading the drafter"):
            copy = build_decoder(replace(config, side_embedding=None), builder)
        if copy.head is not None:  # The table is only looked up, so the verifier's serves.
            del builder.locations[EMBEDDING]
            copy.embedding = verifier.embedding
        copy.side_embedding = verifier.side_embedding
        drafter = SelfDrafter(copy, config.vocab_size)
        self.locations = by_leaf(builder.locations, drafter)
        return drafter

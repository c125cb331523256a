"""Loading a drafter from its own files. It never sees the verifier's quantization."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jspec.checkpoints.adapter import locate_with_adapter
from jspec.checkpoints.builder import Builder
from jspec.checkpoints.hub import Source, read_json
from jspec.checkpoints.locations import Locations, by_leaf
from jspec.checkpoints.names import MTP, VISUAL
from jspec.checkpoints.quantization.choice import choose_scheme
from jspec.checkpoints.shards import Shards
from jspec.checkpoints.tensors import Tensors
from jspec.drafters.base import Drafter
from jspec.drafters.config import HeadConfig
from jspec.drafters.draft_model import ModelDrafter
from jspec.drafters.formats import layouts
from jspec.drafters.formats.build import borrows, build_drafter, draft_rows
from jspec.drafters.formats.config import head_config
from jspec.drafters.formats.overrides import (
    BEFORE_DEEPSTACK,
    Readings,
    check_overrides,
    deepstack_readings,
    open_readings,
)
from jspec.drafters.head import HeadDrafter
from jspec.errors import JspecError, check_flag, located
from jspec.families import model_config
from jspec.families.checkpoint import model_tensors, with_adapter
from jspec.families.common.assembly import build_decoder
from jspec.layers.config import DecoderConfig
from jspec.layers.decoder import Decoder
from jspec.ops.matrices import Matrix, Unrotated

BORROWABLE = {"embed_tokens": "embedding", "lm_head": "lm_head"}
MASK_FILE = "mask_embedding.pt"  # In vLLM it replaces the mask token's embedding.


class DrafterCheckpoint:
    """A head or a draft model, checked against the verifier's config before any weight is read."""

    readings: Sequence[Readings] = ()  # of each setting that the head's config leaves open
    expects_other_weights = False  # whether it is known to be a relative's, and so needs no warning
    locations: Locations  # of the loaded drafter's tensors
    copies_rows = False  # whether it holds a copy of some rows of the verifier's `lm_head`

    def __init__(
        self,
        name: str | os.PathLike[str] | Source,
        verifier: DecoderConfig,
        quantization: str | None = None,
        overrides: Mapping[str, Any] | None = None,
    ):
        self.source, self._adapter = locate_with_adapter(name, "drafter")
        self.quantization = quantization
        self.overrides = dict(overrides or {})
        self._verifier = verifier
        where = str(self.source.config_file)
        raw = self.written = read_json(self.source.config_file)
        with located(where):
            layouts.refuse_other_algorithms(raw)
        spellings = partial(layouts.spellings, verifier_depth=verifier.num_layers)
        self.scheme = choose_scheme(self.source, quantization, spellings)
        tensors = Tensors.of(self.source)
        tensors.discard_under(MTP)  # A whole model may have them.
        with located(str(self.source.folder)):
            self.layout = layouts.find_layout(raw, tensors)
        check_overrides(self.overrides, self.layout, verifier.num_layers)
        self.config: HeadConfig | DecoderConfig
        self.assumed: list[str] = []
        self.made_for = raw.get("jspec_verifier_digest")
        with located(where):
            if self.layout is layouts.HeadLayout.MODEL:
                self.config = with_adapter(model_config(raw), self._adapter)
                if not self.config.paged:
                    raise JspecError(
                        "A model with Gated DeltaNet layers cannot be a draft model; use the "
                        'model\'s own head (drafter="mtp"), a block head, or "ngram".'
                    )
                return
            if self._adapter:
                raise JspecError("An adapter beside a head is not supported; merge it first.")
            tensors.rename(layouts.common_name)
            config, self.assumed = head_config(raw, self.layout, verifier, tensors, overrides)
        if config.block and (self.source.folder / MASK_FILE).exists():
            raise JspecError(f"A head with its own {MASK_FILE} is not supported.")
        self.readings = open_readings(raw, self.layout, config, verifier.num_layers, self.overrides)
        stated = {**raw, **self.overrides}
        if verifier.side_width and verifier.side_embedding is None:
            before = check_flag(BEFORE_DEEPSTACK, stated.get(BEFORE_DEEPSTACK, False))
            config = replace(config, taps_before_deepstack=before)
            self.readings = [*self.readings, *deepstack_readings(stated, config)]
        elif BEFORE_DEEPSTACK in self.overrides:
            raise JspecError(f"{BEFORE_DEEPSTACK} is only for a model with deepstack features.")
        self.config = config
        builder = Builder(tensors, "float32")
        borrowed = [module for module in BORROWABLE if borrows(config, builder, module)]
        self.assumed += [f"{x} is absent: the model's {BORROWABLE[x]}" for x in borrowed]
        self.copies_rows = "lm_head" in borrowed and config.draft_vocab_size < verifier.vocab_size
        self.name_in_file = tensors.name_in_file

    @property
    def open_settings(self) -> list[str]:
        return [key for group in self.readings for key in group[0]]

    def with_overrides(self, overrides: Mapping[str, Any]) -> "DrafterCheckpoint":
        """Return the same head, with these overrides in the place of its own."""
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # shown already
            return type(self)(self.source, self._verifier, self.quantization, overrides)

    def with_reading(self, reading: Mapping[str, Any]) -> "DrafterCheckpoint":
        return self.with_overrides({**reading, **self.overrides}) if reading else self

    def load(self, verifier: Decoder) -> Drafter:
        builder = partial(
            Builder, dtype=verifier.dtype, scheme=self.scheme, shards=Shards(verifier.mesh)
        )
        if isinstance(self.config, DecoderConfig):
            tensors = model_tensors(self.source, self._adapter, self.config)
            # It drafts from text.
            tensors.discard_under(VISUAL, MTP)
            with (built := builder(tensors)).building("Loading the drafter"):
                return ModelDrafter(build_decoder(self.config, built), verifier.config.vocab_size)
        unrotate = self.needs_unrotating(verifier.digest(), verifier.rotation is not None)
        tensors = Tensors.of(self.source)
        tensors.rename(layouts.common_name)
        with (built := builder(tensors)).building("Loading the drafter"):
            head = build_drafter(self.config, built, verifier, unrotate)
        self.locations = by_leaf(built.locations, head)
        return head

    def copied_rows(self, head: HeadDrafter, verifier: Decoder) -> Matrix:
        table = verifier.lm_head
        if head.rotation is not None:
            table = Unrotated(verifier.embedding, head.rotation)
        return draft_rows(table, head.token_ids[...], self.scheme)

    def needs_unrotating(self, verifier_digest: str, rotated: bool) -> bool:
        """Return whether QuaRot must be undone for this head. Warn if it is for other weights."""
        if self.made_for == verifier_digest:
            return False
        if self.made_for and not rotated and not self.expects_other_weights:
            warnings.warn(
                f"The head in {self.source.folder} was trained for another model of this shape; "
                "expect lower acceptance.",
                stacklevel=2,
            )
        return rotated

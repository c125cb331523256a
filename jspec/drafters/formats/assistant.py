"""Loading Gemma 4's assistant."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jspec.checkpoints.builder import Builder
from jspec.checkpoints.hub import Source, read_json
from jspec.checkpoints.locations import by_leaf
from jspec.checkpoints.names import drop_tied_copy
from jspec.checkpoints.quantization.choice import choose_scheme
from jspec.checkpoints.shards import Shards
from jspec.drafters.assistant import AssistantDrafter, Clusters
from jspec.drafters.config import HeadConfig
from jspec.drafters.formats.build import INTEGER_TYPES
from jspec.drafters.formats.checkpoint import DrafterCheckpoint
from jspec.drafters.formats.layouts import HeadLayout
from jspec.errors import JspecError, check_choice, check_int, check_object, located
from jspec.families import decoder_config
from jspec.families.checkpoint import model_tensors
from jspec.families.common.assembly import build_decoder
from jspec.layers.config import DecoderConfig
from jspec.layers.decoder import Decoder

# The model type of each kind of assistant's layers
TYPES = {"gemma4_assistant": "gemma4", "gemma4_unified_assistant": "gemma4_unified"}
# With n tokens cached, transformers drafts at position n, and SGLang at n - 1.
POSITION = "position_offset"
OFFSETS = (0, -1)


def is_assistant(source: Source) -> bool:
    return str(read_json(source.config_file).get("model_type")) in TYPES


class AssistantCheckpoint(DrafterCheckpoint):
    config: HeadConfig

    def __init__(
        self,
        source: Source,
        verifier: DecoderConfig,
        quantization: str | None = None,
        overrides: Mapping[str, Any] | None = None,
    ):
        self.source = source
        self.layout = HeadLayout.ASSISTANT
        self.quantization = quantization
        self.overrides = dict(overrides or {})
        self.assumed = []
        self._verifier = verifier
        self.written = read_json(source.config_file)
        self.scheme = choose_scheme(source, quantization)
        with located("drafter_overrides"):
            for key in self.overrides:
                check_choice("For an assistant, each key", key, [POSITION])
            offset = check_int(POSITION, self.overrides.get(POSITION, 0), -1, 0)
        if not self.overrides:
            self.readings = [[{POSITION: x} for x in OFFSETS]]
        with located(str(source.config_file)):
            self.config = assistant_config(self.written, verifier, offset)

    def load(self, verifier: Decoder) -> AssistantDrafter:
        tensors = model_tensors(self.source, None, self.config.layer)
        drop_tied_copy(tensors)
        builder = Builder(tensors, verifier.dtype, self.scheme, Shards(verifier.mesh))
        with builder.building("Loading the drafter"), located(str(self.source.config_file)):
            drafter = build_assistant(self.config, self.written, builder, verifier)
        self.locations = by_leaf(builder.locations, drafter)
        return drafter


def assistant_config(
    written: Mapping[str, Any], verifier: DecoderConfig, offset: int
) -> HeadConfig:
    text = dict(check_object("text_config", written.get("text_config")))
    text["model_type"] = TYPES[written["model_type"]]
    text["num_kv_shared_layers"] = text.get("num_hidden_layers")
    text["tie_word_embeddings"] = written.get("tie_word_embeddings", True)
    layer = decoder_config(text | {"hidden_size_per_layer_input": 0})
    width = written.get("backbone_hidden_size", 1536)

    def entries(config: DecoderConfig) -> set[object]:
        return {(x.layout.slides, *x.heads[1:]) for x in config.attention_layers.values()}

    sizes = (verifier.hidden_size, verifier.vocab_size)
    if (width, layer.vocab_size) != sizes or not entries(layer) <= entries(verifier):
        raise JspecError(
            f"This assistant is for another model, a Gemma 4 of width {width!r:.20} with "
            f"{layer.vocab_size} tokens and the same KV heads. Use this model's own."
        )
    # As in transformers, a window holds one key more. The cache keeps none beyond that.
    longest = verifier.longest_window or 0
    layer = layer.with_windows([x and min(x, longest) + 1 for x in layer.windows])
    config = HeadConfig("assistant", layer, (verifier.num_layers,), True, *sizes, False)
    return replace(config, position_offset=offset)


def build_assistant(
    config: HeadConfig, written: Mapping[str, Any], builder: Builder, verifier: Decoder
) -> AssistantDrafter:
    width = config.layer.hidden_size
    outer = config.verifier_hidden_size
    before = builder.linear({"pre_projection": width}, 2 * outer)
    after = builder.linear({"post_projection": outer}, width)
    clusters = None
    if written.get("use_ordered_embeddings"):
        clusters = _clusters(written, builder, config.layer)
    model = build_decoder(config.layer, builder)
    return AssistantDrafter(config, verifier, model, (before, after), clusters)


def _clusters(written: Mapping[str, Any], builder: Builder, layer: DecoderConfig) -> Clusters:
    vocab = layer.vocab_size
    count = check_int("num_centroids", written.get("num_centroids", 2048), 1, vocab)
    key = "centroid_intermediate_top_k"
    chosen = check_int(key, written.get(key, 32), 1, count)
    order = builder.tensors.read("masked_embedding.token_ordering", vocab, types=INTEGER_TYPES)
    if vocab % count or order.min() < 0 or order.max() >= vocab:
        raise JspecError(f"token_ordering must hold {count} equal clusters of ids below {vocab}.")
    centroids = builder.router("masked_embedding.centroids", count, layer.hidden_size)
    return Clusters(
        centroids, builder.shards.place(order.astype(np.int32).reshape(count, -1)), chosen
    )

"""The static description of a model: a config for each of its layers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from jspec.ops.attention import HeadShape, Rope
from jspec.stores.base import Layout
from jspec.stores.pages import PageLayout


class MixerConfig(Protocol):
    """Of the part of a layer that looks at other tokens."""

    @property
    def rope(self) -> Rope: ...

    @property
    def layout(self) -> Layout: ...

    @property
    def borrows(self) -> bool:
        """Whether it stores nothing, and reads what the last layer of its layout has stored."""


@dataclass(frozen=True)
class AttentionConfig:
    heads: HeadShape
    rope: Rope
    window: int | None = None  # how many tokens it sees, its own included
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norms: Literal["head", "whole"] | None = None  # RMS norms before the rotation
    gated: bool = False  # `q_proj` also gives a sigmoid gate for each head's output
    rope_interleaved: bool = False  # whether RoPE pairs neighbouring channels, not the two halves
    sinks: bool = False
    borrows: bool = False

    @property
    def layout(self) -> PageLayout:
        return PageLayout(self.heads, self.window is not None)


@dataclass(frozen=True)
class MlpConfig:
    width: int
    bias: bool = False


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    active: int  # experts per token
    width: int
    sigmoid: bool  # sigmoid routing, with a bias that only affects selection; else softmax
    normed: bool  # whether the chosen scores are divided by their sum
    shared_width: int = 0  # of an expert that every token runs, behind a sigmoid gate


@dataclass(frozen=True)
class LayerConfig:
    mixer: MixerConfig
    feed_forward: MlpConfig | ExpertsConfig


@dataclass(frozen=True)
class DecoderConfig:
    family: str  # the name of its file in `jspec.families`
    vocab_size: int
    hidden_size: int
    max_positions: int
    tied_head: bool
    layers: tuple[LayerConfig, ...]
    norm_eps: float
    norm_offset: float = 0.0  # that is added to a norm's stored weights
    embedding_scale: float = 1.0
    softcap: float | None = None  # of the logits
    side_width: int = 0  # of what each layer may get beside the residual stream. See `Decoder`.
    side_embedding: object = None  # the config of what computes that from the tokens

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def paged(self) -> bool:
        """Whether every store is. See `Store`."""
        return all(layer.mixer.layout.paged for layer in self.layers)

    @property
    def attention_layers(self) -> dict[int, AttentionConfig]:
        mixers = enumerate(layer.mixer for layer in self.layers)
        return {index: x for index, x in mixers if isinstance(x, AttentionConfig)}

    @property
    def attention(self) -> AttentionConfig:
        """That of the first layer that has one."""
        return next(iter(self.attention_layers.values()))

    @property
    def feed_forward(self) -> MlpConfig | ExpertsConfig:
        """The experts, if any layer has them."""
        configs = [layer.feed_forward for layer in self.layers]
        return next((x for x in configs if isinstance(x, ExpertsConfig)), configs[0])

    @property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(x.window for x in self.attention_layers.values())

    @property
    def longest_window(self) -> int | None:
        return max(filter(None, self.windows), default=None)

    def with_windows(self, windows: Sequence[int | None]) -> "DecoderConfig":
        layers = list(self.layers)
        for (index, attention), window in zip(self.attention_layers.items(), windows, strict=True):
            layers[index] = replace(layers[index], mixer=replace(attention, window=window))
        return replace(self, layers=tuple(layers))

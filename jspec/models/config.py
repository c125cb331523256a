"""The static description of a model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    max_positions: int
    rope_frequencies: tuple[float, ...]  # radians per position, one for each pair of channels
    attention_bias: bool = False
    mlp_bias: bool = False
    tied_head: bool = False


@dataclass(frozen=True)
class Eagle3Config:
    layer: DecoderConfig
    taps: tuple[int, ...]  # the verifier's layer boundaries, as `Decoder` counts them
    verifier_hidden_size: int
    draft_vocab_size: int
    window: int | None
    norm_before_residual: bool
    norm_before_fc: bool
    fc_norm: bool
    norm_output: bool

"""The static description of a model."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class HeadShape(NamedTuple):
    queries: int
    keys: int
    dim: int


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    active: int  # experts per token
    width: int
    layers: tuple[int, ...]  # the MoE layers; the others have a dense MLP
    sigmoid: bool  # sigmoid routing, with a bias that only affects selection; else softmax
    normed: bool  # whether the chosen scores are divided by their sum
    shared_width: int = 0  # of an expert that every token runs, behind a sigmoid gate


@dataclass(frozen=True)
class RecurrentConfig:
    layers: tuple[int, ...]  # the Gated DeltaNet layers; the others have attention
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel_size: int
    interleaved: bool  # whether the projections' rows are grouped by key head, as in Qwen3-Next

    @property
    def channels(self) -> int:
        """Of the convolution, which covers q, k and v."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True)
class VisionConfig:
    image_token_id: int
    depth: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    patch_shape: tuple[int, int, int, int]  # colours, frames, rows and columns
    merge: int  # patches merged into one token, along each side
    window_tokens: int  # tokens along each side of an attention window
    whole_image_blocks: tuple[int, ...]
    rope_theta: float


@dataclass(frozen=True)
class DecoderConfig:
    """In a built model, the counts of heads are those of one shard."""

    family: str  # transformers' `model_type`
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
    rope_scale: float  # multiplies the rotated queries and keys
    rope_sections: tuple[int, ...]  # M-RoPE: how many frequencies follow each axis in turn
    windows: tuple[int | None, ...]  # how many tokens each layer sees, its own included
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norms: Literal["head", "whole"] | None  # RMS norms before the rotation
    tied_head: bool
    experts: ExpertsConfig | None
    recurrent: RecurrentConfig | None = None
    gated_attention: bool = False  # `q_proj` also gives a sigmoid gate for each head's output
    norm_offset: float = 0.0  # that is added to a norm's stored weights
    rope_interleaved: bool = False  # whether RoPE pairs neighbouring channels, not the two halves

    @property
    def heads(self) -> HeadShape:
        return HeadShape(self.num_heads, self.num_kv_heads, self.head_dim)


@dataclass(frozen=True)
class BlockConfig:
    size: int  # slots: the anchor, and then mask tokens
    mask_token_id: int
    from_anchor: bool  # whether each slot predicts the next token; else it fills in its own mask
    causal: tuple[bool, ...]  # for each layer, inside the block
    embedding_scale: float
    output_multiplier: float
    softcap: float  # 0 for none
    markov_rank: int  # 0 for none
    markov_kind: str
    confidence: Literal["alone", "with markov"] | None  # what a confidence head reads

    @property
    def drafts(self) -> int:
        return self.size - (not self.from_anchor)


@dataclass(frozen=True)
class HeadConfig:
    method: Literal["eagle1", "eagle3", "dflash", "dspark", "mtp"]
    layer: DecoderConfig
    taps: tuple[int, ...]  # the hidden states that the head reads; `b` is the input of layer `b`
    reads_final_state: bool  # whether it reads only the output of the verifier's final norm
    verifier_hidden_size: int
    draft_vocab_size: int
    fc_bias: bool
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    block: BlockConfig | None = None

"""The static description of a head."""

from dataclasses import dataclass
from typing import Literal

from jspec.layers.config import DecoderConfig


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
    method: Literal["eagle1", "eagle3", "dflash", "dspark", "mtp", "assistant"]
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
    taps_before_deepstack: bool = False  # as transformers records them; vLLM's come after
    position_offset: int = 0  # of an assistant's drafts, from the count of cached tokens

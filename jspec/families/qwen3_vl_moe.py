"""Qwen3-VL with the experts of Qwen3."""

from dataclasses import replace

from jspec.families import qwen3_moe, qwen3_vl
from jspec.families.common.config import Keys
from jspec.layers.config import DecoderConfig


def read(keys: Keys) -> DecoderConfig:
    keys.update(norm_topk_prob=True, use_sliding_window=False)  # This family has no such keys.
    return qwen3_vl.with_deepstack(qwen3_moe.read(qwen3_vl.interleave(keys)))


FAMILY = replace(
    qwen3_vl.FAMILY,
    read=read,
    defaults={
        **qwen3_vl.FAMILY.defaults,
        "head_dim": None,
        "tie_word_embeddings": True,
        "num_key_value_heads": 16,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
    },
)

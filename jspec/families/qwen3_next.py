"""Qwen3-Next: Qwen3.5's layers, with experts, a shared expert, and interleaved projections."""

from jspec.families import qwen2, qwen3_5, qwen3_moe
from jspec.families.common.config import Family, Keys
from jspec.layers.config import DecoderConfig


def read(keys: Keys, interleaved: bool = True) -> DecoderConfig:
    feed_forwards = qwen3_moe.feed_forwards(keys, keys.size("shared_expert_intermediate_size"))
    return qwen3_5.hybrid(keys, feed_forwards, interleaved)


FAMILY = Family(
    read,
    defaults={
        **qwen3_5.FAMILY.defaults,
        "num_key_value_heads": 2,
        "intermediate_size": 5632,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "norm_topk_prob": True,
        "num_experts": 512,
        "num_experts_per_tok": 10,
    },
    partial_rope=True,
    tokenizer=qwen2.TOKENIZER,
)

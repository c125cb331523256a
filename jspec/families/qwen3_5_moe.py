"""Qwen3.5's text model with the experts of Qwen3-Next."""

from dataclasses import replace

from jspec.families import qwen3_5, qwen3_next
from jspec.families.common.config import Keys
from jspec.layers.config import DecoderConfig


def read(keys: Keys) -> DecoderConfig:
    keys["norm_topk_prob"] = True  # This family has no such key.
    return qwen3_next.read(keys, interleaved=False)


FAMILY = replace(
    qwen3_5.FAMILY,
    read=read,
    defaults={**qwen3_next.FAMILY.defaults, "num_experts": 256, "num_experts_per_tok": 8},
    overrules_tokenizer=("qwen3_5_moe", "qwen3_5_moe_text"),
)

"""Qwen3: Llama with an RMS norm on each query head and key head."""

from jspec.families import qwen2
from jspec.families.common.config import Family, Keys, SmallModel
from jspec.layers.config import DecoderConfig, LayerConfig


def read(keys: Keys) -> DecoderConfig:
    attention = keys.attention(bias=keys.flag("attention_bias"), qk_norms="head")
    return qwen2.with_windows(keys.decoder([LayerConfig(attention, keys.mlp())] * keys.depth), keys)


FAMILY = Family(
    read,
    defaults=qwen2.DEFAULTS | {"head_dim": 128},
    tokenizer=qwen2.TOKENIZER,
    # as AngelSlim's README lists them
    published_heads={f"qwen3-{n}b": f"AngelSlim/Qwen3-{n}B_eagle3" for n in (1.7, 4, 8, 14, 32)},
    small_models={151936: SmallModel("Qwen/Qwen3-0.6B", 1024, 28)},
)

"""Mistral: Llama without biases, and with a sliding window if its config names one."""

from jspec.families.common.config import Family, Keys
from jspec.layers.config import DecoderConfig, LayerConfig


def read(keys: Keys) -> DecoderConfig:
    config = keys.decoder([LayerConfig(keys.attention(), keys.mlp())] * keys.depth)
    return config if keys["sliding_window"] is None else config.with_windows(keys.windows())


FAMILY = Family(
    read,
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 2**17, "sliding_window": 4096},
    overrules_tokenizer=("mistral",),
)

"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from jspec.families.common.config import Family, Keys, SmallModel
from jspec.layers.config import DecoderConfig, LayerConfig

DEFAULTS = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
TOKENIZER = "Qwen2Tokenizer"


def read(keys: Keys) -> DecoderConfig:
    layer = LayerConfig(keys.attention(qkv_bias=True), keys.mlp())
    return with_windows(keys.decoder([layer] * keys.depth), keys)


def with_windows(config: DecoderConfig, keys: Keys) -> DecoderConfig:
    """Qwen's configs name a window even when they do not use it."""
    if not keys.flag("use_sliding_window") or keys["sliding_window"] is None:
        return config
    return config.with_windows(keys.windows(lambda i: i >= keys.size("max_window_layers", least=0)))


FAMILY = Family(
    read,
    DEFAULTS,
    tokenizer=TOKENIZER,
    overrules_tokenizer=("qwen2",),
    # as the EAGLE repository lists them
    published_heads={f"qwen2-{n}b-instruct": f"yuhuili/EAGLE-Qwen2-{n}B-Instruct" for n in (7, 72)},
    small_models=dict.fromkeys((151936, 152064), SmallModel("Qwen/Qwen2.5-0.5B-Instruct", 896, 24)),
)

"""SmolLM3: Llama, in which some layers have no RoPE."""

from dataclasses import replace

from jspec.errors import JspecError
from jspec.families import llama
from jspec.families.common.config import Family, Keys
from jspec.layers.config import DecoderConfig, LayerConfig
from jspec.ops.attention import Rope


def read(keys: Keys) -> DecoderConfig:
    config = llama.read(keys)
    rotates = keys.get("no_rope_layers")  # Despite the name, 1 means that the layer has RoPE.
    if rotates is None:
        interval = keys.size("no_rope_layer_interval")
        rotates = [(index + 1) % interval for index in range(keys.depth)]
    if not isinstance(rotates, list) or len(rotates) < keys.depth:
        raise JspecError(f"no_rope_layers must list {keys.depth} layers, not {rotates!r}.")
    without_rope = LayerConfig(replace(config.attention, rope=Rope()), config.feed_forward)
    layers = (x if rotates[index] else without_rope for index, x in enumerate(config.layers))
    config = replace(config, layers=tuple(layers))
    slides = keys.flag("use_sliding_window") and keys.flag("sliding_window")
    return config.with_windows(keys.windows(lambda index: slides and not rotates[index]))


FAMILY = Family(
    read,
    defaults={
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "no_rope_layer_interval": 4,
        "tie_word_embeddings": True,
    },
)

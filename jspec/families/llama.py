"""Llama 2 and 3, and the models that reuse its architecture, such as SmolLM2."""

from jspec.families.common.config import Family, Keys, SmallModel
from jspec.families.known_models import SMOLLM2_135M
from jspec.layers.config import DecoderConfig, LayerConfig


def read(keys: Keys) -> DecoderConfig:
    attention = keys.attention(bias=keys.flag("attention_bias"))
    return keys.decoder([LayerConfig(attention, keys.mlp(keys.flag("mlp_bias")))] * keys.depth)


FAMILY = Family(
    read,
    defaults={"max_position_embeddings": 2048},
    published_heads={  # as the EAGLE repository lists them
        r"llama-3\.1-8b-instruct": "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B",
        r"llama-3\.3-70b-instruct": "yuhuili/EAGLE3-LLaMA3.3-Instruct-70B",
        r"llama-3-8b-instruct": "yuhuili/EAGLE-LLaMA3-Instruct-8B",
        r"llama-3-70b-instruct": "yuhuili/EAGLE-LLaMA3-Instruct-70B",
        r"deepseek-r1-distill-llama-8b": "yuhuili/EAGLE3-DeepSeek-R1-Distill-LLaMA-8B",
        **{f"llama-2-{n}b-chat": f"yuhuili/EAGLE-llama2-chat-{n}B" for n in (7, 13, 70)},
    },
    small_models={
        SMOLLM2_135M.vocab_size: SmallModel(*SMOLLM2_135M[:3]),
        128256: SmallModel("meta-llama/Llama-3.2-1B-Instruct", 2048, 16),
    },
)

"""MiniMax-M2: experts with sigmoid routing, partial RoPE, and one norm over all the heads."""

from jspec.checkpoints.names import Naming
from jspec.families.common.config import Family, Keys
from jspec.layers.config import DecoderConfig, LayerConfig


def read(keys: Keys) -> DecoderConfig:
    if keys.flag("rotary_dim"):
        keys.setdefault("partial_rotary_factor", keys.size("rotary_dim") / keys.heads.dim)
    experts = keys.experts("intermediate_size", sigmoid=True, normed=True)
    return keys.decoder([LayerConfig(keys.attention(qk_norms="whole"), experts)] * keys.depth)


FAMILY = Family(
    read,
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 196608,
        "rope_theta": 5e6,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    },
    partial_rope=True,
    naming=Naming(
        renamed={
            r"\.block_sparse_moe\.": ".mlp.",
            r"\.w1\.": ".gate_proj.",
            r"\.w3\.": ".up_proj.",
            r"\.w2\.": ".down_proj.",
        }
    ),
    overrules_tokenizer=("minimax_m2",),
)

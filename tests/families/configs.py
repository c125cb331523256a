"""A tiny config for each family. `test_every_family.py` takes each through all its checks."""

import copy

from oracles.reference import model_class

from jspec.families import FAMILIES
from tests import tiny, tiny_hybrid, tiny_vision

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
SLIDING = {"use_sliding_window": True, "sliding_window": 5}
GEMMA = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "sliding_window": 7,
    "head_dim": 8,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
    "tie_word_embeddings": True,
}
PER_LAYER = {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": tiny.VOCAB}
ONE_KEY = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
FEW_EXPERTS = {"num_experts": 4, "moe_intermediate_size": 8}
CONFIGS = {
    "llama 3": {"tie_word_embeddings": True, "rope_parameters": LLAMA3},
    "biases": {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "num_key_value_heads": 4},
    "linear": {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0}},
    "yarn": {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False}},
    "mistral": {"model_type": "mistral", "sliding_window": 7, "head_dim": 16},
    "qwen2": {"model_type": "qwen2", "sliding_window": 3, "rope_parameters": YARN},
    "qwen2 sliding": {"model_type": "qwen2", **SLIDING, "max_window_layers": 1},
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
    "qwen3 sliding": {
        "model_type": "qwen3",
        "attention_bias": True,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        **SLIDING,
    },
    "qwen3 experts": {
        "model_type": "qwen3_moe",
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 16,
        "mlp_only_layers": [1],
        "norm_topk_prob": True,
    },
    "qwen3 sparse step": {"model_type": "qwen3_moe", "num_experts": 9, "moe_intermediate_size": 8}
    | {"decoder_sparse_step": 2, **SLIDING},
    "minimax": {"model_type": "minimax_m2", "head_dim": 16, "rotary_dim": 4}
    | {"num_local_experts": 8, "num_experts_per_tok": 2},
    **{f"hybrid {name}": tiny_hybrid.COMMON | x for name, x in tiny_hybrid.FAMILIES.items()},
    "qwen2.5-vl": tiny_vision.CONFIG,
    "smolvlm": {
        "model_type": "idefics3",
        "text_config": {"pad_token_id": 0},
        "vision_config": {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
        | {"num_hidden_layers": 2, "image_size": 24, "patch_size": 4},
        "image_token_id": 258,
        "pad_token_id": 0,
    },
    "gemma 4": GEMMA | PER_LAYER | {"num_kv_shared_layers": 3, "use_double_wide_mlp": True},
    "gemma 4 experts": {
        "model_type": "gemma4",
        "text_config": GEMMA
        | ONE_KEY
        | FEW_EXPERTS
        | {"enable_moe_block": True, "top_k_experts": 2},
        "vision_config": {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        | {"num_attention_heads": 1, "num_key_value_heads": 1, "position_embedding_size": 4},
    },
    "gemma 4 unified": GEMMA | ONE_KEY | {"model_type": "gemma4_unified_text"},
    "gpt-oss": {"model_type": "gpt_oss", "head_dim": 8, "sliding_window": 5, "swiglu_limit": 1.0}
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32},
    "qwen3-vl": tiny_vision.qwen3("qwen3_vl"),
    "qwen3-vl experts": tiny_vision.qwen3("qwen3_vl_moe", **FEW_EXPERTS, num_experts_per_tok=2),
    "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 2, "pad_token_id": 0, **SLIDING},
}
# The first config of each family
FIRSTS = {FAMILIES[x.get("model_type", "llama")]: name for name, x in reversed(CONFIGS.items())}


def save_with_transformers(folder, name, max_shard_size="50KB", **changes):
    """Every weight is random, since ones and zeros hide mistakes."""
    import torch
    from transformers import AutoConfig

    torch.manual_seed(0)
    keys = copy.deepcopy(CONFIGS[name])
    if "text_config" in keys:
        keys["text_config"] = tiny.llama_config() | keys["text_config"] | changes
    else:
        keys = tiny.llama_config(**keys | changes)
    config = AutoConfig.for_model(**keys)
    written = model_class(config).from_config(config).requires_grad_(False)
    for weight in {x.data_ptr(): x for x in written.state_dict().values()}.values():
        weight += 0.2 * torch.randn_like(weight)
    written.save_pretrained(folder, max_shard_size=max_shard_size)

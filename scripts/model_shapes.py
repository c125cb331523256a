"""The sizes of published models, under the keys of transformers' config.json."""

from typing import Any

KEYS = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
KEYS += ["num_attention_heads", "num_key_value_heads"]


def sizes(family: str, *values: int, **others: Any) -> dict[str, Any]:
    return {"model_type": family, "head_dim": 128, **dict(zip(KEYS, values, strict=True)), **others}


SMOLLM2_135M = sizes("llama", 49152, 576, 1536, 30, 9, 3, head_dim=64, tie_word_embeddings=True)
LLAMA_3_1_8B = sizes("llama", 128256, 4096, 14336, 32, 32, 8, max_position_embeddings=131072)
QWEN2_5_VL_7B = sizes("qwen2_5_vl", 152064, 3584, 18944, 28, 28, 4)
QWEN3_30B_A3B = sizes("qwen3_moe", 151936, 2048, 6144, 48, 32, 4) | {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
QWEN3_5_9B = sizes("qwen3_5", 248320, 4096, 12288, 32, 16, 4, head_dim=256)
QWEN3_VL_8B = sizes("qwen3_vl", 151936, 4096, 12288, 36, 32, 8)
GPT_OSS_20B = sizes("gpt_oss", 201088, 2880, 2880, 24, 64, 8, head_dim=64, num_local_experts=32)
GEMMA_4_31B = sizes("gemma4", 262144, 5376, 21504, 60, 32, 16, head_dim=256) | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 4,
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
    "max_position_embeddings": 262144,
    "final_logit_softcapping": 30.0,
}
MINIMAX_M2_5 = sizes("minimax_m2", 200064, 3072, 1536, 62, 48, 8, rotary_dim=64)

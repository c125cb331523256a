"""Tiny checkpoints with random weights, written without any of jspec's code."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

HIDDEN = 32
INNER = 48
LAYERS = 3
HEADS = 4
KV_HEADS = 2
HEAD_DIM = 8
VOCAB = 300  # 256 bytes, 2 special tokens, and padding that has no token
END = 257
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a{% endif %}"
)

Shapes = dict[str, tuple[int, ...]]


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content))


def write_tokenizer(folder: Path) -> None:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"chat_template": TEMPLATE})


def llama_config(vocab: int = VOCAB, **changes: Any) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "vocab_size": vocab,
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "max_position_embeddings": 1024,
        "bos_token_id": None,
        "eos_token_id": END if vocab > END else None,
    } | changes


def _layer_shapes(layer: str, inputs: int) -> Shapes:
    return {
        f"{layer}.input_layernorm": (HIDDEN,),
        f"{layer}.post_attention_layernorm": (HIDDEN,),
        f"{layer}.self_attn.q_proj": (HEADS * HEAD_DIM, inputs),
        f"{layer}.self_attn.k_proj": (KV_HEADS * HEAD_DIM, inputs),
        f"{layer}.self_attn.v_proj": (KV_HEADS * HEAD_DIM, inputs),
        f"{layer}.self_attn.o_proj": (HIDDEN, HEADS * HEAD_DIM),
        f"{layer}.mlp.gate_proj": (INNER, HIDDEN),
        f"{layer}.mlp.up_proj": (INNER, HIDDEN),
        f"{layer}.mlp.down_proj": (HIDDEN, INNER),
    }


def _random_tensors(shapes: Shapes, seed: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    return {
        f"{name}.weight": (
            rng.uniform(0.5, 1.5, shape)
            if len(shape) == 1
            else rng.normal(0, shape[1] ** -0.5, shape)
        ).astype(np.float32)
        for name, shape in shapes.items()
    }


def write_model(folder: Path, vocab: int = VOCAB, seed: int = 0) -> Path:
    folder.mkdir(exist_ok=True)
    shapes: Shapes = {"model.embed_tokens": (vocab, HIDDEN), "lm_head": (vocab, HIDDEN)}
    shapes["model.norm"] = (HIDDEN,)
    for index in range(LAYERS):
        shapes |= _layer_shapes(f"model.layers.{index}", HIDDEN)
    tensors = _random_tensors(shapes, seed)
    tensors["model.embed_tokens.weight"] *= 20  # The last token then matters most, as in real text.
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    write_json(folder / "config.json", llama_config(vocab))
    write_tokenizer(folder)
    return folder


def write_eagle1(folder: Path, vocab: int = VOCAB) -> Path:
    """Write an EAGLE-1 head in the original layout."""
    folder.mkdir(exist_ok=True)
    shapes = _layer_shapes("layers.0", HIDDEN) | {"fc": (HIDDEN, 2 * HIDDEN)}
    del shapes["layers.0.input_layernorm"]
    save_file(_random_tensors(shapes, seed=1), folder / "model.safetensors")
    write_json(folder / "config.json", llama_config(vocab, num_hidden_layers=1, bias=False))
    return folder


def write_head(
    folder: Path,
    token_ids: Sequence[int],
    vocab: int = VOCAB,
    own_rows: bool = False,
    layer: dict[str, Any] | None = None,
    **flags: Any,
) -> Path:
    """Write an EAGLE-3 head in the speculators layout that can draft `token_ids`."""
    folder.mkdir(exist_ok=True)
    shapes = _layer_shapes("layers.0", 2 * HIDDEN)
    shapes |= {"fc": (HIDDEN, 3 * HIDDEN), "layers.0.hidden_norm": (HIDDEN,), "norm": (HIDDEN,)}
    if flags.get("fc_norm"):
        shapes |= {f"fc_norm.{i}": (HIDDEN,) for i in range(3)}
    if flags.get("norm_before_fc"):
        shapes["input_norm"] = (3 * HIDDEN,)
    if own_rows:
        shapes |= {"embed_tokens": (vocab, HIDDEN), "lm_head": (len(token_ids), HIDDEN)}
    tensors = _random_tensors(shapes, seed=1)
    if len(token_ids) < vocab:
        tensors["d2t"] = np.array(token_ids) - np.arange(len(token_ids))
        tensors["t2d"] = np.isin(np.arange(vocab), token_ids)
    save_file(tensors, folder / "model.safetensors")
    config = {
        "speculators_model_type": "eagle3",
        "draft_vocab_size": len(token_ids),
        "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
        "norm_before_residual": True,
        "norm_output": False,
        "transformer_layer_config": llama_config(vocab, num_hidden_layers=1, **(layer or {})),
    }
    write_json(folder / "config.json", config | flags)
    return folder


def write_dspark(folder: Path, token_ids: Sequence[int], vocab: int = VOCAB, rank: int = 4) -> Path:
    """Write a DSpark head of one layer in the speculators layout, for blocks of 4."""
    folder.mkdir(exist_ok=True)
    shapes = _layer_shapes("layers.0", HIDDEN) | {"fc": (HIDDEN, 3 * HIDDEN)}
    shapes |= {f"layers.0.self_attn.{x}_norm": (HEAD_DIM,) for x in "qk"}
    shapes |= {
        "hidden_norm": (HIDDEN,),
        "norm": (HIDDEN,),
        "confidence_head.proj": (1, HIDDEN + rank),
    }
    shapes["markov_head.markov_w1"] = (vocab, rank)
    shapes["markov_head.markov_w2"] = (len(token_ids), rank)
    tensors = _random_tensors(shapes, seed=1) | {
        "confidence_head.proj.bias": np.zeros(1, "float32")
    }
    tensors["d2t"] = np.array(token_ids) - np.arange(len(token_ids))
    save_file(tensors, folder / "model.safetensors")
    layer = llama_config(vocab, model_type="qwen3", num_hidden_layers=1, head_dim=HEAD_DIM)
    config: dict[str, Any] = {"speculators_model_type": "dspark", "transformer_layer_config": layer}
    config |= {"aux_hidden_state_layer_ids": [0, 1, 2], "draft_vocab_size": len(token_ids)}
    config |= {"sample_from_anchor": True}
    write_json(
        folder / "config.json", config | {"block_size": 4, "mask_token_id": 1, "markov_rank": rank}
    )
    return folder

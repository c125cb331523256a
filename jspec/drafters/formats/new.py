"""The files of a head that jspec trains: speculators' layout, or for EAGLE-1 the original one."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec.drafters.formats.config import FORMAT_VERSION
from jspec.drafters.formats.keys import FROM_ANCHOR
from jspec.drafters.formats.layouts import HeadLayout
from jspec.drafters.formats.taps import BLOCK_TAPS, TAPS, default_taps
from jspec.layers.config import ExpertsConfig
from jspec.layers.decoder import Decoder

LAYOUTS = {
    "eagle3": HeadLayout.EAGLE3_SPECULATORS,
    "eagle1": HeadLayout.EAGLE1,
    "dspark": HeadLayout.BLOCK_SPECULATORS,
}
ROPE_THETA = 100000.0
BLOCK_LAYERS = 2
MARKOV_RANK = 256


def head_tensors(
    weights: Mapping[str, Array], token_ids: np.ndarray, vocab: int, method: str
) -> dict[str, np.ndarray]:
    """Return the tensors to save, in bfloat16. `jspec export` adds the embedding and LM head."""
    tensors = {name: np.asarray(weight).astype(jnp.bfloat16) for name, weight in weights.items()}
    return tensors if method == "eagle1" else tensors | vocabulary_maps(token_ids, vocab)


def vocabulary_maps(token_ids: np.ndarray, vocab: int) -> dict[str, np.ndarray]:
    offsets = token_ids.astype(np.int64) - np.arange(len(token_ids))
    return {"d2t": offsets, "t2d": np.isin(np.arange(vocab), token_ids)}


def _stamp(model: Decoder) -> dict[str, Any]:
    return {"jspec_format_version": FORMAT_VERSION, "jspec_verifier_digest": model.digest()}


def _layer(model: Decoder) -> dict[str, Any]:
    """Describe one Llama layer of the verifier's size. For MoE, size it by the active experts."""
    verifier = model.config
    mlp = verifier.feed_forward
    queries, _, dim = verifier.attention.heads
    # transformers refuses a Llama config whose heads do not divide its width.
    heads = max(n for n in range(1, queries + 1) if verifier.hidden_size % n == 0)
    return {
        "model_type": "llama",
        "vocab_size": verifier.vocab_size,
        "hidden_size": verifier.hidden_size,
        "intermediate_size": mlp.width * (mlp.active if isinstance(mlp, ExpertsConfig) else 1),
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,  # so that V can carry a whole embedding
        "head_dim": dim,
        "hidden_act": "silu",
        "rms_norm_eps": verifier.norm_eps,
        "max_position_embeddings": verifier.max_positions,
    }


def eagle1_config(model: Decoder) -> dict[str, Any]:
    extras = {"rope_theta": ROPE_THETA, "bias": False, "torch_dtype": "bfloat16"}
    return {"architectures": ["LlamaForCausalLM"], **_stamp(model), **_layer(model), **extras}


def speculators_config(
    method: str,
    model: Decoder,
    verifier_name: str,
    architectures: Sequence[str],
    draft_vocab_size: int,
    window: int,
    num_drafts: int,
) -> dict[str, Any]:
    verifier = model.config
    taps = list(default_taps(model.config.num_layers))
    layer: dict[str, Any] = _layer(model)
    layer |= {"rope_parameters": {"rope_type": "default", "rope_theta": ROPE_THETA}}
    of_method: dict[str, Any] = {
        "architectures": ["Eagle3DraftModel"],
        TAPS: taps,
        "norm_before_residual": False,
        "norm_before_fc": False,
        "fc_norm": True,
        "norm_output": True,
    }
    if method == "dspark":
        layer |= {"model_type": "qwen3", "num_hidden_layers": BLOCK_LAYERS, "attention_bias": True}
        layer["use_sliding_window"] = True
        of_method = {
            "architectures": ["DSparkDraftModel"],
            BLOCK_TAPS: taps,
            "block_size": num_drafts,
            "mask_token_id": verifier.vocab_size - 1,  # Any token serves that text seldom holds.
            FROM_ANCHOR: True,
            "sliding_window_non_causal": False,
            "markov_rank": min(MARKOV_RANK, verifier.hidden_size // 4),
            "markov_head_type": "vanilla",
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        }
    # The window keeps the head from attending over distances longer than it was trained on.
    layer |= {"layer_types": ["sliding_attention"] * layer["num_hidden_layers"]}
    return {
        **of_method,
        "speculators_model_type": method,
        "speculators_version": "0.9.0",
        **_stamp(model),
        "dtype": "bfloat16",
        "draft_vocab_size": draft_vocab_size,
        "target_hidden_size": verifier.hidden_size,
        "transformer_layer_config": layer | {"sliding_window": window},
        "speculators_config": {
            "algorithm": method,
            "default_proposal_method": "greedy",
            "proposal_methods": [
                {
                    "proposal_type": "greedy",
                    "speculative_tokens": num_drafts,
                    "verifier_accept_k": 1,
                    "accept_tolerance": 0.0,
                }
            ],
            "verifier": {"name_or_path": verifier_name, "architectures": list(architectures)},
        },
    }

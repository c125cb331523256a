"""The files of a head that jspec trains: speculators' layout for EAGLE-3, else the original one."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec.checkpoints.heads.config import FORMAT_VERSION
from jspec.checkpoints.heads.layouts import HeadLayout
from jspec.checkpoints.heads.taps import TAPS, default_taps
from jspec.models.decoder import Decoder

LAYOUTS = {"eagle3": HeadLayout.EAGLE3_SPECULATORS, "eagle1": HeadLayout.EAGLE1}
ROPE_THETA = 100000.0


def head_tensors(
    weights: Mapping[str, Array], token_ids: np.ndarray, vocab: int, method: str
) -> dict[str, np.ndarray]:
    """Return the tensors to save, in bfloat16. `jspec export` adds the embedding and LM head."""
    tensors = {name: np.asarray(weight).astype(jnp.bfloat16) for name, weight in weights.items()}
    if method == "eagle3":
        tensors["d2t"] = token_ids.astype(np.int64) - np.arange(len(token_ids))
        tensors["t2d"] = np.isin(np.arange(vocab), token_ids)
    return tensors


def _stamp(model: Decoder) -> dict[str, Any]:
    return {"jspec_format_version": FORMAT_VERSION, "jspec_verifier_digest": model.digest()}


def _layer(model: Decoder) -> dict[str, Any]:
    """Describe one Llama layer of the verifier's size. For MoE, size it by the active experts."""
    verifier, experts = model.config, model.config.experts
    return {
        "model_type": "llama",
        "vocab_size": verifier.vocab_size,
        "hidden_size": verifier.hidden_size,
        "intermediate_size": experts.active * experts.width
        if experts
        else verifier.intermediate_size,
        "num_hidden_layers": 1,
        "num_attention_heads": verifier.num_heads,
        "num_key_value_heads": verifier.num_heads,  # so that V can carry a whole embedding
        "head_dim": verifier.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": verifier.norm_eps,
        "max_position_embeddings": verifier.max_positions,
    }


def eagle1_config(model: Decoder) -> dict[str, Any]:
    own = {"rope_theta": ROPE_THETA, "bias": False, "torch_dtype": "bfloat16"}
    return {"architectures": ["LlamaForCausalLM"], **_stamp(model), **_layer(model), **own}


def eagle3_config(
    model: Decoder,
    verifier_name: str,
    architectures: Sequence[str],
    draft_vocab_size: int,
    window: int,
    num_drafts: int,
) -> dict[str, Any]:
    verifier = model.config
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_version": "0.9.0",
        **_stamp(model),
        "dtype": "bfloat16",
        "draft_vocab_size": draft_vocab_size,
        TAPS: list(default_taps(verifier.num_layers)),
        "target_hidden_size": verifier.hidden_size,
        "norm_before_residual": False,
        "norm_before_fc": False,
        "fc_norm": True,
        "norm_output": True,
        "transformer_layer_config": {
            **_layer(model),
            "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_THETA},
            # The window keeps the head from attending over distances longer than it was trained on.
            "layer_types": ["sliding_attention"],
            "sliding_window": window,
        },
        "speculators_config": {
            "algorithm": "eagle3",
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

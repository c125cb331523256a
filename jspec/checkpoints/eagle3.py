"""EAGLE-3 heads in the layout of the `speculators` library, which vLLM also reads."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec.checkpoints.config import decoder_config, refuse_quantized
from jspec.checkpoints.hub import read_json
from jspec.checkpoints.tensors import Tensors
from jspec.drafters.eagle3 import Eagle3Drafter
from jspec.errors import JspecError, check_int
from jspec.models.config import DecoderConfig, Eagle3Config
from jspec.models.decoder import Decoder
from jspec.models.eagle3 import Eagle3Head

FORMAT_VERSION = 1
LAYER = "layers.0"


def default_taps(num_layers: int) -> tuple[int, int, int]:
    """Return the boundaries that every EAGLE-3 implementation taps, where the model has them."""
    if num_layers < 7:
        return 0, num_layers // 2, num_layers - 1
    return 2, num_layers // 2, num_layers - 3


def head_config(raw: Mapping[str, Any], verifier: DecoderConfig) -> Eagle3Config:
    layer_raw = raw.get("transformer_layer_config")
    if raw.get("speculators_model_type") != "eagle3" or not isinstance(layer_raw, dict):
        raise JspecError("The drafter is not an EAGLE-3 head in the speculators layout.")
    if check_int("jspec_format_version", raw.get("jspec_format_version", 1), 1) > FORMAT_VERSION:
        raise JspecError("The drafter was saved by a later jspec; upgrade jspec.")
    refuse_quantized(raw)
    layer = decoder_config({"model_type": "llama", **layer_raw})
    width = raw.get("target_hidden_size") or layer.hidden_size
    if (width, layer.vocab_size) != (verifier.hidden_size, verifier.vocab_size):
        raise JspecError(
            f"The drafter is for a model of width {width} with {layer.vocab_size} tokens, but "
            f"this one has {verifier.hidden_size} and {verifier.vocab_size}; use its own head, "
            "or the ngram drafter."
        )
    if raw.get("fc_norm") and raw.get("norm_before_fc"):
        raise JspecError("The drafter's config sets both fc_norm and norm_before_fc; keep one.")
    taps = raw.get("eagle_aux_hidden_state_layer_ids") or default_taps(verifier.num_layers)
    if not isinstance(taps, list | tuple):
        raise JspecError(f"eagle_aux_hidden_state_layer_ids must be a list, not {taps!r}.")
    sliding = "sliding_attention" in (layer_raw.get("layer_types") or ())
    return Eagle3Config(
        layer=layer,
        taps=tuple(check_int("Each tapped layer", tap, 0, verifier.num_layers) for tap in taps),
        verifier_hidden_size=width,
        draft_vocab_size=check_int(
            "draft_vocab_size", raw.get("draft_vocab_size") or layer.vocab_size, 1, layer.vocab_size
        ),
        window=check_int("sliding_window", layer_raw.get("sliding_window"), 1) if sliding else None,
        norm_before_residual=bool(raw.get("norm_before_residual", True)),  # vLLM's default
        norm_before_fc=bool(raw.get("norm_before_fc")),
        fc_norm=bool(raw.get("fc_norm")),
        norm_output=bool(raw.get("norm_output")),
    )


def _feature_norm_sizes(config: Eagle3Config) -> dict[str, int]:
    count, width = len(config.taps), config.verifier_hidden_size
    if config.fc_norm:
        return {f"fc_norm.{index}": width for index in range(count)}
    return {"input_norm": count * width} if config.norm_before_fc else {}


def build_head(config: Eagle3Config, tensors: Tensors) -> Eagle3Head:
    hidden, eps = config.layer.hidden_size, config.layer.norm_eps
    return Eagle3Head(
        config,
        fc=tensors.linear({"fc": hidden}, len(config.taps) * config.verifier_hidden_size),
        feature_norms=[tensors.norm(*norm, eps) for norm in _feature_norm_sizes(config).items()],
        embedding_norm=tensors.norm(f"{LAYER}.input_layernorm", hidden, eps),
        hidden_norm=tensors.norm(f"{LAYER}.hidden_norm", hidden, eps),
        attention=tensors.attention(LAYER, config.layer, 2 * hidden),
        feed_forward=tensors.feed_forward(LAYER, config.layer),
        norm=tensors.norm("norm", hidden, eps),
    )


def load_drafter(folder: Path, verifier: Decoder) -> Eagle3Drafter:
    """Load a head from its own config. It borrows only an embedding or output rows it lacks."""
    config = head_config(read_json(folder / "config.json"), verifier.config)
    tensors = Tensors.in_folder(folder, verifier.dtype)
    head = build_head(config, tensors)
    hidden, vocab = config.layer.hidden_size, config.layer.vocab_size
    token_ids = _token_ids(tensors, config.draft_vocab_size, vocab)
    can_borrow = hidden == verifier.config.hidden_size
    if "embed_tokens.weight" in tensors or not can_borrow:
        embedding = tensors.matrix("embed_tokens.weight", vocab, hidden)
    else:
        embedding = verifier.embedding.get_value()
    if "lm_head.weight" in tensors or not can_borrow:
        rows = tensors.matrix("lm_head.weight", len(token_ids), hidden)
    else:
        rows = verifier.head_weight if len(token_ids) == vocab else verifier.head_weight[token_ids]
    # Training copies of the verifier's own tensors, and the maps of a full vocabulary.
    tensors.finish("verifier_norm.weight", "verifier_lm_head.weight", "d2t", "t2d")
    return Eagle3Drafter(head, embedding, rows, jnp.asarray(token_ids))


def _token_ids(tensors: Tensors, size: int, vocab: int) -> np.ndarray:
    """Return the verifier's id for each draft id. `d2t` holds offsets, not ids."""
    if size == vocab:
        return np.arange(vocab, dtype=np.int32)
    ids = np.arange(size) + tensors.raw("d2t", size)
    if ids.dtype.kind != "i" or ids.min() < 0 or ids.max() >= vocab or len(set(ids)) < size:
        raise JspecError(f"The drafter's d2t must hold offsets to distinct ids below {vocab}.")
    if "t2d" in tensors and not np.array_equal(np.flatnonzero(tensors.raw("t2d", vocab)), ids):
        raise JspecError("The drafter's d2t and t2d name different tokens.")
    return ids.astype(np.int32)


def head_tensors(
    weights: Mapping[str, Array], token_ids: np.ndarray, vocab: int
) -> dict[str, np.ndarray]:
    """Return the tensors to save, in bfloat16. Readers borrow the embedding and output rows."""
    return {
        **{name: np.asarray(weight).astype(jnp.bfloat16) for name, weight in weights.items()},
        "d2t": token_ids.astype(np.int64) - np.arange(len(token_ids)),
        "t2d": np.isin(np.arange(vocab), token_ids),
    }


def new_head_config(
    model: Decoder, verifier_name: str, draft_vocab_size: int, window: int, num_drafts: int
) -> dict[str, Any]:
    """Return the `config.json` of a new head: a layer like the verifier's, EAGLE 3.1 norms."""
    verifier = model.config
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_version": "0.9.0",
        "jspec_format_version": FORMAT_VERSION,
        "jspec_verifier_digest": model.digest(),
        "dtype": "bfloat16",
        "draft_vocab_size": draft_vocab_size,
        "eagle_aux_hidden_state_layer_ids": list(default_taps(verifier.num_layers)),
        "target_hidden_size": verifier.hidden_size,
        "norm_before_residual": False,
        "norm_before_fc": False,
        "fc_norm": True,
        "norm_output": True,
        "transformer_layer_config": {
            "model_type": "llama",
            "vocab_size": verifier.vocab_size,
            "hidden_size": verifier.hidden_size,
            "intermediate_size": verifier.intermediate_size,
            "num_hidden_layers": 1,
            "num_attention_heads": verifier.num_heads,
            "num_key_value_heads": verifier.num_heads,  # wide enough to copy an embedding
            "head_dim": verifier.head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": verifier.norm_eps,
            "max_position_embeddings": verifier.max_positions,
            "rope_parameters": {"rope_type": "default", "rope_theta": 100000.0},
            # The head then never meets a distance that it was not trained on.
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
            "verifier": {"name_or_path": verifier_name, "architectures": ["LlamaForCausalLM"]},
        },
    }

"""One set of tensor names for all the ways in which transformers and safetensors save a model."""

import re

import numpy as np

from jspec.checkpoints.config import HYBRIDS
from jspec.checkpoints.tensors import FLOAT_TYPES, Tensors
from jspec.models.config import DecoderConfig

RENAMED = {
    # The wrappers of trainers: DDP, torch.compile, FSDP, checkpointing, TRL and PEFT
    r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer)\.": "",
    r"^(module\.|pretrained_model\.|base_model\.model\.)+": "",
    r"^model\.(?=model\.|lm_head\.)": "",  # saved from inside a wrapper module
    r"^(model\.)?(language_model\.)+": "model.",
    r"^model\.(?=visual\.|mtp\.)": "",
    r"^(?=(embed_tokens|layers|norm)\.)": "model.",  # a base model, saved without its lm_head
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.w1\.": ".gate_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.w2\.": ".down_proj.",
}
# One tensor for all the experts of a layer, as `save_original_format=False` writes them.
FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(_scale_inv|_activation_scale)?")
VALUE_HEAD = "v_head."  # TRL's value head, which generation never uses
MTP = "mtp."  # a head that is stored with its model
EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"


def with_common_names(tensors: Tensors, config: DecoderConfig) -> Tensors:
    """Return a model's tensors under the names that a Llama or Qwen3-MoE would give them."""
    tensors.rename(_common_name)
    tensors.discard_under(VALUE_HEAD)
    if config.family in HYBRIDS:  # jspec runs them on text only.
        tensors.discard_under("visual.")
    # Of two tied tensors, `safetensors.torch.save_model` keeps the alphabetically first: `lm_head`.
    if config.tied_head and not any(name.startswith("model.embed_tokens.") for name in tensors):
        tensors.rename(lambda name: re.sub(r"^lm_head\.", "model.embed_tokens.", name))
    for fused in filter(None, map(FUSED_EXPERTS.fullmatch, tensors)):
        experts, kinds, suffix = fused.groups("")
        if suffix == "_activation_scale":  # jspec does not use static activation scales.
            tensors.discard(fused[0])
        else:
            parts = [f"{experts}.{{}}.{kind}_proj.weight{suffix}" for kind in kinds.split("_")]
            tensors.unstack(fused[0], parts)
    return tensors


def drop_tied_copy(tensors: Tensors, config: DecoderConfig) -> None:
    """A tied table may be stored twice. It is still one table, which new weights replace once."""
    if config.tied_head and EMBEDDING in tensors and LM_HEAD in tensors:
        first, second = (tensors.peek(name) for name in (EMBEDDING, LM_HEAD))
        plain = first.dtype in FLOAT_TYPES and second.dtype in FLOAT_TYPES
        if plain and np.array_equal(first.read(), second.read()):
            tensors.discard(LM_HEAD)


def _common_name(name: str) -> str:
    for pattern, replacement in RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name

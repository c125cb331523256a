"""One set of tensor names for all the ways in which transformers and safetensors save a model."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jspec.checkpoints.tensors import FLOAT_TYPES, Tensors

RENAMED = {
    # The wrappers of trainers: DDP, torch.compile, FSDP, checkpointing, TRL and PEFT
    r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer)\.": "",
    r"^(module\.|pretrained_model\.|base_model\.model\.)+": "",
    r"^model\.(?=model\.|lm_head\.)": "",  # saved from inside a wrapper module
    r"^(model\.)?(language_model\.)+": "model.",
    r"^model\.(?=visual\.|mtp\.)": "",
    r"^(?=(embed_tokens|layers|norm)\.)": "model.",  # a base model, saved without its lm_head
}
# One tensor for all the experts of a layer, as `save_original_format=False` writes them.
FUSED_EXPERTS = re.compile(
    r"(.*\.experts)\.(gate_up|down)_proj(_scale_inv|_activation_scale|_blocks|_scales)?"
)
VALUE_HEAD = "v_head."  # TRL's value head, which generation never uses
MTP = "mtp."  # a head that is stored with its model
VISUAL = "visual."  # a vision tower
SIDE_EMBEDDING = ("model.embed_tokens_per_layer.", "model.per_layer_")
EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"


class Naming(NamedTuple):
    """Where a family's tensor names differ from Llama's."""

    renamed: Mapping[str, str] = {}  # by pattern
    unused: tuple[str, ...] = ()  # the starts of common names
    transposed_experts: bool = False  # whether transformers holds each as inputs by outputs
    # From common names to transformers' own, in a model that has a `text_config` or a tower
    wrapped: Mapping[str, str] = {r"^model\.": "model.language_model.", f"^(?={VISUAL})": "model."}


def with_common_names(tensors: Tensors, naming: Naming, tied: bool) -> Tensors:
    def common_name(name: str) -> str:
        for pattern, replacement in {**RENAMED, **naming.renamed}.items():
            name = re.sub(pattern, replacement, name)
        return name

    tensors.rename(common_name)
    tensors.discard_under(VALUE_HEAD, *naming.unused)
    # Of two tied tensors, `safetensors.torch.save_model` keeps the alphabetically first: `lm_head`.
    if tied and not any(name.startswith("model.embed_tokens.") for name in tensors):
        tensors.rename(lambda name: re.sub(r"^lm_head\.", "model.embed_tokens.", name))
    stacks = list(filter(None, map(FUSED_EXPERTS.fullmatch, tensors)))
    flipped = {x[1] for x in stacks if _fit_only_transposed(tensors, x[1])}
    for fused in stacks:
        experts, kinds, suffix = fused.groups("")
        if suffix == "_activation_scale":  # jspec does not use static activation scales.
            tensors.discard(fused[0])
        else:
            parts = [f"{experts}.{{}}.{kind}_proj.weight{suffix}" for kind in kinds.split("_")]
            transposed = experts in flipped or (naming.transposed_experts and not suffix)
            tensors.unstack(fused[0], parts, transposed)
    return tensors


def _fit_only_transposed(tensors: Tensors, experts: str) -> bool:
    """Qwen3-VL's were published so, and transformers now writes them the other way round."""
    names = [f"{experts}.{kind}_proj" for kind in ("gate_up", "down")]
    match [tensors.shape(name) for name in names if name in tensors]:
        case [(_, hidden, both), (_, inner, width)]:
            return (hidden, both) == (width, 2 * inner)
    return False


def drop_tied_copy(tensors: Tensors) -> None:
    """A tied table may be stored twice. It is still one table, which new weights replace once."""
    if EMBEDDING in tensors and LM_HEAD in tensors:
        first, second = (tensors.peek(name) for name in (EMBEDDING, LM_HEAD))
        plain = first.dtype in FLOAT_TYPES and second.dtype in FLOAT_TYPES
        if plain and np.array_equal(first.read(), second.read()):
            tensors.discard(LM_HEAD)

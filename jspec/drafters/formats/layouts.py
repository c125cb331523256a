"""Detecting a head's layout from its tensor names, since most layouts share `architectures`."""

import enum
import re
from collections.abc import Iterable, Mapping
from typing import Any

from jspec.errors import JspecError, check_object

OWN_TYPES = ("eagle", "eagle3", "dflash", "dspark")
OTHER_TYPES = {
    "dflash2": "DFlash 2",
    "xpress": "XPress",
    "domino": "Domino",
    "gemma4": "Gemma 4 block",
    "museglimmer": "Muse Glimmer",
    "peagle": "P-EAGLE",
    "mtp": "MTP",
}
OTHER_KEYS = {
    "pure_draft_prefix_len": "Domino",
    "pard_token": "P-EAGLE",
    "ptd_token_id": "P-EAGLE",
    "kv_lora_rank": "MLA",
    "layernorms": "HASS",
}
OTHER_TENSORS = {
    "mask_hidden": "P-EAGLE",
    "embed_layernorm": "HASS",
    "hidden_layernorm": "HASS",
    "candidate_selector": "DFlash 2",
    "prefix_gru": "Domino",
}
PREFIXES = {
    "midlayer.": "layers.0.",
    "transformer.": "layers.0.",
    "logit_head.markov_head.": "markov_head.",
    "logit_head.confidence_head.": "confidence_head.",
    "markov_w1.": "markov_head.markov_w1.",
    "markov_w2.": "markov_head.markov_w2.",
    "gate_proj.": "markov_head.gate_proj.",
    "joint_proj.": "markov_head.joint_proj.",
    "confidence_proj.": "confidence_head.proj.",
    "context_proj.": "fc.",
    "context_norm.": "hidden_norm.",
    "final_norm.": "norm.",
    "fusion_fc.": "fc.",
    "aux_norm_low.": "fc_norm.0.",
    "aux_norm_mid.": "fc_norm.1.",
    "aux_norm_high.": "fc_norm.2.",
}


class HeadLayout(enum.Enum):
    MTP = "MTP, in the model's own checkpoint"
    EAGLE1 = "EAGLE-1/2, original layout"
    EAGLE1_SPECULATORS = "EAGLE-1/2, speculators layout"
    EAGLE3 = "EAGLE-3, original or SpecForge layout"
    EAGLE3_SPECULATORS = "EAGLE-3, speculators layout"
    EAGLE3_DEEPSPEC = "EAGLE-3, DeepSpec layout"
    DFLASH = "DFlash, in the layout of z-lab, SpecForge, ModelOpt, AngelSlim or TorchSpec"
    DSPARK_SPECFORGE = "DSpark, SpecForge or ModelOpt layout"
    DEEPSPEC = "DFlash or DSpark, DeepSpec layout"
    BLOCK_SPECULATORS = "DFlash or DSpark, speculators layout"
    ASSISTANT = "Gemma 4's assistant"
    MODEL = "a whole language model"

    @property
    def eagle3(self) -> bool:
        return self.name.startswith("EAGLE3")

    @property
    def block(self) -> bool:
        flat = (HeadLayout.DFLASH, HeadLayout.DSPARK_SPECFORGE, HeadLayout.DEEPSPEC)
        return self in (*flat, HeadLayout.BLOCK_SPECULATORS)

    @property
    def nested(self) -> bool:
        """Whether the layer's settings lie under `transformer_layer_config`."""
        return self.name.endswith("SPECULATORS")


def refuse_other_algorithms(config: Mapping[str, Any], names: Iterable[str] = ()) -> None:
    if "backbone_hidden_size" in config:
        raise JspecError("An assistant can only draft as it is; it is not trained or exported.")
    kind = str(config.get("speculators_model_type") or "eagle")
    classes = str(config.get("architectures")).lower()
    parts = {part for name in names for part in name.split(".")}
    config = {**config, **check_object("dflash_config", config.get("dflash_config"))}
    kinds = (kind, str(config.get("projector_type") or "dflash"))
    found = [
        *(OTHER_TYPES.get(x, f"{x:.40}") for x in kinds if x not in OWN_TYPES),
        *(name for word, name in OTHER_TYPES.items() if re.search(f"'{word}", classes)),
        *(name for key, name in OTHER_KEYS.items() if config.get(key)),
        *(name for part, name in OTHER_TENSORS.items() if part in parts),
    ]
    if found:
        raise JspecError(
            f"{found[0]} drafters are not supported; use an EAGLE, DFlash or DSpark head with "
            "plain attention, a smaller model, or ngram."
        )


def find_layout(config: Mapping[str, Any], names: Iterable[str]) -> HeadLayout:
    names = list(names)
    refuse_other_algorithms(config, names)
    parts = {part for name in names for part in name.split(".")}
    if config.get("speculators_model_type") == "eagle3":
        return HeadLayout.EAGLE3_SPECULATORS
    if config.get("speculators_model_type") in ("dflash", "dspark"):
        return HeadLayout.BLOCK_SPECULATORS
    classes = str(config.get("architectures"))
    nested = config.get("dflash_config")
    if "DSparkDraftModel" in classes or (nested or {}).get("projector_type") == "dspark":
        return HeadLayout.DSPARK_SPECFORGE
    if "Qwen3DSparkModel" in classes:
        return HeadLayout.DEEPSPEC
    if "Qwen3Eagle3Model" in classes:
        return HeadLayout.EAGLE3_DEEPSPEC
    unnamed = nested is not None and not config.get("architectures")
    if unnamed or re.search("'(Qwen)?DFlashDraftModel'", classes):
        return HeadLayout.DFLASH
    if nested is not None or "hidden_norm.weight" in map(common_name, names):
        raise JspecError(f"This looks like a block head, but its class {classes:.80} is unknown.")
    if "fusion_fc" in parts:
        return HeadLayout.EAGLE1_SPECULATORS
    if parts & {"hidden_norm", "midlayer"}:
        return HeadLayout.EAGLE3
    if "fc" in parts or any(name.startswith("layers.0.") for name in names):
        return HeadLayout.EAGLE1
    return HeadLayout.MODEL


def common_name(name: str) -> str:
    """Return what the speculators layout calls a head's tensor."""
    name = name.removeprefix("model.")
    prefix = next((prefix for prefix in PREFIXES if name.startswith(prefix)), None)
    return name if prefix is None else PREFIXES[prefix] + name.removeprefix(prefix)


def spellings(name: str, verifier_depth: int) -> list[str]:
    """Return every name that a quantization config may use for a drafter's module, likeliest first.

    vLLM numbers a drafter's layers after the verifier's last one, as do configs written for vLLM.
    """
    bare = name.removeprefix("model.")
    names = [
        bare,
        *(old + bare[len(new) :] for old, new in PREFIXES.items() if bare.startswith(new)),
    ]
    if layer := re.match(r"layers\.(\d+)(.*)", bare):
        names.append(f"layers.{int(layer[1]) + verifier_depth}{layer[2]}")
    return [prefix + spelt for spelt in names for prefix in ("", "model.")]

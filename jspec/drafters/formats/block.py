"""The config and the layers of a DFlash or DSpark head.

Two things differ between the layouts, and a mistake in either only lowers acceptance: whether the
ids of the taps name layers' inputs or outputs, and whether the anchor's own slot drafts.
"""

from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import Any, Literal

from jspec.checkpoints.builder import Builder
from jspec.drafters.block import BlockHead, Markov
from jspec.drafters.config import BlockConfig, HeadConfig
from jspec.drafters.formats.keys import BLOCK_SIZE, FROM_ANCHOR, TAP_COUNT, or_assumed
from jspec.drafters.formats.layouts import HeadLayout
from jspec.drafters.formats.taps import BLOCK_TAPS, TARGET_LAYERS, check_taps, taps_after
from jspec.errors import JspecError, check_choice, check_flag, check_int, check_number
from jspec.families.common.assembly import build_layers
from jspec.layers.config import DecoderConfig

MARKOV = "markov_head"
CONFIDENCE = "confidence_head.proj"
MIXERS = {"vanilla": None, "gated": "gate_proj", "rnn": "joint_proj"}
LARGEST_BLOCK = 32

Value = Callable[[str, Any], Any]  # a key's value, or else a default that is noted as assumed


def block_config(
    raw: Mapping[str, Any],
    layout: HeadLayout,
    layer: DecoderConfig,
    verifier: DecoderConfig,
    tensors: Container[str],
    assumed: list[str],
) -> HeadConfig:
    value = partial(or_assumed, raw, assumed)
    if layer.hidden_size != verifier.hidden_size:
        raise JspecError("A block head must be as wide as its model.")
    dspark = raw.get("speculators_model_type") == "dspark"
    size = value(BLOCK_SIZE, 8 if layout.nested else 16)
    rank = check_int("markov_rank", raw.get("markov_rank", 256 * dspark) or 0, 0)
    from_anchor = check_flag(FROM_ANCHOR, value(FROM_ANCHOR, _usually_from_anchor(layout, rank)))
    kind = str(raw.get("markov_head_type") or "vanilla").lower()
    confidence: Literal["alone", "with markov"] | None = None
    if f"{CONFIDENCE}.weight" in tensors or raw.get("enable_confidence_head"):
        confidence = "with markov" if raw.get("confidence_head_with_markov", dspark) else "alone"
    block = BlockConfig(
        size=check_int(BLOCK_SIZE, size, 2 - from_anchor, LARGEST_BLOCK),
        mask_token_id=check_int("mask_token_id", raw.get("mask_token_id"), 0, layer.vocab_size - 1),
        from_anchor=from_anchor,
        causal=_causal(raw, layer),
        embedding_scale=_number(raw, "input_embedding_scale", 1.0),
        output_multiplier=_number(raw, "output_multiplier", 1.0),
        softcap=_number(raw, "final_logit_softcapping", 0.0),
        markov_rank=rank,
        markov_kind=check_choice("markov_head_type", kind, MIXERS),
        confidence=confidence,
    )
    vocab = value("draft_vocab_size", 32000) if layout.nested else layer.vocab_size
    taps = _taps(raw, layout, layer.num_layers, verifier.num_layers, value)
    if verifier.num_layers in taps:
        assumed.append("a tap follows the last layer: it is read before the final norm")
    return HeadConfig(
        "dspark" if rank or confidence else "dflash",
        layer.with_windows(_windows(raw, layer)),
        taps=taps,
        reads_final_state=False,
        verifier_hidden_size=verifier.hidden_size,
        draft_vocab_size=check_int("draft_vocab_size", vocab, 1, layer.vocab_size),
        fc_bias=False,
        block=block,
    )


def _usually_from_anchor(layout: HeadLayout, markov_rank: int) -> bool:
    """speculators never drafted from the anchor until it had a key to say so."""
    if layout is HeadLayout.DFLASH:  # TorchSpec saves DSpark under DFlash's class.
        return markov_rank > 0
    return not layout.nested


def _causal(raw: Mapping[str, Any], layer: DecoderConfig) -> tuple[bool, ...]:
    """By default, only the layers that `layer_types` makes slide are causal."""
    if raw.get("is_causal") is not None:
        return (check_flag("is_causal", raw["is_causal"]),) * layer.num_layers
    return tuple(bool(x) and not raw.get("sliding_window_non_causal") for x in layer.windows)


def _windows(raw: Mapping[str, Any], layer: DecoderConfig) -> tuple[int | None, ...]:
    """`use_swa` makes every layer slide, unless `layer_types` has chosen some."""
    if any(layer.windows) or not check_flag("use_swa", raw.get("use_swa") or False):
        return layer.windows
    window = raw.get("swa_window_size") or raw.get("sliding_window")
    return (check_int("With use_swa, swa_window_size", window, 1),) * layer.num_layers


def _number(raw: Mapping[str, Any], key: str, default: float) -> float:
    return default if raw.get(key) is None else check_number(key, raw[key], 0)


def _taps(
    raw: Mapping[str, Any], layout: HeadLayout, layers: int, depth: int, value: Value
) -> tuple[int, ...]:
    """Only speculators' ids name layers' inputs, as jspec's do."""
    if layout.nested or BLOCK_TAPS in raw:
        return check_taps(raw.get(BLOCK_TAPS), depth, BLOCK_TAPS)
    count = check_int("num_target_layers", raw.get(TAP_COUNT) or layers, 1)
    spread = [round(1 + i * (depth - 4) / (count - 1)) for i in range(count * (count > 1))]
    return taps_after(value(TARGET_LAYERS, spread or [depth // 2]), depth, TARGET_LAYERS)


def build_block_head(config: HeadConfig, builder: Builder) -> BlockHead:
    layer = config.layer
    block = config.block
    assert block is not None
    hidden = layer.hidden_size
    eps = layer.norm_eps
    rank = block.markov_rank
    markov = confidence = None
    if rank:
        name = MIXERS[block.markov_kind]
        gated = block.markov_kind == "gated"
        outputs, inputs = (rank, hidden + rank) if gated else (3 * rank, hidden + 2 * rank)
        markov = Markov(
            block.markov_kind,
            builder.table(f"{MARKOV}.markov_w1", layer.vocab_size, rank, multiplied=False),
            builder.table(f"{MARKOV}.markov_w2", config.draft_vocab_size, rank),
            builder.linear({f"{MARKOV}.{name}": outputs}, inputs, bias=True) if name else None,
        )
    if block.confidence:
        inputs = hidden + rank * (block.confidence == "with markov")
        confidence = builder.linear({CONFIDENCE: 1}, inputs, bias=True)
    return BlockHead(
        config,
        fc=builder.linear({"fc": hidden}, len(config.taps) * hidden),
        hidden_norm=builder.norm("hidden_norm", hidden, eps),
        layers=build_layers(layer, builder, "layers"),
        norm=builder.norm("norm", hidden, eps),
        markov=markov,
        confidence=confidence,
    )

"""The published models that jspec brings something for: a head, a draft model or a template."""

from pathlib import Path
from typing import NamedTuple

from jspec.layers.config import DecoderConfig

HEADS = Path(__file__).parent.parent / "heads"
SMOL_VOCABULARY = "33b7dd0ab4327c92"


class KnownModel(NamedTuple):
    name: str
    hidden_size: int
    num_layers: int
    vocab_size: int
    digest: str  # `Decoder.digest`. A copy has another name, and a fine-tune the same shape.
    vocabulary: str  # `Tokenizer.vocabulary_digest`
    head: Path | None = None
    draft_model: str | None = None
    # If its chat template drops tools: a phrase of that template, and one that shows them
    tool_template: tuple[str, Path] | None = None


SMOLLM2_135M = KnownModel(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    *(576, 30, 49152, "b1c3b88d13d30d19", SMOL_VOCABULARY),
    head=HEADS / "smollm2-135m-instruct",
)
KNOWN_MODELS = [
    SMOLLM2_135M,
    KnownModel(
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        *(960, 32, 49152, "da0b559bcdc1ca28", SMOL_VOCABULARY),
        draft_model=SMOLLM2_135M.name,
    ),
    KnownModel(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        *(2048, 24, 49152, "4e7d9e31d02b3c5c", SMOL_VOCABULARY),
        draft_model=SMOLLM2_135M.name,
        tool_template=("named SmolLM", Path(__file__).with_name("smollm2_tools.jinja")),
    ),
    KnownModel(
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        *(576, 30, 49280, "99d145c244817551", SMOL_VOCABULARY),
        head=HEADS / "smolvlm-256m-instruct",
    ),
]


def shaped_like(config: DecoderConfig) -> KnownModel | None:
    """Return the known model that this one is, or may be a fine-tune of."""
    shape = (config.hidden_size, config.num_layers, config.vocab_size)
    return next((known for known in KNOWN_MODELS if known[1:4] == shape), None)


def sized_like(config: DecoderConfig) -> KnownModel | None:
    """Like `shaped_like`, but a fine-tune may also have added tokens."""
    size = (config.hidden_size, config.num_layers)
    return shaped_like(config) or next((x for x in KNOWN_MODELS if x[1:3] == size), None)


def tool_template_for(config: DecoderConfig, chat_template: str) -> Path | None:
    """A fine-tune gets it too, even with added tokens, unless it has a template of its own."""
    for known in KNOWN_MODELS:
        fits = known[1:3] == (config.hidden_size, config.num_layers)
        if fits and known.tool_template and known.tool_template[0] in chat_template:
            return known.tool_template[1]
    return None

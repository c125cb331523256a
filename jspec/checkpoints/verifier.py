"""Loading the model whose output is wanted."""

import os
from dataclasses import dataclass
from pathlib import Path

from jspec.checkpoints.config import decoder_config
from jspec.checkpoints.hub import locate, read_json
from jspec.checkpoints.tensors import Tensors
from jspec.errors import check_choice, check_int
from jspec.models.config import DecoderConfig
from jspec.models.decoder import Decoder, DecoderLayer

DTYPES = ("auto", "bfloat16", "float32")


@dataclass(frozen=True)
class Checkpoint:
    """A verifier's files, with the small ones read."""

    folder: Path
    config: DecoderConfig
    end_token_ids: frozenset[int]
    dtype: str

    @classmethod
    def open(cls, model: str | os.PathLike[str], dtype: str = "auto") -> "Checkpoint":
        check_choice("dtype", dtype, DTYPES)
        folder = locate(model, "model")
        raw = read_json(folder / "config.json")
        config = decoder_config(raw)
        if dtype == "auto":
            stored = raw.get("dtype") or raw.get("torch_dtype")
            dtype = "bfloat16" if stored in ("bfloat16", "float16") else "float32"
        generation = folder / "generation_config.json"
        ends = read_json(generation).get("eos_token_id") if generation.exists() else None
        ends = raw.get("eos_token_id") if ends is None else ends
        ends = [] if ends is None else ends if isinstance(ends, list) else [ends]
        end_ids = frozenset(check_int("eos_token_id", i, 0, config.vocab_size - 1) for i in ends)
        return cls(folder, config, end_ids, dtype)

    def load(self) -> Decoder:
        return build_decoder(self.config, Tensors.in_folder(self.folder, self.dtype))


def build_decoder(config: DecoderConfig, tensors: Tensors) -> Decoder:
    hidden, eps = config.hidden_size, config.norm_eps
    embedding = tensors.matrix("model.embed_tokens.weight", config.vocab_size, hidden)
    layers = [
        DecoderLayer(
            tensors.norm(f"{layer}.input_layernorm", hidden, eps),
            tensors.attention(layer, config, hidden),
            tensors.feed_forward(layer, config),
        )
        for layer in (f"model.layers.{index}" for index in range(config.num_layers))
    ]
    head = None
    if not config.tied_head or "lm_head.weight" in tensors:
        head = tensors.matrix("lm_head.weight", config.vocab_size, hidden)
    decoder = Decoder(config, embedding, layers, tensors.norm("model.norm", hidden, eps), head)
    tensors.finish()
    return decoder

"""Loading a language model: the verifier, or a smaller one that drafts for it."""

import os
import re
from dataclasses import dataclass

from jax.sharding import Mesh

from jspec.checkpoints.builder import Builder
from jspec.checkpoints.config import model_config
from jspec.checkpoints.decoder import build_decoder
from jspec.checkpoints.hub import Source, locate, read_json
from jspec.checkpoints.quantization.choice import choose_scheme
from jspec.checkpoints.quantization.modelslim import read_rotation
from jspec.checkpoints.quantization.scheme import Int8AtLoad, Scheme
from jspec.checkpoints.shards import Shards
from jspec.checkpoints.tensors import Tensors
from jspec.checkpoints.vision import build_tower, vision_config
from jspec.errors import check_choice, check_int, located
from jspec.models.config import DecoderConfig, VisionConfig
from jspec.models.decoder import Decoder
from jspec.models.fused import choose_fused

DTYPES = ("auto", "bfloat16", "float32")
DTYPE_KEYS = ("dtype", "torch_dtype")
RENAMED = {
    r"^model\.language_model\.": "model.",
    r"^model\.visual\.": "visual.",
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.w1\.": ".gate_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.w2\.": ".down_proj.",
}


@dataclass(frozen=True)
class Checkpoint:
    """A verifier's files, with the small ones read."""

    source: Source
    config: DecoderConfig
    vision: VisionConfig | None
    scheme: Scheme
    end_token_ids: frozenset[int]
    dtype: str

    @classmethod
    def open(
        cls, model: str | os.PathLike[str], dtype: str = "auto", quantization: str | None = None
    ) -> "Checkpoint":
        check_choice("dtype", dtype, DTYPES)
        source = locate(model, "model")
        raw = read_json(source.config_file)
        with located(str(source.config_file)):
            config = model_config(raw)
            vision = vision_config(raw, config)
        scheme, text = choose_scheme(source, quantization), raw.get("text_config") or {}
        if dtype == "auto":
            stored = next((x[key] for x in (raw, text) for key in DTYPE_KEYS if x.get(key)), None)
            dtype = "bfloat16" if stored in ("bfloat16", "float16") else "float32"
        return cls(source, config, vision, scheme, _end_token_ids(source, config.vocab_size), dtype)

    def load(self, mesh: Mesh | None = None, tensors: Tensors | None = None) -> Decoder:
        """Read the files, or else `tensors` that are named as in them."""
        tensors = with_common_names(tensors or Tensors.of(self.source))
        builder = Builder(tensors, self.dtype, self.scheme, Shards(mesh))
        rotation = read_rotation(self.source, self.config.hidden_size)
        with builder.building("Loading the model"):
            decoder = build_decoder(self.config, builder)
            if self.vision is not None:  # It runs once for each image, so int8 would gain little.
                builder.scheme = Scheme() if isinstance(self.scheme, Int8AtLoad) else self.scheme
                decoder.vision = build_tower(self.vision, self.config.hidden_size, builder)
        decoder.mesh, decoder.rotation = mesh, builder.shards.place(rotation)
        decoder.fused = choose_fused(self.config, builder.dtype) if mesh is None else None
        return decoder


def _end_token_ids(source: Source, vocab: int) -> frozenset[int]:
    for path in (source.folder / "generation_config.json", source.config_file):
        raw = read_json(path) if path.exists() else {}
        ends = (raw.get("text_config") or {}).get("eos_token_id", raw.get("eos_token_id"))
        if ends is not None:
            ends = ends if isinstance(ends, list) else [ends]
            return frozenset(check_int(f"eos_token_id in {path}", i, 0, vocab - 1) for i in ends)
    return frozenset()


def with_common_names(tensors: Tensors) -> Tensors:
    """Return a model's tensors under the names that a Llama or Qwen3-MoE would give them."""

    def common_name(name: str) -> str:
        for pattern, replacement in RENAMED.items():
            name = re.sub(pattern, replacement, name)
        return name

    tensors.rename(common_name)
    return tensors

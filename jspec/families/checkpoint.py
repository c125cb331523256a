"""Loading a language model: the verifier, or a smaller one that drafts for it."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jspec.checkpoints.adapter import Adapter, locate_with_adapter
from jspec.checkpoints.builder import Builder
from jspec.checkpoints.generation import end_token_ids, sampling_settings
from jspec.checkpoints.hub import GENERATION_CONFIG, Source, read_json
from jspec.checkpoints.locations import Location, Locations, as_parameters, by_leaf
from jspec.checkpoints.names import MTP, VISUAL, Naming, drop_tied_copy, with_common_names
from jspec.checkpoints.quantization.choice import choose_scheme
from jspec.checkpoints.quantization.modelslim import read_rotation
from jspec.checkpoints.quantization.scheme import AtLoad, Scheme
from jspec.checkpoints.shards import Shards
from jspec.checkpoints.tensors import FLOAT_TYPES, Tensors
from jspec.checkpoints.weight_files import list_adapter, list_tensors
from jspec.errors import check_choice, located
from jspec.families import family_of, model_config
from jspec.families.common.assembly import build_decoder, build_part
from jspec.families.common.vision import Vision
from jspec.layers.config import DecoderConfig
from jspec.layers.decoder import Decoder, digest

DTYPES = ("auto", "bfloat16", "float16", "float32")
DTYPE_KEYS = ("dtype", "torch_dtype")
IMAGE_SETTINGS = ("preprocessor_config.json", "processor_config.json")


@dataclass(frozen=True)
class Checkpoint:
    """A verifier's files, with the small ones read."""

    source: Source  # of the whole weights
    config: DecoderConfig
    vision: Vision | None
    scheme: Scheme
    named_dtype: str | None  # by the caller, or else by the config
    adapter: Adapter | None = None
    half: str = "bfloat16"  # the type in which a model of 16 bits runs
    written: dict[str, Any] = field(default_factory=dict, compare=False)  # its config.json

    @classmethod
    def open(
        cls,
        model: str | os.PathLike[str],
        dtype: str = "auto",
        quantization: str | None = None,
        revision: str | None = None,
        max_model_len: int | None = None,
    ) -> "Checkpoint":
        """Dynamic RoPE is scaled for `max_model_len`."""
        check_choice("dtype", dtype, DTYPES)
        source, adapter = locate_with_adapter(model, "model", revision)
        raw = read_json(source.config_file)
        with located(str(source.config_file)):
            config = model_config(raw, max_model_len)
            read_vision = family_of(config.family).vision
            vision = read_vision(raw) if read_vision else None
        written = (x.get(key) for x in (raw, raw.get("text_config") or {}) for key in DTYPE_KEYS)
        named = next((x for x in (dtype, *written) if x in FLOAT_TYPES), None)
        scheme = choose_scheme(source, quantization)
        config = with_adapter(config, adapter, max_model_len)
        half = "float16" if dtype == "float16" else "bfloat16"
        if adapter and adapter.source.config_file.exists():
            raw = read_json(adapter.source.config_file)
        return cls(source, config, vision, scheme, named, adapter, half, raw)

    @property
    def sources(self) -> list[Source]:
        """An adapter's own tokenizer and settings come before its base's."""
        return [self.adapter.source, self.source] if self.adapter else [self.source]

    def file(self, name: str) -> Path:
        paths = [source.folder / name for source in self.sources]
        return next((path for path in paths if path.exists()), paths[-1])

    @cached_property
    def end_token_ids(self) -> frozenset[int]:
        names = (GENERATION_CONFIG, "config.json")
        paths = [source.folder / name for name in names for source in self.sources]
        return end_token_ids(paths, self.config.vocab_size)

    @cached_property
    def sampling(self) -> dict[str, Any]:
        return sampling_settings(self.file(GENERATION_CONFIG))

    @cached_property
    def dtype(self) -> str:
        """The type of products. Where nothing names one, this downloads the weights to see."""
        stored = self.named_dtype or Tensors.of(self.source).main_float_type()
        return self.half if stored in ("bfloat16", "float16") else "float32"

    @cached_property
    def settings_files(self) -> dict[str, bytes]:
        """Those that a saved model takes over. A load reads them, since its folder may not last."""
        paths = map(self.file, (GENERATION_CONFIG, *IMAGE_SETTINGS))
        return {path.name: path.read_bytes() for path in paths if path.exists()}

    def parameters(self, locations: Locations) -> dict[str, list[Location]]:
        """Return the locations of each tensor, by the name of transformers' parameter."""
        wrapped = self.vision is not None or self.written.get("text_config")
        return as_parameters(locations, self._naming.wrapped if wrapped else None)

    def unread_tensors(self, skipped: tuple[str, ...]) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the tensors in the files that the model does not hold, such as an idle tower's."""
        unused = self._naming.unused
        has_adapter = not (unused and self.adapter) or self.sources[0].folder.is_dir()
        if not (self.source.config_file.exists() and has_adapter):  # deleted since the load
            if unused and self.written.get("text_config"):
                warnings.warn("The towers are not saved, since their files are gone.", stacklevel=2)
            return
        naming = self._naming._replace(unused=())
        tensors = with_common_names(Tensors.of(self.source), naming, self.config.tied_head)
        if self.adapter and unused:
            self.adapter.merge_into(tensors, naming, self.config.tied_head)
        for prefix in (x for x in (MTP, *unused) if x not in skipped):
            own = {x: tensors.peek(x) for x in tensors if x.startswith(prefix)}
            if any(x.dtype not in FLOAT_TYPES for x in own.values()):
                warnings.warn(f"The quantized {prefix}* tensors are not saved.", stacklevel=2)
                continue
            for name, tensor in own.items():
                yield name if prefix == MTP else tensors.name_in_file(name), tensor.read()

    @property
    def _naming(self) -> Naming:
        return family_of(self.config.family).naming

    def files(self) -> list[Path]:
        """Return every file that the model's answers depend on. This downloads the weights."""
        stored = list(list_tensors(self.source)[0].values())
        stored += list_adapter(self.adapter.source)[0].values() if self.adapter else []
        return [x.path for x in stored] + [
            x for source in self.sources for x in source.small_files()
        ]

    def tensors(self) -> Tensors:
        """Return the tensors in the files, with common names and with any adapter merged."""
        return model_tensors(self.source, self.adapter, self.config)

    def weights_digest(self) -> str:
        """Hash a few rows of attention, to tell apart fine-tunes that did not train the norms.

        They come from the files, since a model in float16 has rounded its smallest weights.
        """
        config = self.config
        attending = list(config.attention_layers)

        def first_rows(index: int) -> list[Array]:
            builder = Builder(self.tensors(), jnp.bfloat16, self.scheme)
            built = build_part(config.layers[index].mixer, builder, f"model.layers.{index}", config)
            return [x.matrices[0].rows(jnp.zeros(1, int)) for x in (built.qkv, built.out)]

        return digest([*first_rows(attending[0]), *first_rows(attending[-1])])

    def load(self, mesh: Mesh | None = None, tensors: Tensors | None = None) -> Decoder:
        """Read the files, or else `tensors` that have common names."""
        return self.load_with_locations(mesh, tensors)[0]

    def load_with_locations(
        self, mesh: Mesh | None = None, tensors: Tensors | None = None
    ) -> tuple[Decoder, Locations]:
        if tensors is None:
            tensors = self.tensors()
            if self.config.tied_head:
                drop_tied_copy(tensors)
        tensors.discard_under(MTP)  # The drafter reads these.
        tensors.discard_under(*unread_prefixes(self.config, self.vision is not None))
        builder = Builder(tensors, self.dtype, self.scheme, Shards(mesh))
        rotation = read_rotation(self.source, self.config.hidden_size)
        with builder.building("Loading the model"):
            decoder = build_decoder(self.config, builder)
            # A fine-tune on text may have been saved without its tower.
            if self.vision is not None and builder.has_matrix(VISUAL[:-1]):
                # It runs once for each image, so int8 would gain little.
                builder.scheme = Scheme() if isinstance(self.scheme, AtLoad) else self.scheme
                decoder.vision = self.vision.build(builder, self.config.hidden_size)
        decoder.mesh = mesh
        decoder.rotation = builder.shards.place(rotation)
        return decoder, by_leaf(builder.locations, decoder)


def unread_prefixes(config: DecoderConfig, has_tower: bool) -> list[str]:
    """Files hold keys and values even for layers that borrow theirs, and may hold a tower."""
    borrowing = (index for index, x in config.attention_layers.items() if x.borrows)
    prefixes = [f"model.layers.{index}.self_attn.{x}_" for index in borrowing for x in "kv"]
    return prefixes + [VISUAL] * (not has_tower and family_of(config.family).vision is not None)


def with_adapter(
    config: DecoderConfig, adapter: Adapter | None, length: int | None = None
) -> DecoderConfig:
    """Return the base's config, or the adapter's own, with a vocabulary that may be resized."""
    if adapter is None:
        return config
    vocab_size = adapter.vocab_size(family_of(config.family).naming) or config.vocab_size
    if (path := adapter.source.config_file).exists():
        with located(str(path)):
            config = replace(model_config(read_json(path), length), tied_head=config.tied_head)
    return replace(config, vocab_size=vocab_size)


def model_tensors(source: Source, adapter: Adapter | None, config: DecoderConfig) -> Tensors:
    naming = family_of(config.family).naming
    tensors = with_common_names(Tensors.of(source), naming, config.tied_head)
    if adapter:
        adapter.merge_into(tensors, naming, config.tied_head)
    return tensors

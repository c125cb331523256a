"""Reading transformers' `config.json`.

transformers' own config classes import torch wherever it is installed, which would add seconds to
every start. So each family repeats the defaults of its class, and a test compares them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jspec.checkpoints.names import Naming
from jspec.errors import JspecError, check_choice, check_int, check_number
from jspec.families.common.rope import read_rope
from jspec.families.common.vision import Vision
from jspec.layers.config import (
    AttentionConfig,
    DecoderConfig,
    ExpertsConfig,
    LayerConfig,
    MlpConfig,
)
from jspec.ops.attention import HeadShape, Rope


class Keys(dict[str, Any]):
    """A text model's config over its family's defaults, with readers for the usual keys."""

    def __init__(self, given: Mapping[str, Any], family: str, length: int | None = None):
        """`length` is the context that the user asked for."""
        super().__init__(given)
        self._family = family
        self._length = length

    def changed(self, changes: Mapping[str, Any]) -> "Keys":
        return Keys({**self, **changes}, self._family, self._length)

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        return check_int(key, default if self.get(key) is None else self[key], least)

    def flag(self, key: str) -> bool:
        return bool(self.get(key))

    @property
    def depth(self) -> int:
        return self.size("num_hidden_layers")

    @property
    def heads(self) -> HeadShape:
        queries = self.size("num_attention_heads")
        keys = self.size("num_key_value_heads", queries)
        if queries % keys:
            raise JspecError(f"num_key_value_heads ({keys}) must divide the {queries} query heads.")
        return HeadShape(queries, keys, self.size("head_dim", self.size("hidden_size") // queries))

    def layer_types(self, other: str) -> list[str]:
        """Each is "full_attention" or the `other` type."""
        types = self["layer_types"]
        if not isinstance(types, list) or len(types) != self.depth:
            raise JspecError(f"layer_types must list {self.depth} layers, not {types!r}.")
        return [check_choice("Each of layer_types", x, ("full_attention", other)) for x in types]

    def windows(self, slides: Callable[[int], bool] = lambda _: True) -> list[int | None]:
        """Return each layer's window. `layer_types` says which layers slide, or else `slides`."""
        if self.get("layer_types") is None:
            sliding = [slides(index) for index in range(self.depth)]
        else:
            sliding = [x != "full_attention" for x in self.layer_types("sliding_attention")]
        return [self.size("sliding_window") if x else None for x in sliding]

    def attention(self, bias: bool = False, **fields: Any) -> AttentionConfig:
        """`bias` is for all four projections."""
        biases: dict[str, Any] = {"qkv_bias": bias, "out_bias": bias}
        return AttentionConfig(self.heads, self._rope()[0], **biases | fields)

    def mlp(self, bias: bool = False) -> MlpConfig:
        return MlpConfig(self.size("intermediate_size"), bias)

    def experts(self, width_key: str, **fields: Any) -> ExpertsConfig:
        count = self.size("num_local_experts" if self.flag("num_local_experts") else "num_experts")
        active = check_int("num_experts_per_tok", self["num_experts_per_tok"], 1, count)
        return ExpertsConfig(count, active, self.size(width_key), **fields)

    def decoder(self, layers: Sequence[LayerConfig], norm_offset: float = 0.0) -> DecoderConfig:
        if self.get("hidden_act", "silu") not in ("silu", "swish"):
            raise JspecError(f"hidden_act {self['hidden_act']!r} is not supported, only 'silu'.")
        return DecoderConfig(
            family=self._family,
            vocab_size=self.size("vocab_size"),
            hidden_size=self.size("hidden_size"),
            max_positions=self._rope()[1],
            tied_head=self.flag("tie_word_embeddings"),
            layers=tuple(layers),
            norm_eps=check_number("rms_norm_eps", self.get("rms_norm_eps", 1e-6), 0),
            norm_offset=norm_offset,
        )

    def _rope(self) -> tuple[Rope, int]:
        return read_rope(self, self.heads.dim, self.size("max_position_embeddings"), self._length)


class SmallModel(NamedTuple):
    name: str
    hidden_size: int
    num_layers: int


@dataclass(frozen=True)
class Family:
    """All that jspec knows of one architecture."""

    read: Callable[[Keys], DecoderConfig]
    defaults: Mapping[str, Any]  # the values of absent keys
    partial_rope: bool = False  # whether transformers honours `partial_rotary_factor`
    naming: Naming = Naming()
    vision: Callable[[Mapping[str, Any]], Vision | None] | None = None  # reads the whole config
    # What `AutoTokenizer` takes if the files name no class, and for some model types even if so
    tokenizer: str | None = None
    overrules_tokenizer: tuple[str, ...] = ()
    # Drafters to suggest: by a pattern in the model's name, and by the size of its vocabulary
    published_heads: Mapping[str, str] = field(default_factory=dict)
    small_models: Mapping[int, SmallModel] = field(default_factory=dict)

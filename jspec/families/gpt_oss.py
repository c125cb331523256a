"""gpt-oss: attention sinks, a window in every other layer, and experts with biases."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float

from jspec.checkpoints.builder import Builder
from jspec.checkpoints.names import Naming
from jspec.errors import check_number
from jspec.families.common.assembly import build_part, stream_norm
from jspec.families.common.config import Family, Keys
from jspec.layers.config import DecoderConfig, ExpertsConfig, LayerConfig
from jspec.layers.experts import Experts

YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False}
YARN["original_max_position_embeddings"] = 4096


@dataclass(frozen=True)
class ClampedConfig(ExpertsConfig):
    alpha: float = 1.702
    limit: float = 7.0


def read(keys: Keys) -> DecoderConfig:
    if not keys.flag("rope_parameters") and not keys.flag("rope_scaling"):
        keys["rope_scaling"] = YARN
    shape = keys.experts("intermediate_size", sigmoid=False, normed=True)
    alpha, limit = (check_number(key, keys[key], 0) for key in ("swiglu_alpha", "swiglu_limit"))
    experts = ClampedConfig(**vars(shape), alpha=alpha, limit=limit)
    attention = keys.attention(bias=keys.flag("attention_bias"), sinks=True)
    config = keys.decoder([LayerConfig(attention, experts)] * keys.depth)
    return config.with_windows(keys.windows(lambda index: index % 2 == 0))


class ClampedExperts(Experts):
    config: ClampedConfig
    router_bias: Float[Array, " E"]

    def router_logits(self, tokens: Float[Array, "M H"]) -> Float[Array, "M E"]:
        return super().router_logits(tokens) + self.router_bias

    def activation(self, x: Float[Array, "M 2*I"]) -> Float[Array, "M I"]:
        """Gates and values alternate. So the halves that are read as two matrices hold both."""
        limit = self.config.limit
        gate = jnp.minimum(x[..., 0::2], limit)
        up = jnp.clip(x[..., 1::2], -limit, limit)
        return (up + 1) * gate * jax.nn.sigmoid(self.config.alpha * gate)


@build_part.register
def _(config: ClampedConfig, builder: Builder, layer: str, model: DecoderConfig) -> Experts:
    name = f"{layer}.mlp"
    count = config.count
    width = model.hidden_size
    stacks = builder.experts(f"{name}.experts", count, width, config.width, transposed=True)
    biases = (
        builder.expert_vectors(f"{name}.experts.gate_up_proj_bias", count, 2 * config.width),
        builder.expert_vectors(f"{name}.experts.down_proj_bias", count, width),
    )
    experts = ClampedExperts(
        config,
        stream_norm(builder, f"{layer}.post_attention_layernorm", model),
        builder.router(f"{name}.router", count, width),
        None,
        stacks._replace(biases=biases),
        builder.shards.count > 1,
    )
    experts.router_bias = nnx.data(builder.vectors({f"{name}.router.bias": count}))
    return experts


FAMILY = Family(
    read,
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 2**17,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "sliding_window": 128,
        "attention_bias": True,
        "num_experts": 128,
        "num_experts_per_tok": 4,
        "swiglu_alpha": ClampedConfig.alpha,
        "swiglu_limit": ClampedConfig.limit,
    },
    naming=Naming(transposed_experts=True),
)

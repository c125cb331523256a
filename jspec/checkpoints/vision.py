"""Reading the vision tower of Qwen2.5-VL."""

from collections.abc import Mapping
from typing import Any

from jspec.checkpoints.builder import Builder
from jspec.checkpoints.locations import Location
from jspec.checkpoints.rope import DEFAULT_THETA, rope_settings
from jspec.errors import JspecError, check_choice, check_int, check_number, check_object, located
from jspec.models.config import DecoderConfig, VisionConfig
from jspec.models.float16 import cast_weight
from jspec.models.layers import FeedForward, Linear, Mlp
from jspec.models.matrices import Dense
from jspec.models.vision import PatchMerger, VisionBlock, VisionTower

PREFIX, EPS = "visual", 1e-6
DEFAULTS = {
    "depth": 32,
    "hidden_size": 3584,
    "intermediate_size": 3420,
    "num_heads": 16,
    "patch_size": 14,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "window_size": 112,
}


def vision_config(raw: Mapping[str, Any], text: DecoderConfig) -> VisionConfig | None:
    if text.family != "qwen2_5_vl":
        return None
    own = check_object("vision_config", raw.get("vision_config"))
    token = check_int("image_token_id", raw.get("image_token_id", 151655), 0)
    with located("vision_config"):
        check_choice("hidden_act", own.get("hidden_act", "silu"), ["silu"])
        size = {key: check_int(key, own.get(key, usual), 1) for key, usual in DEFAULTS.items()}
        whole = own.get("fullatt_block_indexes", [7, 15, 23, 31])
        if not isinstance(whole, list):
            raise JspecError(f"fullatt_block_indexes must be a list, not {whole!r}.")
        patch, merge = size["patch_size"], size["spatial_merge_size"]
        theta = rope_settings(own).get("rope_theta", DEFAULT_THETA)
        return VisionConfig(
            image_token_id=token,
            depth=size["depth"],
            hidden_size=size["hidden_size"],
            intermediate_size=size["intermediate_size"],
            num_heads=size["num_heads"],
            patch_shape=(3, size["temporal_patch_size"], patch, patch),
            merge=merge,
            window_tokens=check_int(
                "window_size in tokens", size["window_size"] // merge // patch, 1
            ),
            whole_image_blocks=tuple(
                check_int("Each of fullatt_block_indexes", i, 0) for i in whole
            ),
            rope_theta=check_number("rope_theta", theta, 0, above=True),
        )


def build_tower(config: VisionConfig, width: int, builder: Builder) -> VisionTower:
    """Every device gets the whole tower. `width` is the decoder's."""
    hidden, inner, merged = config.hidden_size, config.intermediate_size, config.merge**2

    def linear(name: str, outputs: int, inputs: int) -> Linear:
        return builder.linear({f"{PREFIX}.{name}": outputs}, inputs, bias=True)

    def block(name: str) -> VisionBlock:
        first, second = (builder.norm(f"{PREFIX}.{name}.norm{i}", hidden, EPS) for i in (1, 2))
        gate_up = {f"{PREFIX}.{name}.mlp.{x}_proj": inner for x in ("gate", "up")}
        mlp = Mlp(
            builder.linear(gate_up, hidden, True), linear(f"{name}.mlp.down_proj", hidden, inner)
        )
        qkv, out = (
            linear(f"{name}.attn.qkv", 3 * hidden, hidden),
            linear(f"{name}.attn.proj", hidden, hidden),
        )
        return VisionBlock(first, qkv, out, FeedForward(second, mlp))

    # A convolution whose stride is its size is a product.
    name, shape, dtype = (
        f"{PREFIX}.patch_embed.proj.weight",
        (hidden, *config.patch_shape),
        builder.dtype,
    )

    def flat(kernel: Any) -> Any:
        return cast_weight(kernel.reshape(hidden, -1), dtype, name)

    embed = builder.shards.place(flat(builder.tensors.read(name, *shape)))
    builder.locations[name] = Location(shape, flat, embed)
    merger = PatchMerger(
        builder.norm(f"{PREFIX}.merger.ln_q", hidden, EPS),
        linear("merger.mlp.0", merged * hidden, merged * hidden),
        linear("merger.mlp.2", width, merged * hidden),
        merged,
    )
    blocks = [block(f"blocks.{index}") for index in range(config.depth)]
    return VisionTower(config, Linear([Dense(embed)]), blocks, merger)

"""Compile the whole round for three large deployments, from abstract weights. See `chips.py`.

One layer is built from zeros by the real loader, on simulated devices. Its shapes and shardings
then stand for every layer. The script fails if the cache is not updated in place, or if scratch
memory could hold an expanded copy of the weights.
"""

import chips  # isort: skip

import re
import time
from collections import Counter
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import typer
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from zeros import Zeros

from jspec.checkpoints.builder import Builder
from jspec.checkpoints.config import model_config
from jspec.checkpoints.decoder import build_decoder
from jspec.checkpoints.heads.build import build_drafter
from jspec.checkpoints.heads.config import head_config
from jspec.checkpoints.heads.layouts import Layout
from jspec.checkpoints.quantization import arrays
from jspec.checkpoints.quantization.scheme import Scheme
from jspec.checkpoints.shards import Shards
from jspec.checkpoints.tensors import Tensors
from jspec.decoding import programs
from jspec.decoding.state import Models, Plan
from jspec.drafters.tree import Shape
from jspec.models.matrices import Weight
from jspec.models.parallel import DATA, MODEL

jax.config.update("jax_num_cpu_devices", 8)
KEYS = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
KEYS += ["num_attention_heads", "num_key_value_heads"]
COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)
DRAFT_VOCAB = 32000


class Deployment(NamedTuple):
    name: str
    chip: str
    devices: int
    config: dict[str, Any]
    codes: Any  # the type of the quantized weights
    head: Layout
    drafts: int


def sizes(family: str, *values: int) -> dict[str, Any]:
    return {"model_type": family, "head_dim": 128, **dict(zip(KEYS, values, strict=True))}


LLAMA = sizes("llama", 128256, 4096, 14336, 32, 32, 8)
QWEN = sizes("qwen2_5_vl", 152064, 3584, 18944, 28, 28, 4)
MINIMAX = sizes("minimax_m2", 200064, 3072, 1536, 62, 48, 8) | {"rotary_dim": 64}
DEPLOYMENTS = {
    "llama": Deployment("Llama-3.1-8B, FP8", "h100", 1, LLAMA, jnp.float8_e4m3fn, Layout.EAGLE1, 5),
    "qwen": Deployment("Qwen2.5-VL-7B", "v6e", 1, QWEN, None, Layout.EAGLE3, 3),
    "minimax": Deployment("MiniMax-M2.5, int8", "h100", 8, MINIMAX, np.int8, Layout.EAGLE3, 3),
}


class ByRow(Scheme):
    def __init__(self, codes: Any):
        self.codes = codes

    def read(
        self, tensors: Tensors, name: str, outputs: int, inputs: int, dtype: jnp.dtype
    ) -> Weight:
        if self.codes is None or not name.endswith("_proj"):
            return super().read(tensors, name, outputs, inputs, dtype)
        codes, scales = np.zeros((outputs, inputs), self.codes), np.ones((outputs, 1), np.float32)
        matrix = arrays.quantized(codes, scales, None, None, inputs, inputs, dtype)
        return replace(matrix, int8_inputs=self.codes == np.int8)


def build(case: Deployment, mesh: Mesh, layers: int | None) -> Models:
    whole, shards = model_config(case.config), Shards(mesh)
    one = model_config(case.config | {"num_hidden_layers": 1})
    verifier = build_decoder(one, Builder(Zeros(), jnp.bfloat16, ByRow(case.codes), shards))
    depth = layers or whole.num_layers
    verifier.config = replace(verifier.config, num_layers=depth, windows=(None,) * depth)
    verifier.layers = nnx.List([verifier.layers[0]] * depth)
    raw = case.config | {"num_hidden_layers": 1, "draft_vocab_size": DRAFT_VOCAB}
    if whole.rope_sections:
        raw["rope_scaling"] = {"type": "mrope", "mrope_section": list(whole.rope_sections)}
    if whole.experts:  # The published head's size is not known; this is that of the active experts.
        raw["intermediate_size"] = whole.experts.active * whole.experts.width
    config, _ = head_config(raw, case.head, verifier.config)
    drafter = build_drafter(config, Builder(Zeros(), jnp.bfloat16, None, shards), verifier, False)
    if whole.experts:  # QuaRot's correction
        drafter.rotation = jnp.eye(whole.hidden_size)
    return Models(verifier, drafter)


def size_of(tree: Any) -> int:
    """Return the bytes on one device."""
    shapes = ((x.sharding.shard_shape(x.shape), x.dtype) for x in jax.tree.leaves(tree))
    return sum(int(np.prod(shape)) * dtype.itemsize for shape, dtype in shapes)


def compile_case(case: Deployment, rows: int, capacity: int, layers: int | None) -> str:
    (chip,) = chips.chosen([case.chip])
    simulated, real = (
        Mesh(np.array(devices[: case.devices])[None], (DATA, MODEL))
        for devices in (jax.devices(), chip.devices(case.devices))
    )
    layout, leaves = programs.Layout.of(build(case, simulated, layers))
    layout = replace(layout, mesh=real)

    def abstract(spec: Any, tree: Any) -> Any:
        sharding = NamedSharding(real, spec)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree
        )

    weights = tuple(map(abstract, layout.specs, leaves))
    state = programs.empty.eval_shape(layout, weights, rows, capacity)
    state = jax.tree.map(abstract, layout.state_specs(state, True), state)
    started, count = time.perf_counter(), abstract(programs.EVERYWHERE, np.int32(1))
    wanted = abstract(programs.EVERYWHERE, np.ones(rows, bool))
    compiled = programs.rounds.lower(
        layout, weights, state, wanted, count, Plan(Shape.chain(case.drafts), chip.kernels)
    ).compile()
    seconds = time.perf_counter() - started

    memory: Any = compiled.memory_analysis()
    scratch, cache = memory.temp_size_in_bytes, size_of((state.cache, state.drafter.cache))
    if chip.kernel_calls(compiled) != chip.calls_in_round(case.drafts):
        raise SystemExit(f"{case.name}: {chip.kernel_calls(compiled)} Pallas kernel calls.")
    if memory.alias_size_in_bytes < cache:
        raise SystemExit(f"{case.name}: the cache is not donated.")
    if scratch > min(cache, size_of(weights)) / 2 and layers is None:
        raise SystemExit(
            f"{case.name}: {scratch:,} bytes of scratch could copy the cache or weights."
        )
    found = Counter(COLLECTIVE.findall(str(compiled.as_text())))
    cells = [
        case.name,
        f"{case.devices} x {case.chip}",
        *(f"{size / 1e9:.2f}" for size in (memory.argument_size_in_bytes, cache, scratch)),
        f"{seconds:.0f}",
        ", ".join(f"{number} {kind}" for kind, number in found.items()) or "none",
    ]
    return f"| {' | '.join(cells)} |"


def main(
    names: Annotated[
        list[str] | None, typer.Argument(help="llama, qwen, minimax; all by default.")
    ] = None,
    rows: Annotated[int, typer.Option(help="Batch size.")] = 8,
    capacity: Annotated[int, typer.Option(help="Tokens in each row's cache.")] = 4096,
    layers: Annotated[int | None, typer.Option(help="Fewer layers, for a quick check.")] = None,
) -> None:
    if unknown := set(names or ()) - DEPLOYMENTS.keys():
        raise typer.BadParameter(f"unknown deployment {unknown.pop()!r}")
    print(
        "| Model | Devices | Arguments, GB | Of that, cache | Scratch, GB | Seconds | Collectives |"
    )
    print("|---|---|---|---|---|---|---|")
    for name in names or DEPLOYMENTS:
        print(compile_case(DEPLOYMENTS[name], rows, capacity, layers), flush=True)


if __name__ == "__main__":
    typer.run(main)

"""Compile the whole round for a TPU v5e and an H100, with the real compilers and no chip.

Needs `scripts/requirements-compile.txt`. Run it under `unshare -n` where that is allowed.
"""

import os

# Set before libtpu loads: without them it asks a cloud metadata address about its host.
os.environ.update(
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    TPU_WORKER_HOSTNAMES="localhost",
    JAX_PLATFORMS="cpu",
    JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1",
)

import time
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import typer
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jspec.checkpoints.config import decoder_config
from jspec.checkpoints.eagle3 import load_drafter
from jspec.checkpoints.tensors import Tensors
from jspec.checkpoints.verifier import build_decoder
from jspec.decoding.round import run_rounds
from jspec.decoding.state import Models, Plan, empty_state
from jspec.drafters.copy_first import CopyFirstDrafter
from jspec.engine.choices import ACCELERATOR_DRAFTS, BUNDLED_HEAD

SMOLLM2_135M = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  l2_cache_size: 52428800  memory_bandwidth: 3352320000000  device_memory_size: 84942979072
}
"""
# Target -> (kernels, topology, what their calls are named in the compiled program)
TARGETS: dict[str, tuple[str, dict[str, Any], str]] = {
    "v5e": ("tpu", {"platform": "tpu", "topology_name": "v5e:2x2"}, "tpu_custom_call"),
    "h100": ("gpu", {"platform": "cuda", "topology": "1x1x1", "target_config": H100}, "mosaic_gpu"),
}


class Zeros(Tensors):
    def raw(self, name: str, *shape: int) -> np.ndarray:
        return np.zeros(shape, jnp.bfloat16)


def compile_for(target: str, models: Models, rows: int, capacity: int) -> str:
    kernels, topology, call = TARGETS[target]
    device = topologies.get_topology_desc(**topology).devices[0]
    sharding = NamedSharding(Mesh([device], ("device",)), PartitionSpec())
    state = jax.eval_shape(lambda: empty_state(models, rows, capacity))
    arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        (models, state, np.int32(1)),
    )
    started = time.perf_counter()
    rounds = jax.jit(run_rounds, static_argnames="plan", donate_argnames="state")
    compiled = rounds.lower(*arguments, Plan(ACCELERATOR_DRAFTS, kernels)).compile()
    seconds = time.perf_counter() - started
    # A filter and a draw for each draft, and again for the verifier.
    calls = str(compiled.as_text()).count(f'custom_call_target="{call}')
    if calls != 2 * (ACCELERATOR_DRAFTS + 1):
        raise SystemExit(f"{target}: the compiled round holds {calls} Pallas kernel calls.")
    return (
        f"{target}: compiled at batch {rows} in {seconds:.0f} s, with {calls} Pallas kernel calls"
    )


def main(
    targets: Annotated[list[str] | None, typer.Argument(help="v5e, h100; both by default.")] = None,
    rows: Annotated[int, typer.Option(help="Batch size.")] = 8,
    capacity: Annotated[int, typer.Option(help="Tokens in each row's cache.")] = 1024,
) -> None:
    if unknown := set(targets or ()) - TARGETS.keys():
        raise typer.BadParameter(f"unknown target {unknown.pop()!r}; choose v5e or h100")
    verifier = build_decoder(decoder_config(SMOLLM2_135M), Zeros({}, "zeros", jnp.bfloat16))
    models = Models(verifier, CopyFirstDrafter(load_drafter(BUNDLED_HEAD, verifier)))
    for target in targets or TARGETS:
        print(compile_for(target, models, rows, capacity), flush=True)


if __name__ == "__main__":
    typer.run(main)

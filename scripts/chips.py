"""The real TPU and GPU compilers, with no chip. Import this before jax.

Needs `scripts/requirements-compile.txt`. Run its users under `unshare -n` where that is allowed.
"""

import os
import re

# Set before libtpu loads: without them it asks a cloud metadata address about its host.
os.environ.update(
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    TPU_WORKER_HOSTNAMES="localhost",
    JAX_PLATFORMS="cpu",
    JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1",
)

from typing import Annotated, Any, NamedTuple

import jax
import typer
from jax.experimental import topologies
from jax.experimental.layout import Format, Layout
from jax.sharding import AbstractDevice, AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jspec.decoding.state import Plan
from jspec.models.decoder import Decoder
from jspec.models.kernels import Kernels

KERNELS = {"sampling": "(survey|settle|write)_rows|block_masses", "attention": "paged_attention"}
# Lowering JAX's own TPU kernels needs the name of a chip.
V5E = AbstractMesh((1,), ("device",), abstract_device=AbstractDevice("TPU v5 lite", 1, "tpu"))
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


class Chip(NamedTuple):
    name: str
    kernels: str
    topology: dict[str, Any]
    call: str  # what a kernel's call is named in the compiled program

    @property
    def calls_to_settle(self) -> int:
        return 2 if self.kernels == "gpu" else 1

    def calls_in_round(self, plan: Plan) -> int:
        """Every kernel runs once for each sampled draft, and once more for the verifier."""
        return (self.calls_to_settle + 2) * (1 if plan.shape.branches else plan.shape.nodes + 1)

    @property
    def model_kernels(self) -> Kernels:
        return Kernels(self.kernels, self.kernels, self.kernels, fp8=self.kernels == "gpu")

    def check_round(self, name: str, text: str, plan: Plan, verifier: Decoder) -> None:
        """Exit unless the text of a round calls every kernel that it should."""
        calls = [line for line in text.splitlines() if self.call in line and "custom" in line]
        found = {
            x: sum(bool(re.search(pattern, y)) for y in calls) for x, pattern in KERNELS.items()
        }
        config = verifier.config
        # JAX's attention kernel for TPU takes no tree, and no narrow head.
        attends = self.kernels == "gpu" or not (plan.shape.branches or config.head_dim % 128)
        if (
            found["sampling"] != self.calls_in_round(plan)
            or (attends and not found["attention"])
            or (config.experts and len(calls) == sum(found.values()))
        ):
            raise SystemExit(
                f"{name}: the round has {len(calls)} kernel calls, among them {found}."
            )

    def devices(self, count: int) -> list[jax.Device]:
        """Return `count` chips of one host."""
        shape = {"topology": f"1x1x{count}"} if self.kernels == "gpu" else {}
        return list(topologies.get_topology_desc(**self.topology | shape).devices[:count])

    def place(self, arguments: Any, row_major: bool = False) -> Any:
        """Return the shapes of a tree of arrays, as if they lay on this chip."""
        sharding = NamedSharding(Mesh(self.devices(1), ("device",)), PartitionSpec())

        def shape(x: Any) -> jax.ShapeDtypeStruct:
            pinned = row_major and x.ndim == 3
            where = Format(Layout((0, 1, 2)), sharding) if pinned else sharding
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where)

        return jax.tree.map(shape, arguments)

    def kernel_calls(self, compiled: jax.stages.Compiled) -> int:
        return str(compiled.as_text()).count(f'custom_call_target="{self.call}')


CHIPS = [
    Chip("v5e", "tpu", {"platform": "tpu", "topology_name": "v5e:2x2"}, "tpu_custom_call"),
    Chip("v6e", "tpu", {"platform": "tpu", "topology_name": "v6e:2x2"}, "tpu_custom_call"),
    Chip(
        "h100",
        "gpu",
        {"platform": "cuda", "target_config": H100},
        "mosaic_gpu",
    ),
]
Names = Annotated[list[str] | None, typer.Argument(help="v5e, v6e, h100; all by default.")]


def chosen(names: list[str] | None) -> list[Chip]:
    if unknown := set(names or ()) - {chip.name for chip in CHIPS}:
        raise typer.BadParameter(f"unknown chip {unknown.pop()!r}; choose v5e, v6e or h100")
    return [chip for chip in CHIPS if not names or chip.name in names]

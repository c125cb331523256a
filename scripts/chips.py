"""The real TPU and GPU compilers, with no chip. Import this before jax.

Needs `scripts/requirements-compile.txt`. Run its users under `unshare -n` where that is allowed.
"""

import os
import re
import warnings

from jspec.layers.config import ExpertsConfig

# Set before libtpu loads: without them it asks a cloud metadata address about its host.
os.environ.update(
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    TPU_WORKER_HOSTNAMES="localhost",
    JAX_PLATFORMS="cpu",
    JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1",
)

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple, TypeVar
from unittest import mock

import jax
import typer
from deployments import Deployment
from jax.experimental import topologies
from jax.experimental.layout import Format, Layout
from jax.sharding import AbstractDevice, AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jspec.decoding.state import Plan
from jspec.families import model_config
from jspec.loading import kernel_choice
from jspec.ops.kernels import Kernels
from pallas_kernels import cards, verdicts
from pallas_kernels.cards import Card

Result = TypeVar("Result")

KERNELS = {
    "sampling": "(survey|write)_rows|find_thresholds|block_masses",
    "attention": "paged_attention",
}
# Lowering JAX's own TPU kernels needs the name of a chip.
V5E = AbstractMesh((1,), ("device",), abstract_device=AbstractDevice("TPU v5 lite", 1, "tpu"))


class Gpu(NamedTuple):
    card: Card
    l2_cache: int  # MiB
    memory: int  # GiB
    bandwidth: int  # GB/s

    def target_config(self, name: str) -> str:
        """Describe the card to XLA. Figures that no choice of ours depends on are an H100's."""
        major, minor = self.card.capability
        extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
        shared = self.card.shared_bytes if major >= 8 else 2**16
        return f"""
        platform_name: "CUDA"
        device_description_str: "NVIDIA {name.upper()}"
        dnn_version_info {{ major: 9 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
          core_count: {self.card.cores}  fpus_per_core: 128  clock_rate_ghz: 1.98
          threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
          shared_memory_per_block: 49152  shared_memory_per_block_optin: {shared}
          shared_memory_per_core: {shared + 1024}
          registers_per_core_limit: 65536  registers_per_block_limit: 65536
          block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
          l2_cache_size: {self.l2_cache << 20}  memory_bandwidth: {self.bandwidth * 10**9}
          device_memory_size: {self.memory << 30}
        }}"""


class Chip(NamedTuple):
    name: str
    gpu: Gpu | None = None  # None for a TPU

    @property
    def kernels(self) -> str:
        return "gpu" if self.gpu else "tpu"

    @property
    def call(self) -> str:
        """What a kernel's call is named in the compiled program."""
        return "mosaic_gpu" if self.gpu else "tpu_custom_call"

    @property
    def calls_for_thresholds(self) -> int:
        return 2 if self.kernels == "gpu" else 1

    def calls_in_round(self, plan: Plan) -> int:
        """Every kernel runs once for each sampled draft, and once more for the verifier."""
        return (self.calls_for_thresholds + 2) * (
            1 if plan.verification == "coupled" else plan.shape.nodes + 1
        )

    @contextmanager
    def as_default_device(self) -> Iterator[None]:
        """Make jspec choose as it would on this chip, with every self-check passed."""
        device = SimpleNamespace(platform=self.kernels, device_kind=self.name)
        if self.gpu:
            device.compute_capability = ".".join(map(str, self.gpu.card.capability))
        with (
            mock.patch.object(jax, "devices", lambda: [device]),
            mock.patch.object(verdicts, "problem", lambda *_: None),
            warnings.catch_warnings(action="ignore"),  # that an old card runs no kernels
        ):
            yield

    @property
    def model_kernels(self) -> Kernels:
        with self.as_default_device():
            return kernel_choice.choose_kernels("auto")[1]

    def check_round(self, name: str, text: str, plan: Plan, deployment: Deployment) -> None:
        """Exit unless the text of a round calls every kernel that it should."""
        calls = [line for line in text.splitlines() if self.call in line and "custom" in line]
        found = {
            x: sum(bool(re.search(pattern, y)) for y in calls) for x, pattern in KERNELS.items()
        }
        # Experts, and weights with a scale for each group, need a kernel for their products.
        experts = isinstance(model_config(deployment.config).feed_forward, ExpertsConfig)
        products = (experts or deployment.group_size) and deployment.codes != "fp4"
        if (
            found["sampling"] != self.calls_in_round(plan)
            or not found["attention"]
            or (products and len(calls) == sum(found.values()))
        ):
            raise SystemExit(
                f"{name}: the round has {len(calls)} kernel calls, among them {found}."
            )

    def devices(self, count: int) -> list[jax.Device]:
        """Return `count` chips of one host."""
        topology: dict[str, Any] = {"platform": "tpu", "topology_name": f"{self.name}:2x2"}
        if self.gpu:
            config = self.gpu.target_config(self.name)
            topology = {"platform": "cuda", "target_config": config, "topology": f"1x1x{count}"}
        return list(topologies.get_topology_desc(**topology).devices[:count])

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
    Chip("v5e"),
    Chip("v6e"),
    Chip("t4", Gpu(Card((7, 5), 40), 4, 15, 320)),
    Chip("a100", Gpu(Card((8, 0), 108), 40, 80, 2039)),
    Chip("l4", Gpu(Card((8, 9), 58), 48, 22, 300)),
    Chip("h100", Gpu(cards.H100, 50, 79, 3352)),
    Chip("b200", Gpu(Card((10, 0), 148), 126, 179, 8000)),
    Chip("rtx5090", Gpu(Card((12, 0), 170), 96, 32, 1792)),
]
BY_NAME = {chip.name: chip for chip in CHIPS}
Names = Annotated[list[str], typer.Argument(help=f"Any of {', '.join(BY_NAME)}.")]


def chosen(names: list[str]) -> list[Chip]:
    if unknown := set(names) - BY_NAME.keys():
        raise typer.BadParameter(f"unknown chip {unknown.pop()!r}; choose {', '.join(BY_NAME)}")
    return [BY_NAME[name] for name in names]


def run_for(chip: Chip, function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function(chip, *arguments)` in a new process: Mosaic GPU keeps its first target."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _target, (chip,)) as pool:
        return pool.submit(function, chip, *arguments).result()


def _target(chip: Chip) -> None:
    """With no device, Mosaic GPU and our kernels would both assume an H100."""
    if chip.gpu:
        card = chip.gpu.card
        mock.patch("jax.experimental.mosaic.gpu.utils._infer_arch", lambda: card.capability).start()
        mock.patch.object(cards, "current", lambda: card).start()

"""The accelerator in this machine, found without JAX and without the network.

`scripts/run.py` runs this file before anything is installed, so it takes no other package.
"""

import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

NVIDIA_QUERY = (
    "nvidia-smi",
    "--query-gpu=name,compute_cap,driver_version",
    "--format=csv,noheader",
)
NVIDIA_CARD = re.compile(r"^(.+), (\d+\.\d+), ((\d+)\.[\d.]+)$", re.MULTILINE)
QUERY_SECONDS = 10
# jspec's extras, each with the first driver and compute capability that its CUDA runs on
CUDA_EXTRAS = {"cuda": (580, 7.5), "cuda12": (525, 5.2)}
PCI_DEVICES = Path("/sys/bus/pci/devices")
GOOGLE = "0x1ae0"  # It also makes the network cards and disks of its machines.
TPU_IDS = ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x007c", "0x0083")


class Accelerator(NamedTuple):
    name: str
    extra: str | None  # that lets JAX use it, unless the card or its driver is too old


def find_accelerator(platforms: str | None = None) -> Accelerator | None:
    """Return none if the user has chosen the CPU, or hidden the cards.

    `platforms` is the choice that a program has made through `jax.config`.
    """
    chosen = platforms or os.environ.get("JAX_PLATFORMS") or os.environ.get("JAX_PLATFORM_NAME", "")
    if chosen.lower().startswith("cpu") or sys.platform != "linux":  # JAX drives them only there.
        return None
    return _nvidia_card() or _tpu()


def _nvidia_card() -> Accelerator | None:
    for variable in ("CUDA_VISIBLE_DEVICES", "JAX_CUDA_VISIBLE_DEVICES"):
        # CUDA stops at the first entry that names no card, such as -1. nvidia-smi ignores this.
        if not re.match(r"\s*(\d|GPU-|MIG-|all)", os.environ.get(variable, "all")):
            return None
    try:
        listed = subprocess.run(NVIDIA_QUERY, capture_output=True, timeout=QUERY_SECONDS).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    if not (cards := NVIDIA_CARD.findall(listed.decode(errors="replace"))):
        return None
    name, capability, driver, major = min(cards, key=lambda card: float(card[1]))
    fitting = (
        extra
        for extra, (first_driver, first_capability) in CUDA_EXTRAS.items()
        if int(major) >= first_driver and float(capability) >= first_capability
    )
    return Accelerator(f"{name}, driver {driver}", next(fitting, None))


def _tpu() -> Accelerator | None:
    for vendor in PCI_DEVICES.glob("*/vendor"):
        with suppress(OSError):
            device = vendor.with_name("device").read_text().strip()
            if vendor.read_text().strip() == GOOGLE and device in TPU_IDS:
                return Accelerator("TPU", "tpu")
    return None

"""Which implementation runs an op."""

import importlib
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
from jax import Array

from pallas_kernels import xla
from pallas_kernels.drawing import Noise
from pallas_kernels.filtering import Filters

IMPLEMENTATIONS = ("auto", "xla", "gpu", "tpu")


class Backend(NamedTuple):
    """The two passes over the vocabulary that every op is built from."""

    filter_rows: Callable[[Array, Filters], Array]
    draw_rows: Callable[[Array, Array, Noise], Array]


def native_implementation() -> str:
    """Return the kernels that the default device runs, or "xla" if it runs none."""
    device = jax.devices()[0]
    if device.platform == "tpu":
        return "tpu"
    # Mosaic GPU needs an NVIDIA card of compute capability 9.0 or later.
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return "gpu" if device.platform == "gpu" and major.isdigit() and int(major) >= 9 else "xla"


def resolve(implementation: str) -> str:
    """Turn "auto" into a choice, with a warning when an accelerator falls back to XLA."""
    if implementation not in IMPLEMENTATIONS:
        raise ValueError(f"implementation must be one of {IMPLEMENTATIONS}, not {implementation!r}")
    if implementation != "auto":
        return implementation
    native, device = native_implementation(), jax.devices()[0]
    if native == "xla" and device.platform != "cpu":
        warnings.warn(f"No Pallas kernels run on {device.device_kind}; using XLA.", stacklevel=2)
    return native


def backend(implementation: str, interpret: bool) -> Backend:
    name = resolve(implementation)
    if name == "xla":
        if interpret:
            raise ValueError('interpret=True needs implementation="gpu" or "tpu"')
        return Backend(xla.filter_rows, xla.draw_rows)
    # Imported on use: Pallas takes a second to load.
    kernels = importlib.import_module(f"pallas_kernels.{name}")
    return Backend(
        partial(kernels.filter_rows, interpret=interpret),
        partial(kernels.draw_rows, interpret=interpret),
    )

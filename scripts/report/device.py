"""The device that a step runs on."""

import jax

from jspec.engine.choices import choose_kernels
from report.runner import Json


def describe(tiny: bool) -> Json:
    """Name the device, and the kernels that "auto" takes once they have checked themselves."""
    device = jax.devices()[0]
    if device.platform == "cpu" and not tiny:
        raise RuntimeError("JAX finds no accelerator here. To rehearse on the CPU, pass --tiny.")
    return {"device": device.device_kind, "kernels": choose_kernels("auto")}

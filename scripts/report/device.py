"""The device that a step runs on."""

from dataclasses import asdict

import jax

from jspec.loading.kernel_choice import choose_kernels
from pallas_kernels import backends, verdicts
from report.runner import Json


def describe(tiny: bool, kernels: str = "auto") -> Json:
    """Name the device, and the kernels that a load would take there."""
    device = jax.devices()[0]
    if device.platform == "cpu" and not tiny:
        raise RuntimeError("JAX finds no accelerator here. To rehearse on the CPU, pass --tiny.")
    for group in verdicts.GROUPS:
        pallas = backends.device_implementation(group)
        if "xla" not in (kernels, pallas) and not verdicts.file_of(pallas, group).exists():
            # Should the check end this process, later steps find this verdict, and take XLA.
            verdicts.store(pallas, "the check crashed, or was stopped", group)
            verdicts.check_again(pallas, group)
    sampling, model = choose_kernels(kernels)
    return {"device": device.device_kind, "kernels": sampling, "model_kernels": asdict(model)}


def peak_bytes() -> int | None:
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")

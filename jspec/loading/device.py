"""What suits this device, and whether JAX has found it."""

import functools
import warnings
from dataclasses import replace

import jax

from jspec.errors import JspecError
from jspec.families.checkpoint import Checkpoint
from jspec.loading.hardware import find_accelerator
from pallas_kernels import backends, cards


def lacks_bfloat16() -> bool:
    return () < cards.compute_capability(jax.devices()[0]) < cards.AMPERE


def for_this_device(checkpoint: Checkpoint, dtype: str, kernels: str) -> tuple[Checkpoint, str]:
    """Return the checkpoint and the kernels to load, given the caller's `dtype` and `kernels`."""
    device = jax.devices()[0]
    if dtype == "auto" and lacks_bfloat16():
        # There XLA would convert every bfloat16 weight to float32, in every round.
        return replace(checkpoint, half="float16"), kernels
    if dtype != "float16":
        return checkpoint, kernels
    if device.platform == "tpu":
        raise JspecError('A TPU does not multiply float16 numbers; use dtype="bfloat16".')
    if device.platform != "cpu" or kernels not in ("auto", "cpu"):
        return checkpoint, kernels
    lack = "The CPU kernels do not take float16"
    if kernels == "cpu":
        raise JspecError(f'{lack}; use dtype="bfloat16", or kernels="xla".')
    backends.warn_once(f"{lack}; using XLA, which is slower.")
    return checkpoint, "xla"


@functools.cache
def warn_of_unused_accelerator() -> None:
    """This looks, and warns, once in a process."""
    settings = jax.config.values
    chosen = settings["jax_platforms"] or settings.get("jax_platform_name")
    if jax.default_backend() != "cpu" or not (found := find_accelerator(chosen)):
        return
    advice = "The card or its driver is too old for JAX's CUDA 12."
    if found.extra:
        platform = "tpu" if found.extra == "tpu" else "cuda"
        advice = (
            f'To use it, install jspec\'s extra: pip install ".[{found.extra}]". If you have, '
            f"JAX_PLATFORMS={platform} shows why JAX cannot start it."
        )
    warnings.warn(
        f"JAX runs on the CPU, though this machine has an accelerator ({found.name}). {advice} "
        "To stay on the CPU without this warning, set JAX_PLATFORMS=cpu.",
        stacklevel=1,
    )

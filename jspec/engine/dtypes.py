"""Which 16-bit type suits this device, and which kernels take it."""

from dataclasses import replace

import jax

from jspec.checkpoints.verifier import Checkpoint
from jspec.errors import JspecError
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

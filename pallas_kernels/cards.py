"""What an NVIDIA card can do, by its compute capability."""

from typing import Any, NamedTuple

import jax

AMPERE = (8, 0)  # the first with bfloat16, and with asynchronous copies to shared memory
ADA = (8, 9)  # the first that multiplies FP8 numbers
HOPPER = (9, 0)
FIRST_JAX_WITH_MMA = (0, 11, 2)


class Card(NamedTuple):
    capability: tuple[int, ...]
    cores: int  # streaming multiprocessors

    @property
    def has_wgmma(self) -> bool:
        """Only Hopper has this instruction. Earlier and later cards multiply with `mma`."""
        return self.capability[0] == HOPPER[0]

    @property
    def has_tma(self) -> bool:
        return self.capability >= HOPPER

    @property
    def has_fp8(self) -> bool:
        return self.capability >= ADA

    @property
    def xla_keeps_fp8(self) -> bool:
        """On an L4, XLA converts FP8 weights in memory. On an H100 and a B200 it does not."""
        return self.capability[0] in (9, 10)

    @property
    def shared_bytes(self) -> int:
        """The shared memory that one thread block may use."""
        if self.capability[0] in (9, 10):
            return 227 * 1024
        return (163 if self.capability == AMPERE else 99) * 1024


H100 = Card(HOPPER, 132)


def compute_capability(device: Any) -> tuple[int, ...]:
    """Return that of an NVIDIA card, and an empty tuple for any other device."""
    parts = str(getattr(device, "compute_capability", "")).split(".")
    nvidia = device.platform == "gpu" and all(map(str.isdigit, parts))
    return tuple(map(int, parts)) if nvidia else ()


def current() -> Card:
    """Return the default device's card. With none, Mosaic GPU lowers for Hopper, and so do we."""
    device = jax.devices()[0]
    capability = compute_capability(device)
    return Card(capability, device.core_count) if capability else H100


def refusal(capability: tuple[int, ...], multiplies: bool) -> str | None:
    """Return why a card cannot run a kernel, given whether that uses the tensor cores."""
    if capability < AMPERE:
        return "the kernels need an NVIDIA card of compute capability 8.0 or later"
    old_jax_serves = Card(capability, 0).has_wgmma if multiplies else capability >= HOPPER
    if jax.__version_info__ < FIRST_JAX_WITH_MMA and not old_jax_serves:
        return "on this card the kernels need jax 0.11.2 or later, which needs Python 3.12"
    return None

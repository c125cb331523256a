"""Which implementation each of a model's ops takes while a program is traced."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax

_CURRENT = jax.make_user_context(None)  # `jit` keys its caches by this.


@dataclass(frozen=True)
class Kernels:
    """Each field that names an implementation is "xla", or else the platform's own name."""

    platform: str  # "cpu", "gpu" or "tpu": the one that the program is compiled for
    attention: str = "xla"
    products: str = "xla"  # of experts, and of weights with a scale for each group
    fp8: bool = False  # whether the chip multiplies FP8 numbers
    interpret: bool = False

    @property
    def native(self) -> bool:
        """Whether the ops are those of `jspec.cpu`, which run together or not at all."""
        return self.products == "cpu"

    @property
    def host_drives_loops(self) -> bool:
        """Whether each turn of a loop makes the device wait for the host."""
        return self.platform == "gpu"

    def in_use(self) -> AbstractContextManager[Any]:
        return _CURRENT(self)


NATIVE = Kernels("cpu", "cpu", "cpu")


def current() -> Kernels:
    return _CURRENT.value or Kernels(jax.default_backend())

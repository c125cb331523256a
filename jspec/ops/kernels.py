"""The back ends that a program is traced for, and how an op finds its form among them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, ParamSpec, TypeVar

import jax

_CURRENT = jax.make_user_context(None)  # `jit` keys its caches by this.

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Kernels:
    """Each field that names an implementation is "xla", or else the platform's own name."""

    platform: str  # "cpu", "gpu" or "tpu": the one that the program is compiled for
    attention: str = "xla"
    products: str = "xla"  # of experts, and of weights with a scale for each group
    fp8: bool = False  # whether the chip multiplies FP8 numbers
    interpret: bool = False
    gradients: bool = False  # whether the ops must be differentiable
    keeps_activations: bool = False  # whether a backward pass saves them, or computes them again

    @property
    def cpp(self) -> bool:
        """Whether the ops are those of `jspec.cpu`, which run together or not at all."""
        return self.products == "cpu"

    @property
    def backends(self) -> list[str]:
        """In the order in which an op is offered to them."""
        special = {"gradients": self.gradients, "cpp": self.cpp}
        special["tpu attention"] = self.attention == "tpu"
        return [*(name for name, used in special.items() if used), self.platform]

    @property
    def host_drives_loops(self) -> bool:
        """Whether each turn of a loop makes the device wait for the host."""
        return self.platform == "gpu"

    def outside_shard_map(self) -> "Kernels":
        """There a mesh cannot run a Pallas kernel."""
        return self if self.cpp else replace(self, attention="xla", products="xla")

    def in_use(self) -> AbstractContextManager[Any]:
        return _CURRENT(self)


CPP_KERNELS = Kernels("cpu", "cpu", "cpu")


def current() -> Kernels:
    return _CURRENT.value or Kernels(jax.default_backend())


class Op(Generic[Arguments, Result]):
    """Decorates the XLA function that defines an op.

    `@op.on(backend)` adds another form of it, which declines a call by returning `NotImplemented`.
    """

    def __init__(self, xla: Callable[Arguments, Result]):
        self.xla = xla
        self._forms: dict[str, Callable[Arguments, Result]] = {}

    def on(self, backend: str) -> Callable[[Callable[Arguments, Result]], None]:
        return partial(self._forms.__setitem__, backend)

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        for form in filter(None, map(self._forms.get, current().backends)):
            if (result := form(*args, **kwargs)) is not NotImplemented:
                return result
        return self.xla(*args, **kwargs)

"""`jax.jit`, with XLA's options for the platform. They reach no other program of the process."""

from collections.abc import Callable
from typing import Any, Protocol

import jax

GPU_OPTIONS = {
    # This pass counts the page pool several times, and then repeats products to save memory.
    "xla_disable_hlo_passes": "rematerialization",
    # This tuner compiles each write to the pool alone, with room for two pools.
    "xla_gpu_experimental_enable_fusion_autotuner": False,
    # Such a fusion keeps a branch of XLA's attention out of CUDA graphs, so the host would take it.
    "xla_gpu_enable_dynamic_slice_fusion": False,
}


class OnPlatform(Protocol):
    @property
    def platform(self) -> str: ...


class Program:
    """A function of a static model and more, which updates its `state` in place."""

    def __init__(self, function: Callable[..., Any], static: str):
        names: dict[str, Any] = {"static_argnames": ("model", static), "donate_argnames": "state"}
        self._on_gpu = jax.jit(function, compiler_options=GPU_OPTIONS, **names)
        self._elsewhere = jax.jit(function, **names)

    def __call__(self, model: OnPlatform, *arguments: Any) -> Any:
        return self._jitted(model)(model, *arguments)

    def trace(self, model: OnPlatform, *arguments: Any) -> Any:
        return self._jitted(model).trace(model, *arguments)

    def lower(self, model: OnPlatform, *arguments: Any) -> jax.stages.Lowered:
        return self.trace(model, *arguments).lower()

    def _jitted(self, model: OnPlatform) -> Any:
        return self._on_gpu if model.platform == "gpu" else self._elsewhere

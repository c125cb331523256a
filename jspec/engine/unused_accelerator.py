"""Saying so when jspec runs on the CPU beside a GPU or TPU."""

import functools
import warnings

import jax

from jspec.engine.hardware import find_accelerator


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

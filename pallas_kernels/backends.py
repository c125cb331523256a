"""Which implementation makes the passes over the vocabulary."""

import functools
import importlib
import warnings
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pallas_kernels import cards, shortlist
from pallas_kernels.distribution import Distribution
from pallas_kernels.drawing import Deduction, Noise, pick
from pallas_kernels.filtering import Filters, Form, Thresholds

IMPLEMENTATIONS = ("auto", "xla", "gpu", "tpu")


@dataclass(frozen=True)
class Backend:
    """The three passes that every op is built from. Values are `[R, V]` or `[B, T, V]`."""

    name: str
    interpret: bool = False

    def _run(self, function: str, *arguments: Any) -> Any:
        # Imported on use: Pallas takes a second to load.
        run = getattr(importlib.import_module(f"pallas_kernels.{self.name}"), function)
        if self.name == "xla":
            return run(*arguments)
        with jax.enable_x64(False):  # The chips' compilers take no 64-bit indices.
            return run(*arguments, interpret=self.interpret)

    def describe(
        self,
        values: Array,
        form: Form,
        temperature: ArrayLike = 1.0,
        top_k: ArrayLike = 0,
        top_p: ArrayLike = 1.0,
        min_p: ArrayLike = 0.0,
    ) -> Distribution:
        """Survey and filter each row. Settings broadcast to the rows."""
        filters = Filters.of(values.shape, temperature, top_k, top_p, min_p)
        thresholds = self.find_threshold(values, filters, form)
        greedy = jnp.asarray(temperature, jnp.float32) <= 0.0
        return Distribution(values, thresholds.summary(filters, greedy), form.logits)

    def find_threshold(self, values: Array, filters: Filters, form: Form) -> Thresholds:
        """Return each row's cut, and the weight that it keeps."""
        return self._run("find_thresholds", values, filters, form)

    def write(self, dist: Distribution) -> Array:
        """Return every probability, as float32."""
        return self._run("write_rows", dist)

    def masses(self, dist: Distribution, deduction: Deduction | None) -> Array:
        """Return the weight that a draw gives to each block of ids."""
        return self._run("block_masses", dist, deduction)

    def draw(self, dist: Distribution, noise: Noise) -> Array:
        """Return an id for each row; -1 for a NaN or an empty row."""
        return pick(self.masses(dist, None), dist, None, noise)

    def sample(self, values: Array, form: Form, noise: Noise, **settings: ArrayLike) -> Array:
        """Describe `[B, V]` values and draw from them, where nothing else needs the description."""

        def in_full() -> Array:
            return self.draw(self.describe(values, form, **settings), noise)

        if self.name != "xla":
            return in_full()
        greedy = jnp.asarray(settings["temperature"], jnp.float32) <= 0.0
        filters = Filters.of(values.shape, **settings)
        return shortlist.draw(values, filters, greedy, form, noise, in_full)


def device_implementation(group: str = "sampling") -> str:
    """Return the kernels of a group that the default device runs, or "xla" if it runs none."""
    platform = jax.devices()[0].platform
    return platform if platform in ("gpu", "tpu") and not device_refusal(group) else "xla"


def device_refusal(group: str) -> str | None:
    """Return why the default device, if it is a GPU, does not run a group's kernels."""
    device = jax.devices()[0]
    if device.platform != "gpu":
        return None
    return cards.refusal(cards.compute_capability(device), multiplies=group != "sampling")


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)

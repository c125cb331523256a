"""Products with a stack of experts, and with quantized weights that are never expanded whole."""

import importlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels import cards
from pallas_kernels.products import xla, xla_gpu
from pallas_kernels.products.operands import FP8, Rows, Weights, round_rows

__all__ = ["FP8", "Rows", "Weights", "grouped_product", "matrix_product", "round_rows"]


def grouped_product(
    rows: Rows,
    weights: Weights,
    sizes: Array,
    *,
    most: int | None = None,
    implementation: str = "xla",
    platform: str | None = None,
    interpret: bool = False,
) -> Array:
    """Multiply each row by its own expert, and return float32 `[M, O]`.

    The kernels read no expert that has no rows. A case that they do not take runs in XLA.

    Args:
        rows: `[M, I]`, sorted by expert.
        weights: A stack of E experts.
        sizes: `[E]`, the number of rows of each expert. Rows after the last expert's give zeros.
        most: The most rows that one expert can have; by default M.
        platform: The one that XLA's form of the product is chosen for; by default JAX's.
    """
    if _in_xla(implementation, rows, weights):
        if (platform or jax.default_backend()) == "gpu":
            return xla_gpu.grouped_product(rows, weights, sizes, most or len(rows.values))
        return xla.grouped_product(rows, weights, sizes)
    with jax.enable_x64(False):  # The chips' compilers take no 64-bit indices.
        sizes = sizes.astype(jnp.int32)
        return _kernels(implementation).multiply(rows, weights, sizes, interpret=interpret)


def matrix_product(
    rows: Rows,
    weights: Weights,
    *,
    implementation: str = "xla",
    platform: str | None = None,
    interpret: bool = False,
) -> Array:
    """Multiply `[M, I]` rows by one matrix, and return float32 `[M, O]`."""
    if is_ordinary(implementation, rows, weights) or _in_xla(implementation, rows, weights):
        form = xla_gpu if (platform or jax.default_backend()) == "gpu" else xla
        return form.matrix_product(rows, weights)
    with jax.enable_x64(False):
        stack = jax.tree.map(lambda x: x[None], weights)
        return _kernels(implementation).multiply(rows, stack, None, interpret=interpret)


def refusal(implementation: str, rows: Rows, weights: Weights) -> str | None:
    """Return why a chip's kernel leaves these operands to XLA, if it does. Only shapes are read."""
    if weights.fp4:
        return "the kernel takes no FP4 codes"
    return _kernels(implementation).refusal(rows, weights)


def is_ordinary(implementation: str, rows: Rows, weights: Weights) -> bool:
    """Return whether a matrix needs no kernel. On a GPU, XLA may write out a cast of its codes."""
    if implementation == "gpu":
        cast = weights.codes.dtype == FP8 and not cards.current().xla_keeps_fp8
        return weights.multiplies_as_stored(rows) and not cast
    return not weights.needs_expanding


def _in_xla(implementation: str, rows: Rows, weights: Weights) -> bool:
    if implementation == "xla" or not len(rows.values):
        return True
    return refusal(implementation, rows, weights) is not None


def _kernels(implementation: str) -> Any:
    return importlib.import_module(f"{__name__}.{implementation}")  # Pallas takes a second to load.

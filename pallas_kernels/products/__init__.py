"""Products with a stack of experts, and with quantized weights that are never expanded whole."""

import importlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.products import xla
from pallas_kernels.products.operands import FP8, Rows, Weights, round_rows

__all__ = ["FP8", "Rows", "Weights", "grouped_product", "matrix_product", "round_rows"]


def grouped_product(
    rows: Rows,
    weights: Weights,
    sizes: Array,
    *,
    implementation: str = "xla",
    interpret: bool = False,
) -> Array:
    """Multiply each row by its own expert, and return float32 `[M, O]`.

    An expert that has no rows is not read. A case that the kernel does not take runs in XLA.

    Args:
        rows: `[M, I]`, sorted by expert.
        weights: A stack of E experts.
        sizes: `[E]`, the number of rows of each expert. Rows after the last expert's give zeros.
    """
    kernels = _kernels(implementation, rows, weights)
    if kernels is None:
        return xla.grouped_product(rows, weights, sizes)
    with jax.enable_x64(False):  # The chips' compilers take no 64-bit indices.
        return kernels.multiply(rows, weights, sizes.astype(jnp.int32), interpret=interpret)


def matrix_product(
    rows: Rows, weights: Weights, *, implementation: str = "xla", interpret: bool = False
) -> Array:
    """Multiply `[M, I]` rows by one matrix, and return float32 `[M, O]`.

    A matrix with one scale for each output is an ordinary product, which is left to XLA.
    """
    kernels = _kernels(implementation, rows, weights) if weights.needs_expanding else None
    if kernels is None:
        return xla.matrix_product(rows, weights)
    with jax.enable_x64(False):
        stack = jax.tree.map(lambda x: x[None], weights)
        return kernels.multiply(rows, stack, None, interpret=interpret)


def _kernels(implementation: str, rows: Rows, weights: Weights) -> Any:
    """Return the module whose kernel takes these operands, or None."""
    if implementation == "xla" or not len(rows.values):
        return None
    # Imported on use: Pallas takes a second to load.
    kernels = importlib.import_module(f"{__name__}.{implementation}")
    return kernels if kernels.takes(rows, weights) else None

"""Which back end each op of a loaded model takes, and why one is left to XLA."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jspec.layers.decoder import Decoder
from jspec.ops.attention import pages_for
from jspec.ops.matrices import Weight, kernel_operands
from jspec.ops.packed import is_matrix
from jspec.stores.base import Placement
from pallas_kernels import attention, backends, products, verdicts


class Path(NamedTuple):
    backend: str
    reason: str | None = None  # why XLA runs it, or some of it

    def describe(self, op: str) -> str:
        return f"{self.backend} {op}" + (f" ({self.reason})" if self.reason else "")


def on_device(group: str, backend: str) -> Path:
    """Return the path of a group of ops for which "auto" has chosen `backend`."""
    if backend != "xla":
        return Path(backend)
    if backends.device_implementation(group) != "xla":
        return Path(backend, "the kernels failed their self-check")
    return Path(backend, backends.device_refusal(group) or "the CPU kernels are unavailable")


def describe(asked: str, sampling: str, verifier: Decoder, context: int) -> str:
    """Name each op's back end, or their common one. `asked` is the user's `kernels`."""
    chosen = (sampling, verifier.kernels.attention, verifier.kernels.products)
    pairs = zip(verdicts.GROUPS, chosen, strict=True)
    paths = {x: Path(name) if asked == "xla" else on_device(x, name) for x, name in pairs}
    with verifier.kernels.in_use():
        if verifier.kernels.attention in ("gpu", "tpu"):
            paths["attention"] = _attention(verifier, context)
        if verifier.kernels.products in ("gpu", "tpu"):
            paths["products"] = _products(verifier)
    if len(set(paths.values())) == 1:
        return paths["sampling"].describe("kernels")
    return " and ".join(path.describe(op) for op, path in paths.items())


def _attention(verifier: Decoder, context: int) -> Path:
    backend = verifier.kernels.attention
    stores = [x for x in jax.eval_shape(lambda: verifier.empty_cache(1)) if x.paged]
    tables = jax.ShapeDtypeStruct((1, pages_for(context)), jnp.int32)
    visible = jax.eval_shape(lambda x: Placement.chain(x, x[:, 0], 1).visible, tables)
    config = verifier.config
    cases = ((x.pages, visible, config.longest_window if x.slides else None) for x in stores)
    return _joined(backend, (attention.refusal(backend, *x, config.attention.sinks) for x in cases))


def _products(verifier: Decoder) -> Path:
    backend = verifier.kernels.products
    multiplied = jax.tree.leaves((verifier.layers, verifier.lm_head), is_matrix)
    kinds = [_shard_of(x) for x in multiplied if is_matrix(x)]
    reasons = []
    for matrix in {repr(x): x for x in kinds}.values():
        rows, weights = jax.eval_shape(kernel_operands, matrix)
        if weights.codes.ndim == 3 or not products.is_ordinary(backend, rows, weights):
            reasons.append(products.refusal(backend, rows, weights))
    return _joined(backend, reasons) if reasons else Path("xla", "these weights need no kernel")


def _shard_of(matrix: Weight) -> Any:
    def shape(x: Any) -> jax.ShapeDtypeStruct:
        sharding = getattr(x, "sharding", None)
        return jax.ShapeDtypeStruct(sharding.shard_shape(x.shape) if sharding else x.shape, x.dtype)

    return jax.tree.map(shape, matrix)


def _joined(backend: str, refusals: Iterable[str | None]) -> Path:
    found = list(refusals)
    reason = next(filter(None, found), None)
    if reason is None:
        return Path(backend)
    return Path("xla" if all(found) else f"partly {backend}", reason)

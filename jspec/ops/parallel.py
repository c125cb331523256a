"""The collectives of a sharded model. Its modules run inside `shard_map`, and see one shard."""

from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Float, Int

from jspec.ops.matrices import STATIC, Matrix, Weight
from jspec.ops.meshes import MODEL
from jspec.ops.packed import Packed


def summed(x: Array, sharded: bool) -> Array:
    return lax.psum(x, MODEL) if sharded else x


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RowSharded:
    """A vocabulary-parallel embedding or LM head. Each shard holds a contiguous range of rows."""

    part: Weight | Packed
    count: int = field(metadata=STATIC)  # total rows, without the last shard's padding

    @property
    def dtype(self) -> jnp.dtype:
        return self.part.dtype

    def project(self, x: Float[Array, "*batch I"]) -> Float[Array, "*batch O"]:
        local = self.part.project(x)
        return lax.all_gather(local, MODEL, axis=local.ndim - 1, tiled=True)[..., : self.count]

    def rows(self, ids: Int[Array, "*batch"]) -> Float[Array, "*batch I"]:
        shard, index = jnp.divmod(jnp.clip(ids, 0, self.count - 1), self.part.outputs)
        here = (shard == lax.axis_index(MODEL))[..., None]
        return lax.psum(jnp.where(here, self.part.rows(index), 0), MODEL)

    def select(self, ids: Int[np.ndarray, " W"]) -> Matrix:
        """Give every device a copy of these rows. Under a trace, this runs inside `shard_map`."""
        part = self.part.unpacked() if isinstance(self.part, Packed) else self.part
        first = jax.tree.leaves(part)[0]
        if isinstance(first, Tracer):
            gather = partial(lax.all_gather, axis_name=MODEL, tiled=True)
            return jax.tree.map(lambda x: gather(x) if x.ndim == 2 else x, part).select(ids)
        everywhere = NamedSharding(first.sharding.mesh, PartitionSpec())
        return jax.jit(_select, out_shardings=everywhere)(part, ids)


def _select(matrix: Weight, ids: Int[np.ndarray, " W"]) -> Weight:
    return matrix.select(ids)

"""What a round should cost, before one has been timed."""

import math
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jspec.cpu import library
from jspec.decoding import programs
from jspec.decoding.state import Models, Plan
from jspec.drafters.growth import USUAL_LEVELS
from jspec.ops.attention import PAGE_SIZE
from jspec.ops.buffers import size_in_bytes
from jspec.ops.meshes import broadcast, use_mesh
from jspec.ops.packed import Packed, is_matrix
from pallas_kernels.attention.xla import KEYS_OF_ONE_ROW

# The tokens in the two timed products
FEW = 2
MANY = 64
CPP_MANY = 40
CACHE_READS = 2  # XLA's attention takes about as long as reading the cache twice.
# The CPU kernels compute while they read. This share of a token's arithmetic cannot overlap.
EXPOSED_SHARE = 0.1


class Costs(NamedTuple):
    """A pass reads its weights, and pays for each token. The unit is the verifier's read."""

    memory_bound_tokens: float  # whose arithmetic takes as long as the read
    draft_step: float
    cached_token: float
    group: int  # queries that share a key
    tile_rows: int = 0  # that the CPU kernels multiply at once, if they run
    block_size: int = 0  # of a drafter that makes one pass for any draft

    @classmethod
    def of(cls, models: Models) -> "Costs":
        verifier = models.verifier
        config = models.verifier.config
        cache = jax.eval_shape(lambda: verifier.empty_cache(1))
        cpp = verifier.kernels.cpp
        shards = 1 if verifier.mesh is None else verifier.mesh.shape["model"]
        reads = shards * (1 if cpp else CACHE_READS)
        cached = reads * size_in_bytes(cache) / PAGE_SIZE / verifier.step_bytes
        drafting = models.drafter.step_bytes / verifier.step_bytes
        group = config.attention.heads.queries // config.attention.heads.keys
        tile_rows = library.tile_rows if cpp else 0
        block_size = models.drafter.block_size
        return cls(_memory_bound_tokens(models), drafting, cached, group, tile_rows, block_size)

    @property
    def cpp(self) -> bool:
        return self.tile_rows > 0

    def of_round(self, plan: Plan, rows: int, length: int, nodes: int | None = None) -> float:
        """`nodes` is the number that are verified, if that is not all."""
        shape = plan.shape
        keys = length if self.cpp else length + -length % KEYS_OF_ONE_ROW
        tokens = 1 + (shape.nodes if nodes is None else nodes)
        steps = min(shape.depth, USUAL_LEVELS) if shape.ends_early else shape.depth
        steps = min(steps, 1) if self.block_size else steps
        return (
            self._of_pass(rows * tokens)
            + rows * keys * self.cached_token * self._of_pass(self.group * tokens)
            + steps * self.draft_step * self._of_pass(rows * (self.block_size or shape.width))
        )

    def _of_pass(self, tokens: int) -> float:
        if not self.cpp:
            return 1 + tokens / self.memory_bound_tokens
        # A row that a tile lacks saves only half of its time.
        arithmetic = (tokens + -tokens % self.tile_rows / 2) / self.memory_bound_tokens
        longer = (1 + arithmetic**6) ** (1 / 6)  # of reading and computing, with a rounded corner
        return longer + EXPOSED_SHARE * tokens / self.memory_bound_tokens


def _best_logit(models: Models, hidden: Float[Array, "M H"]) -> Float[Array, ""]:
    return models.verifier.lm_head.project(hidden).max()


def _bits(module: object) -> int:
    """Return the bits of a weight in the largest packed matrix, or 16 if none is packed."""
    packed = [x for x in jax.tree.leaves(module, is_matrix) if isinstance(x, Packed)]
    kind = max(packed, key=size_in_bytes).kind if packed else "bfloat16"
    return 4 if kind == "uint8" else 8 * jnp.dtype(kind).itemsize


def _memory_bound_tokens(models: Models) -> float:
    """Time the model's largest product. On XLA only 8, 32, 128 or 512 come out, so runs agree."""
    model, weights = programs.ModelDef.of(models)
    cpp = models.verifier.kernels.cpp

    def seconds(tokens: int) -> float:
        hidden = np.ones((tokens, models.verifier.config.hidden_size), np.float32)
        started = time.perf_counter()
        with use_mesh(model.mesh):
            programs.call(model, weights, _best_logit, hidden).block_until_ready()
        return time.perf_counter() - started

    turns = [[seconds(FEW), seconds(CPP_MANY if cpp else MANY)] for _ in range(6)]
    few, many = broadcast(np.min(turns, axis=0), model.mesh)
    if cpp:
        # Checkpoints leave the LM head unquantized. Fewer bytes hide less of the same arithmetic.
        share = _bits(models.verifier.layers[-1]) / _bits(models.verifier.lm_head)
        return float(np.clip(share * CPP_MANY * few / many, FEW, CPP_MANY))
    free = (MANY * few - FEW * many) / max(many - few, 1e-9)
    return 2.0 * 4 ** round(math.log(np.clip(free, 8, 512) / 2, 4))

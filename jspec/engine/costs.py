"""What a round should cost, before one has been timed."""

import math
import time
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from jspec.decoding import programs
from jspec.decoding.state import Models, Plan
from jspec.models.buffers import size_in_bytes
from jspec.models.cache import PAGE_SIZE
from jspec.models.meshes import broadcast, use_mesh
from pallas_kernels.attention.xla import KEYS_OF_ONE_ROW

FEW, MANY = 2, 64  # tokens in the two timed products
USUAL_LEVELS = 3  # that a network adds to a tree before it stops
CACHE_READS = 2  # Attention takes about as long as reading the cache twice.


class Costs(NamedTuple):
    """A pass reads its weights, and then pays for each token. The unit is the verifier's read."""

    free_tokens: float  # whose arithmetic takes as long as the read
    draft_step: float
    cached_token: float
    group: int  # queries that share a key

    @classmethod
    def of(cls, models: Models) -> "Costs":
        verifier, config = models.verifier, models.verifier.config
        cache = jax.eval_shape(lambda: verifier.empty_cache(1))
        shards = 1 if verifier.mesh is None else verifier.mesh.shape["model"]
        cached = CACHE_READS * shards * size_in_bytes(cache) / PAGE_SIZE / verifier.step_bytes
        drafting = models.drafter.step_bytes / verifier.step_bytes
        return cls(_free_tokens(models), drafting, cached, config.num_heads // config.num_kv_heads)

    def of_round(self, plan: Plan, rows: int, length: int) -> float:
        shape, free = plan.shape, self.free_tokens
        tokens, steps = shape.nodes + 1, min(shape.depth, USUAL_LEVELS)
        attention = rows * (length + -length % KEYS_OF_ONE_ROW) * self.cached_token
        return (
            (1 + rows * tokens / free)
            + attention * (1 + self.group * tokens / free)
            + steps * self.draft_step * (1 + rows * shape.width / free)
        )


def _best_logit(models: Models, hidden: Float[Array, "M H"]) -> Float[Array, ""]:
    return models.verifier.lm_head.project(hidden).max()


def _free_tokens(models: Models) -> float:
    """Time the model's largest product. Only 8, 32, 128 or 512 come out, so that runs agree."""
    model, weights = programs.ModelDef.of(models)

    def seconds(tokens: int) -> float:
        hidden = np.ones((tokens, models.verifier.config.hidden_size), np.float32)
        started = time.perf_counter()
        with use_mesh(model.mesh):
            programs.call(model, weights, _best_logit, hidden).block_until_ready()
        return time.perf_counter() - started

    few, many = broadcast(
        np.min([[seconds(FEW), seconds(MANY)] for _ in range(6)], axis=0), model.mesh
    )
    free = (MANY * few - FEW * many) / max(many - few, 1e-9)
    return 2.0 * 4 ** round(math.log(np.clip(free, 8, 512) / 2, 4))

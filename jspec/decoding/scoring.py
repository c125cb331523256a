"""A pass over whole rows, with no cache, that can be differentiated."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jaxtyping import Bool, Float, Int

from jspec.decoding.programs import ModelDef, Weights
from jspec.layers.decoder import Decoder
from jspec.ops.kernels import Kernels
from jspec.ops.matrices import Matrix
from jspec.ops.meshes import DATA
from jspec.ops.packed import is_matrix
from jspec.ops.rows import softcapped
from jspec.ops.spliced import Part, Spliced, is_spliced, spliced

LOGITS_AT_ONCE = 256  # positions
KEPT_BYTES_ON_CPU = 2**31  # A CPU has memory to spare, and no time to compute products twice.

Parts = Mapping[int, tuple[Part, ...]]  # by the index of their node's first leaf
Finish = Callable[[Decoder, Array, Array, Array], Any]


class Outputs(NamedTuple):
    """Both are float32, and 0 past a row's end."""

    logits: Float[Array, "B T V"]
    hidden: Float[Array, "B T H"]  # after the final norm


def outputs(
    model: Decoder, hidden: Float[Array, "B T H"], ids: Int[Array, "B T"], live: Bool[Array, "B T"]
) -> Outputs:
    both = (model.logits(hidden), model.norm(hidden))
    return Outputs(*(jnp.where(live[..., None], x, 0) for x in both))


def next_logprobs(
    model: Decoder, hidden: Float[Array, "B T H"], ids: Int[Array, "B T"], live: Bool[Array, "B T"]
) -> Float[Array, "B T-1"]:
    """Logits exist for one chunk at a time."""
    leaves, structure = jax.tree.flatten(model.lm_head, is_spliced)
    head = jax.tree.unflatten(structure, [x.for_a_loop() for x in leaves])
    trained = any(x.parts for x in leaves)
    score = jax.checkpoint(_scores, prevent_cse=False, static_argnums=(0,))
    score = score if trained else _scores_by_frozen_head
    targets = ids[:, 1:]
    count = targets.size
    chunks = max(-(-count // LOGITS_AT_ONCE), 1)

    def in_chunks(x: Array) -> Array:
        flat = lax.collapse(x, 0, 2)
        padded = jnp.pad(flat, [(0, -count % chunks), *[(0, 0)] * (flat.ndim - 1)])
        return padded.reshape(chunks, -(-count // chunks), *flat.shape[1:])

    inputs = (in_chunks(model.norm(hidden[:, :-1])), in_chunks(targets))
    scores = lax.map(lambda chunk: score(model.config.softcap, head, *chunk), inputs)
    return jnp.where(live[:, 1:], scores.ravel()[:count].reshape(targets.shape), 0)


def _scores(
    softcap: float | None, head: Matrix, normed: Float[Array, "N H"], targets: Int[Array, " N"]
) -> Float[Array, " N"]:
    logits = softcapped(head.project(normed), softcap)
    return jnp.take_along_axis(logits, targets[:, None], 1)[:, 0] - jax.nn.logsumexp(logits, 1)


def _scores_and_slopes(
    softcap: float | None, head: Matrix, normed: Array, targets: Array
) -> tuple[Array, Array]:
    """A score depends on one row, so its gradient can be had now, without the logits again."""
    scores, backward = jax.vjp(lambda x: _scores(softcap, head, x, targets), normed)
    return scores, backward(jnp.ones_like(scores))[0]


_scores_by_frozen_head = jax.custom_vjp(_scores, nondiff_argnums=(0,))
_scores_by_frozen_head.defvjp(
    _scores_and_slopes, lambda _, x, grad: (None, grad[:, None] * x, None)
)


@partial(jax.jit, static_argnames=("model", "finish"))
def whole_pass(
    model: ModelDef,
    weights: Weights,
    parts: Parts,
    ids: Int[Array, "B T"],
    lengths: Int[Array, " B"],
    finish: Finish,
) -> Any:
    """Run the verifier with `parts` in it. A row with a bad id or length gives NaN."""

    def on_shard(weights: Weights, parts: Parts, ids: Array, lengths: Array) -> Any:
        verifier = _with_parts(model.structure.unflatten(weights).verifier, parts)
        live = jnp.arange(ids.shape[1]) < lengths[:, None]
        known = (ids >= 0) & (ids < verifier.config.vocab_size)
        valid = known.all(1, where=live) & (lengths >= 0) & (lengths <= ids.shape[1])
        ids = jnp.where(live & known, ids, 0)
        keeps = model.platform == "cpu" and _product_bytes(verifier, ids.size) <= KEPT_BYTES_ON_CPU
        with Kernels(model.platform, gradients=True, keeps_activations=keeps).in_use():
            results = finish(verifier, verifier.uncached(ids, live), ids, live)
        poison = jnp.where(valid, 1, jnp.nan)  # As a factor, it reaches the gradients too.
        return jax.tree.map(lambda x: x * jnp.expand_dims(poison, range(1, x.ndim)), results)

    rows = PartitionSpec(DATA)
    specs = (model.specs, {index: model.specs[index] for index in parts}, rows, rows)
    padding = (0, -len(ids) % model.data_shards)
    padded = (jnp.pad(ids, (padding, (0, 0))), jnp.pad(lengths, padding))
    results = model.sharded(on_shard, specs, rows)(weights, parts, *padded)
    return jax.tree.map(lambda x: x[: len(ids)], results)


def _product_bytes(verifier: Decoder, tokens: int) -> int:
    matrices = filter(is_spliced, jax.tree.leaves(verifier.layers, is_spliced))
    return 4 * tokens * sum(matrix.outputs for matrix in matrices)


def _with_parts(verifier: Decoder, parts: Parts) -> Decoder:
    nodes, structure = jax.tree.flatten(verifier, is_matrix)
    new: list[Any] = []
    first = 0
    for node in nodes:
        own = parts.get(first, ())
        new.append(Spliced(node, own) if is_matrix(node) else spliced(node, own))
        first += len(jax.tree.leaves(node))
    return jax.tree.unflatten(structure, new)

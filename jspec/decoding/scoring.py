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
from jspec.ops.meshes import DATA
from jspec.ops.packed import is_matrix
from jspec.ops.spliced import Part, Spliced, is_spliced, spliced

LOGITS_AT_ONCE = 256  # positions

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
    """Logits exist for one chunk at a time, and the backward pass computes them again."""
    model = jax.tree.map(
        lambda x: x.for_a_loop() if is_spliced(x) else x, model, is_leaf=is_spliced
    )
    targets = ids[:, 1:]
    count = targets.size
    chunks = max(-(-count // LOGITS_AT_ONCE), 1)

    def in_chunks(x: Array) -> Array:
        flat = lax.collapse(x, 0, 2)
        padded = jnp.pad(flat, [(0, -count % chunks), *[(0, 0)] * (flat.ndim - 1)])
        return padded.reshape(chunks, -(-count // chunks), *flat.shape[1:])

    @partial(jax.checkpoint, prevent_cse=False)
    def score(chunk: tuple[Array, Array]) -> Array:
        logits = model.logits(chunk[0])
        return jnp.take_along_axis(logits, chunk[1][:, None], 1)[:, 0] - jax.nn.logsumexp(logits, 1)

    scores = lax.map(score, (in_chunks(hidden[:, :-1]), in_chunks(targets)))
    return jnp.where(live[:, 1:], scores.ravel()[:count].reshape(targets.shape), 0)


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
        with Kernels(model.platform, gradients=True).in_use():
            results = finish(verifier, verifier.uncached(ids, live), ids, live)
        poison = jnp.where(valid, 1, jnp.nan)  # As a factor, it reaches the gradients too.
        return jax.tree.map(lambda x: x * jnp.expand_dims(poison, range(1, x.ndim)), results)

    rows = PartitionSpec(DATA)
    specs = (model.specs, {index: model.specs[index] for index in parts}, rows, rows)
    padding = (0, -len(ids) % model.data_shards)
    padded = (jnp.pad(ids, (padding, (0, 0))), jnp.pad(lengths, padding))
    results = model.sharded(on_shard, specs, rows)(weights, parts, *padded)
    return jax.tree.map(lambda x: x[: len(ids)], results)


def _with_parts(verifier: Decoder, parts: Parts) -> Decoder:
    nodes, structure = jax.tree.flatten(verifier, is_matrix)
    new: list[Any] = []
    first = 0
    for node in nodes:
        own = parts.get(first, ())
        new.append(Spliced(node, own) if is_matrix(node) else spliced(node, own))
        first += len(jax.tree.leaves(node))
    return jax.tree.unflatten(structure, new)

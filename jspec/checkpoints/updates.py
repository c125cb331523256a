"""Writing new values for some of a loaded model's tensors, without leaving the device."""

from collections.abc import Collection, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jspec.checkpoints.locations import Locations
from jspec.checkpoints.names import with_common_names
from jspec.checkpoints.shards import Shards
from jspec.checkpoints.tensors import Given, Tensors
from jspec.errors import JspecError, check_object
from jspec.models.decoder import Decoder
from jspec.models.packed import Packed, is_matrix


def given_tensors(arrays: Mapping[str, Any], model: Decoder) -> Tensors:
    """Take a caller's arrays. A tied model's table may be given under both of its names."""
    given = dict(check_object("arrays", arrays))
    for name, array in given.items():
        if not isinstance(name, str):
            raise JspecError(f"The keys of arrays must be transformers' names, not {name!r}.")
        if not isinstance(array, np.ndarray | Array) or isinstance(array, jax.core.Tracer):
            raise JspecError(f"{name} must be a JAX or NumPy array, and this must run outside jit.")
    tables = [x for name, x in given.items() if name.endswith("embed_tokens.weight")]
    if model.head is None and tables and "lm_head.weight" in given:
        rows = given.pop("lm_head.weight")
        with jax.set_mesh(None):
            if not all(x is rows or jnp.array_equal(x, rows) for x in tables):
                raise JspecError(
                    "This model ties lm_head.weight to its embedding, but the two differ."
                )
    return Tensors({name: Given(array) for name, array in given.items()}, "The new model")


def checked_tensors(
    arrays: Mapping[str, Any], model: Decoder, locations: Locations
) -> dict[str, Given]:
    """Return the arrays by their locations' names, or raise if any of them does not fit."""
    config = replace(model.config, tied_head=model.head is None)
    tensors, found = with_common_names(given_tensors(arrays, model), config), {}
    tensors.discard_derived()
    for name in tensors:
        if name not in locations:
            raise JspecError(f"The model has no tensor {tensors.name_in_file(name)} to update.")
        if locations[name].arrange is None:
            raise JspecError(
                f"{tensors.name_in_file(name)} was loaded from a quantized checkpoint, so it "
                'cannot be updated; load unquantized weights, with quantization="int8" if you wish.'
            )
        found[name] = tensors.take(name, *locations[name].shape)
    return found  # type: ignore[return-value]


def updated(model: Decoder, locations: Locations, tensors: Mapping[str, Given]) -> Decoder:
    """Return a model that shares the unchanged arrays of `model`, and none of the caller's.

    The matrices that change are left unpacked.
    """
    written_to = {index for name in tensors for index in locations[name].target}
    old, structure = jax.tree.flatten(_unpacked(model, written_to))
    new = list(old)
    place = old[0].sharding if model.mesh is None else NamedSharding(model.mesh, PartitionSpec())
    for name, tensor in tensors.items():
        location = locations[name]
        assert location.arrange is not None
        # The caller's arrays may lie on another mesh than the model's.
        with nullcontext() if model.mesh is None else jax.set_mesh(None):
            array = tensor.view()
            if isinstance(array, np.ndarray):
                array = Shards(model.mesh).place(array)
            array = jax.device_put(array, place)
        parts = jax.tree.leaves(location.arrange(array))
        for index, part in zip(location.target, parts, strict=True):
            target = jax.device_put(new[index], old[index].sharding)  # committed, on every call
            target = jnp.copy(target) if new[index] is old[index] else target
            start = np.array([location.expert or 0, location.first_row], np.int32)
            written = _write(target, part, start, location.shards, location.expert is not None)
            new[index] = jax.device_put(written, old[index].sharding)
    return jax.tree.unflatten(structure, new)


def _unpacked(model: Decoder, leaves: Collection[int]) -> Decoder:
    """Unpack the matrices that hold any of these leaves."""
    wanted = {id(x) for index, x in enumerate(jax.tree.leaves(model)) if index in leaves}

    def convert(node: Any) -> Any:
        chosen = isinstance(node, Packed) and id(jax.tree.leaves(node)[0]) in wanted
        return node.unpacked() if chosen else node

    return jax.tree.map(convert, model, is_leaf=is_matrix)


@partial(jax.jit, static_argnames=("shards", "stacked"), donate_argnames="target")
def _write(target: Array, part: Array, start: Array, shards: int, stacked: bool) -> Array:
    """Put `part` at an expert and a row, or at that row of every shard."""
    rest = part.shape[1:]
    groups = target if stacked else target.reshape(shards, -1, *rest)
    corner = [*start, *[jnp.int32(0)] * len(rest)]
    written = lax.dynamic_update_slice(groups, part.reshape(shards, -1, *rest), corner)
    return written.reshape(target.shape)

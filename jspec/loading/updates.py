"""Writing new values for some of a loaded model's tensors, without leaving the device."""

import sys
from collections.abc import Collection, Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jspec.checkpoints.builder import Locations
from jspec.checkpoints.names import EMBEDDING, LM_HEAD, MTP, with_common_names
from jspec.checkpoints.shards import Shards
from jspec.checkpoints.tensors import Given, Tensors
from jspec.drafters.formats.mtp import MtpCheckpoint
from jspec.errors import JspecError
from jspec.families import family_of
from jspec.layers.decoder import Decoder
from jspec.loading.drafter_choice import Chosen
from jspec.ops.packed import Packed, is_matrix

Arrays = Mapping[str, Any] | Iterable[tuple[str, Any]]
Model = TypeVar("Model")


def given_tensors(arrays: Arrays, model: Decoder, locations: Locations) -> Tensors:
    """Return a caller's arrays under common names, with the tables that a fresh load would have."""
    given = {name: Given(_as_array(name, x)) for name, x in _as_mapping(arrays).items()}
    tied = model.head is None
    naming = family_of(model.config.family).naming
    tensors = with_common_names(Tensors(given, "The new model"), naming, tied)
    tensors.discard_derived()
    if tied and LM_HEAD in tensors:
        first, second = (tensors.peek(name).view() for name in (EMBEDDING, LM_HEAD))  # type: ignore[attr-defined]
        with jax.set_mesh(None):
            if first is not second and not jnp.array_equal(first, second):
                raise JspecError(
                    "This model ties lm_head.weight to its embedding, but the two differ."
                )
        tensors.discard(LM_HEAD)
    elif model.config.tied_head and not tied and (EMBEDDING in tensors) != (LM_HEAD in tensors):
        # The first checkpoint stored two different tables. A whole model with one ties them again.
        sent, other = (EMBEDDING, LM_HEAD) if EMBEDDING in tensors else (LM_HEAD, EMBEDDING)
        if all(name in tensors for name in locations if name != other):
            tensors.put(other, tensors.peek(sent))
        elif locations[other].arrange is None:
            raise JspecError(f"{other} is tied to {sent}, but the checkpoint stores it quantized.")
    return tensors


def _as_mapping(arrays: Arrays) -> dict[Any, Any]:
    try:
        return dict(arrays)
    except (TypeError, ValueError):
        raise JspecError(f"arrays must map names to arrays, not {arrays!r:.80}.") from None


def _as_array(name: object, array: Any) -> np.ndarray | Array:
    if not isinstance(name, str):
        raise JspecError(f"The keys of arrays must be transformers' names, not {name!r}.")
    torch = sys.modules.get("torch")  # Whoever has a tensor has imported it.
    if torch and isinstance(array, torch.Tensor):
        whole = array.full_tensor() if hasattr(array, "full_tensor") else array  # FSDP's DTensor
        if whole.is_meta:
            raise JspecError(f"{name} is on torch's meta device, so it holds no values.")
        dtype = jnp.dtype(str(whole.dtype).removeprefix("torch."))
        # By way of bytes, since torch cannot hand bfloat16 to NumPy.
        data = whole.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
        return data.numpy().view(dtype).reshape(whole.shape)
    if not isinstance(array, np.ndarray | Array) or isinstance(array, jax.core.Tracer):
        raise JspecError(
            f"{name} must be a JAX or NumPy array or a torch tensor, and this must run outside jit."
        )
    return array


def take_located(tensors: Tensors, names: Iterable[str], locations: Locations) -> dict[str, Given]:
    """Take these tensors, or raise if any of them does not fit its location."""
    found: dict[str, Any] = {}
    for name in names:
        if name not in locations:
            advice = " Merge the adapter, and leave its tensors out." * (".lora_" in name)
            raise JspecError(
                f"The model has no tensor {tensors.name_in_file(name)} to update.{advice}"
            )
        if locations[name].arrange is None:
            raise JspecError(
                f"{tensors.name_in_file(name)} was loaded from a quantized checkpoint, so it "
                'cannot be updated; load unquantized weights, with quantization="int8" if you wish.'
            )
        found[name] = tensors.take(name, *locations[name].shape)
    return found


def updated(
    model: Model, locations: Locations, tensors: Mapping[str, Given], mesh: Mesh | None = None
) -> Model:
    """Return a model that shares the unchanged arrays of `model`, and none of the caller's.

    The matrices that change are left unpacked.
    """
    written_to = {index for name in tensors for index in locations[name].target}
    old, structure = jax.tree.flatten(_unpacked(model, written_to))
    new = list(old)
    place = old[0].sharding if mesh is None else NamedSharding(mesh, PartitionSpec())
    for name, tensor in tensors.items():
        location = locations[name]
        assert location.arrange is not None
        # The caller's arrays may lie on another mesh than the model's.
        with nullcontext() if mesh is None else jax.set_mesh(None):
            array = tensor.view()
            if isinstance(array, np.ndarray):
                array = Shards(mesh).place(array)
            array = jax.device_put(array, place)
        parts = jax.tree.leaves(location.arrange(array))
        for index, part in zip(location.target, parts, strict=True):
            target = jax.device_put(new[index], old[index].sharding)  # committed, on every call
            target = jnp.copy(target) if new[index] is old[index] else target
            start = np.array([location.expert or 0, location.first_row], np.int32)
            written = _write(target, part, start, location.shards, location.expert is not None)
            new[index] = jax.device_put(written, old[index].sharding)
    return jax.tree.unflatten(structure, new)


def _unpacked(model: Model, leaves: Collection[int]) -> Model:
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


def take_mtp(tensors: Tensors, chosen: Chosen) -> dict[str, Given]:
    """Remove an MTP head's tensors. As in a load, they are passed over if it does not draft."""
    if not isinstance(chosen.checkpoint, MtpCheckpoint):
        tensors.discard_under(MTP)
        return {}
    names = [name for name in tensors if name.startswith(MTP)]
    return take_located(tensors, names, chosen.checkpoint.locations)


def with_drafter(
    old: Decoder, new: Decoder, chosen: Chosen, mtp: Mapping[str, Given]
) -> tuple[Decoder, Chosen]:
    """Return `new` ready to run, and the drafter with its own new tensors and what it borrows."""
    if mtp and isinstance(chosen.checkpoint, MtpCheckpoint):
        # A wrapper that also copies from the context adds no arrays, so the locations still hold.
        drafter = updated(chosen.drafter, chosen.checkpoint.locations, mtp, old.mesh)
        chosen = chosen._replace(drafter=drafter)
    return chosen.refreshed(old, new)

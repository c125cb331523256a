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
from jspec.decoding.state import Models
from jspec.drafters.copy_first import CopyFirstDrafter
from jspec.drafters.formats.mtp import MtpCheckpoint
from jspec.drafters.formats.self_copy import SelfCheckpoint
from jspec.drafters.head import HeadDrafter
from jspec.errors import JspecError
from jspec.families import family_of
from jspec.layers.decoder import Decoder, with_kernels
from jspec.loading.setup import Setup
from jspec.ops.meshes import use_mesh
from jspec.ops.packed import Packed, is_matrix

WHERE = "The new model"

Arrays = Mapping[str, Any] | Iterable[tuple[str, Any]]
Model = TypeVar("Model")


class NewWeights:
    """A caller's arrays, checked against a loaded model. Nothing changes until they are applied."""

    def __init__(self, setup: Setup, arrays: Arrays):
        self._setup = setup
        given = _given_tensors(arrays, setup.verifier, setup.locations)
        head = setup.chosen.checkpoint
        # As in a load, an MTP head's tensors are passed over if it does not draft.
        self._drafter_locations = (
            head.locations if isinstance(head, MtpCheckpoint | SelfCheckpoint) else {}
        )
        self._of_drafter: dict[str, Any] = {}
        if isinstance(head, MtpCheckpoint):
            names = [name for name in given if name.startswith(MTP)]
            self._of_drafter = _take_located(given, names, head.locations)
        elif isinstance(head, SelfCheckpoint):
            self._of_drafter = {x: given.peek(x) for x in given if x in head.locations}
        given.discard_under(MTP)
        # Only the loader reads a quantized format's own tensors, and it needs the whole model.
        quantized = {x.rpartition(".")[0] for x, at in setup.locations.items() if not at.arrange}
        others = (name for name in given if name not in setup.locations)
        self._reloads = any(name.rpartition(".")[0] in quantized for name in others)
        self._tensors: Any = {name: given.peek(name) for name in given}
        if not self._reloads:
            _take_located(given, given, setup.locations)

    def applied_to(self, models: Models, commit: bool = True) -> Models:
        """Return new models, whose drafter borrows from the new verifier.

        Without `commit`, their arrays stay free to follow those that they meet, as loaded ones are.
        """
        old, drafter = models
        setup = self._setup
        with use_mesh(old.mesh):
            if self._reloads:
                new = setup.checkpoint.load(old.mesh, Tensors(self._tensors, WHERE))
                new = with_kernels(new, old.kernels)
                if len({jax.tree.structure(model) for model in (new, old)}) > 1:
                    raise JspecError("The new arrays must be stored as the loaded ones were.")
            else:
                new = _updated(old, setup.locations, self._tensors, old.mesh, commit)
            if self._of_drafter:  # A wrapper that also copies adds no arrays to the locations.
                where = self._drafter_locations
                drafter = _updated(drafter, where, self._of_drafter, old.mesh, commit)
            flat = partial(jax.tree.leaves, is_leaf=is_matrix)
            replaced = {_identity(x): after for x, after in zip(flat(old), flat(new), strict=True)}
            drafter = jax.tree.map(
                lambda x: replaced.get(_identity(x), x), drafter, is_leaf=is_matrix
            )
            head = drafter.other if isinstance(drafter, CopyFirstDrafter) else drafter
            if setup.chosen.checkpoint is not None and isinstance(head, HeadDrafter):
                setup.chosen.checkpoint.refresh_lm_head(head, new)
            return jax.block_until_ready(with_kernels(Models(new, drafter), old.kernels))


def _identity(node: object) -> int:
    """A matrix is known by its first array, since copies of a model share only their arrays."""
    return id(jax.tree.leaves(node)[0])


def _given_tensors(arrays: Arrays, model: Decoder, locations: Locations) -> Tensors:
    """Return a caller's arrays under common names, with the tables that a fresh load would have."""
    given = {name: Given(_as_array(name, x)) for name, x in _as_mapping(arrays).items()}
    tied = model.head is None
    naming = family_of(model.config.family).naming
    tensors = with_common_names(Tensors(given, WHERE), naming, tied)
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


def _take_located(tensors: Tensors, names: Iterable[str], locations: Locations) -> dict[str, Given]:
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


def _updated(
    model: Model,
    locations: Locations,
    tensors: Mapping[str, Given],
    mesh: Mesh | None,
    commit: bool,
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
            if commit:
                array = jax.device_put(array, place)
            elif array.committed:
                array = jax.device_put(np.asarray(array))
        parts = jax.tree.leaves(location.arrange(array))
        for index, part in zip(location.target, parts, strict=True):
            sharding = old[index].sharding if commit else None
            target = jax.device_put(new[index], sharding)  # alike on every call
            target = jnp.copy(target) if new[index] is old[index] else target
            start = np.array([location.expert or 0, location.first_row], np.int32)
            written = _write(target, part, start, location.shards, location.expert is not None)
            new[index] = jax.device_put(written, sharding)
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

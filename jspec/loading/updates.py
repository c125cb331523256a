"""New values for some of a loaded model's tensors. They stay on the device, and may be traced."""

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jspec.checkpoints.locations import Locations
from jspec.checkpoints.names import EMBEDDING, LM_HEAD, MTP, with_common_names
from jspec.checkpoints.tensors import Given, Tensors
from jspec.decoding import programs
from jspec.decoding.programs import ModelDef
from jspec.decoding.scoring import Parts
from jspec.decoding.state import Models
from jspec.drafters.base import Drafter
from jspec.drafters.copy_first import head_of
from jspec.drafters.formats.checkpoint import DrafterCheckpoint
from jspec.drafters.formats.mtp import MtpCheckpoint
from jspec.drafters.formats.self_copy import SelfCheckpoint
from jspec.errors import JspecError
from jspec.families import family_of
from jspec.families.checkpoint import unread_prefixes
from jspec.layers.decoder import Decoder, with_kernels
from jspec.loading.held import Held
from jspec.loading.placement import Place, is_traced
from jspec.loading.setup import Setup
from jspec.ops.packed import Packed, is_matrix, pack

WHERE = "The new model"

Arrays = Mapping[str, Any] | Iterable[tuple[str, Any]]


class NewWeights:
    """A caller's arrays, checked against a loaded model. Nothing changes until they are applied."""

    def __init__(self, setup: Setup, arrays: Arrays, guard: Callable[[Any], object] = id):
        """`guard` is shown the arrays that are traced, and may refuse them."""
        self._setup = setup
        given = _given_tensors(arrays, setup.verifier, setup.locations)
        guard([x.array for x in map(given.peek, given) if isinstance(x.array, Tracer)])  # type: ignore[attr-defined]
        if not list(given):
            raise JspecError("arrays holds none of the model's tensors; give at least one.")
        head = setup.chosen.checkpoint
        # As in a load, an MTP head's tensors are passed over if it does not draft.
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

    def applied_to(self, model: ModelDef, models: Models) -> Models:
        """Return new models, whose drafter borrows from the new verifier."""
        old, drafter = models
        setup = self._setup
        head = setup.chosen.checkpoint
        given = (*self._tensors.values(), *self._of_drafter.values())
        place = Place(model.mesh, (models, [x.array for x in given]))
        of_verifier, of_drafter = held(model, models)
        with place.in_use():
            if self._reloads:
                new = self._reloaded(old, place)
            else:
                new = of_verifier.updated(setup.locations, self._tensors, place)
            if head and self._of_drafter:
                drafter = of_drafter.updated(head.locations, self._of_drafter, place)
            flat = partial(jax.tree.leaves, is_leaf=is_matrix)
            replaced = {_identity(x): after for x, after in zip(flat(old), flat(new), strict=True)}
            drafter = jax.tree.map(
                lambda x: replaced.get(_identity(x), x), drafter, is_leaf=is_matrix
            )
            if head and not {EMBEDDING, LM_HEAD}.isdisjoint(self._tensors):
                drafter = with_copied_rows(model, Models(new, drafter), head, place)
        models = Models(new, drafter)
        return models if place.traced else jax.block_until_ready(models)

    def _reloaded(self, old: Decoder, place: Place) -> Decoder:
        if place.traced:
            raise JspecError("The tensors of a quantized format can be given only outside jit.")
        new = self._setup.checkpoint.load(old.mesh, Tensors(self._tensors, WHERE))
        new = with_kernels(new, old.kernels)
        if len({jax.tree.structure(model) for model in (new, old)}) > 1:
            raise JspecError("The new arrays must be stored as the loaded ones were.")
        return new


def held(model: ModelDef, models: Models) -> tuple[Held, Held]:
    """Return the verifier and the drafter. A wrapper that copies text adds no arrays to a head."""
    count = len(jax.tree.leaves(models.verifier))
    return (
        Held(models.verifier, model.specs[:count], model.mesh),
        Held(models.drafter, model.specs[count:], model.mesh),
    )


def trained_parts(setup: Setup, model: ModelDef, models: Models, arrays: Arrays) -> Parts:
    """Lay out the arrays for a pass that is differentiated. None of them is quantized."""
    given = _given_tensors(arrays, setup.verifier, setup.locations)
    given.discard_under(MTP)
    tensors = _take_located(given, given, setup.locations, quantizing=False)
    place = Place(model.mesh, (models, [x.array for x in tensors.values()]))
    verifier, _ = held(model, models)
    with place.in_use():
        return dict(verifier.parts(setup.locations, tensors, place, lambda _, x, y: x.laid_out(y)))


def with_copied_rows(
    model: ModelDef, models: Models, checkpoint: DrafterCheckpoint, place: Place
) -> Drafter:
    """Copy its rows again, if a head has a copy of some rows of the verifier's `lm_head`."""
    if not checkpoint.copies_rows:
        return models.drafter
    rows = programs.call(model, tuple(jax.tree.leaves(models)), _CopiedRows(checkpoint))
    drafter = jax.tree.map(lambda x: x, models.drafter)
    head = head_of(drafter)
    assert head is not None
    head.lm_head = jax.tree.map(place.as_loaded, rows, head.lm_head)
    return drafter


@dataclass(frozen=True)
class _CopiedRows:
    """`jit` finds its program by this, which a new closure would not be equal to."""

    checkpoint: DrafterCheckpoint

    def __call__(self, models: Models) -> Any:
        head = head_of(models.drafter)
        assert head is not None

        def stored_like(old: Any, new: Any) -> Any:
            return pack(new) if isinstance(old, Packed) else new

        rows = self.checkpoint.copied_rows(head, models.verifier)
        return jax.tree.map(stored_like, head.lm_head, rows, is_leaf=is_matrix)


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
    tensors.discard_under(*unread_prefixes(model.config, model.vision is not None))
    if tied and LM_HEAD in tensors:
        first, second = (tensors.peek(name).view() for name in (EMBEDDING, LM_HEAD))  # type: ignore[attr-defined]
        if first is not second:
            _check_equal(first, second)
        tensors.discard(LM_HEAD)
    elif model.config.tied_head and not tied and (EMBEDDING in tensors) != (LM_HEAD in tensors):
        # The first checkpoint stored two different tables. A whole model with one ties them again.
        sent, other = (EMBEDDING, LM_HEAD) if EMBEDDING in tensors else (LM_HEAD, EMBEDDING)
        if all(name in tensors for name in locations if name != other):
            tensors.put(other, tensors.peek(sent))
        elif locations[other].arrange is None:
            raise JspecError(f"{other} is tied to {sent}, but the checkpoint stores it quantized.")
    return tensors


def _check_equal(embedding: Any, lm_head: Any) -> None:
    tied = "This model ties lm_head.weight to its embedding"
    if is_traced((embedding, lm_head)):
        raise JspecError(f"{tied}; inside jit or grad, give only one of the two.")
    with jax.set_mesh(None):
        if not jnp.array_equal(embedding, lm_head):
            raise JspecError(f"{tied}, but the two differ.")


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
    if not isinstance(array, np.ndarray | Array):
        raise JspecError(f"{name} must be a JAX or NumPy array or a torch tensor.")
    return array


def _take_located(
    tensors: Tensors, names: Iterable[str], locations: Locations, quantizing: bool = True
) -> dict[str, Given]:
    """Take these tensors, or raise if any of them does not fit its location."""
    found: dict[str, Any] = {}
    for name in names:
        if name not in locations:
            advice = " Merge the adapter, and leave its tensors out." * (".lora_" in name)
            raise JspecError(
                f"The model has no tensor {tensors.name_in_file(name)} to update.{advice}"
            )
        if quantizing and locations[name].arrange is None:
            raise JspecError(
                f"{tensors.name_in_file(name)} was loaded from a quantized checkpoint, so it "
                'cannot be updated; load unquantized weights, with quantization="int8" if you wish.'
            )
        found[name] = tensors.take(name, *locations[name].shape)
    return found

"""The drafter's part in an update of the weights."""

from collections.abc import Mapping

from jspec.checkpoints.mtp import MtpCheckpoint
from jspec.checkpoints.names import MTP
from jspec.checkpoints.tensors import Given, Tensors
from jspec.checkpoints.updates import take_located, updated
from jspec.engine.drafter_choice import Chosen
from jspec.models.decoder import Decoder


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

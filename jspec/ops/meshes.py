"""The mesh that a model runs on, and what its processes must agree about."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jspec.errors import JspecError, check_int

DATA = "data"
MODEL = "model"


def choose_mesh(mesh: object, tensor_parallel_size: object) -> Mesh | None:
    """Return a mesh with exactly the axes (data, model), both of JAX's `Auto` axis type."""
    if tensor_parallel_size is not None:
        if mesh is not None:
            raise JspecError("Give mesh or tensor_parallel_size, not both.")
        name = f"With {jax.device_count()} device(s), tensor_parallel_size"
        size = check_int(name, tensor_parallel_size, 1, jax.device_count())
        if size > 1:
            mesh = jax.make_mesh((size,), (MODEL,), devices=jax.devices()[:size])
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise JspecError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}.")
    if set(mesh.axis_names) - {DATA} != {MODEL}:
        raise JspecError(
            f'mesh needs the axis "model", and may also have "data", but has {mesh.axis_names}.'
        )
    if len({device.process_index for device in mesh.devices.flat}) < jax.process_count():
        raise JspecError(
            f"The mesh must hold devices of all {jax.process_count()} processes; set "
            f"tensor_parallel_size={jax.device_count()}, or give a mesh over all devices."
        )
    devices = np.moveaxis(mesh.devices, mesh.axis_names.index(MODEL), -1)
    return Mesh(devices.reshape(-1, mesh.shape[MODEL]), (DATA, MODEL))


def use_mesh(mesh: Mesh | None) -> AbstractContextManager[Any]:
    """Run on `mesh`, regardless of any mesh that the application has set."""
    return nullcontext() if mesh is None else jax.set_mesh(mesh)


def broadcast(value: Any, mesh: Mesh | None) -> Any:
    """Return the first process's array, so that all processes make the same choice from it."""
    if mesh is None or jax.process_count() == 1:
        return value
    with jax.set_mesh(None):
        return np.asarray(multihost_utils.broadcast_one_to_all(value), value.dtype)


def in_any_process(flag: bool, mesh: Mesh | None) -> bool:
    """Return whether `flag` is true in any process of the mesh."""
    if mesh is None or jax.process_count() == 1:
        return flag
    with jax.set_mesh(None):
        return bool(multihost_utils.process_allgather(np.array(flag)).any())

"""Keeping compiled programs between runs, under a key that can be made without tracing them.

JAX's own cache spares the compiler, but finds a program only after it has been traced and lowered.
"""

import hashlib
import logging
import os
import pickle
import sys
import threading
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import flax
import jax
import jaxlib
from jax.experimental import serialize_executable

import pallas_kernels
from jspec.checkpoints.writing import write_whole
from jspec.cpu import library
from jspec.decoding.programs import GPU_OPTIONS
from jspec.loading.compilation import has_own_cache
from pallas_kernels.user_cache import cache_folder

FORMAT_VERSION = 1
DISABLED_PASSES = "xla_disable_hlo_passes"
CHECKSUM = 32  # bytes


class Call(NamedTuple):
    """The program takes the model first. Of its inputs, the last `static` are static too."""

    program: Any
    inputs: tuple[Any, ...]  # after the model, its weights and the state
    static: int = 1


class Executables:
    """The programs of one model. Over a mesh, they are left to JAX's cache.

    Each method takes the `weights`, and the `state` if the program has one.
    """

    def __init__(self, model: Any, weights: Sequence[jax.Array]):
        self._model = model
        self._keeps = model.mesh is None and has_own_cache()
        self._described = _described(model, weights) if self._keeps else ""
        self._loaded: dict[object, Any] = {}

    def bound(self, call: Call, weights: Any, *state: Any) -> Callable[[], Any]:
        """Return the call with its arguments. Any reading or writing of the cache is then done."""
        if not self._keeps:
            return partial(call.program, self._model, weights, *state, *call.inputs)
        if not (compiled := self.find(call, weights, *state)):
            compiled = self.compile(call, self.lower(call, weights, *state), weights, *state)
        return partial(compiled, weights, *state, *_dynamic(call))

    def lower(self, call: Call, weights: Any, *state: Any) -> jax.stages.Lowered:
        return call.program.lower(self._model, weights, *state, *call.inputs)

    def find(self, call: Call, weights: Any, *state: Any) -> Any:
        """Return the program if this run or an earlier one has compiled it. Any thread may ask."""
        if not self._keeps:
            return None
        if (key := _signature(call, state)) not in self._loaded:
            try:
                self._loaded[key] = _read(self._path(key), weights[0].devices())
            except Exception as error:  # It is absent or damaged, or XLA refuses it.
                logging.getLogger("jspec").debug("No kept program serves: %s", error)
        return self._loaded.get(key)

    def compile(self, call: Call, lowered: jax.stages.Lowered, weights: Any, *state: Any) -> Any:
        compiled = _afresh(lowered, self._model.platform) if self._keeps else lowered.compile()
        if self._keeps:
            self._loaded[key := _signature(call, state)] = compiled
            with suppress(Exception):  # Not every back end can serialize, nor disk be written.
                data = pickle.dumps(serialize_executable.serialize(compiled))
                write_whole(self._path(key), hashlib.sha256(data).digest() + data)
        return compiled

    def _path(self, signature: object) -> Path:
        settings = {k: x for k, x in jax.config.values.items() if "cache" not in k}
        flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
        about = repr((_release(), sorted(settings.items()), flags, self._described, signature))
        return cache_folder("programs") / hashlib.sha256(about.encode()).hexdigest()[:32]


def _afresh(lowered: jax.stages.Lowered, platform: str) -> Any:
    """A program that came from JAX's cache serializes without its code, and then fails to run."""
    thread = threading.get_ident()
    events = set()

    def note(event: str, **_: str | int) -> None:
        if threading.get_ident() == thread:
            events.add(event.rpartition("/")[2])

    jax.monitoring.register_event_listener(note)
    try:
        compiled = lowered.compile()
    finally:
        jax.monitoring.unregister_event_listener(note)
    if "compile_requests_use_cache" in events and "cache_hits" not in events:
        return compiled
    # To turn off a pass that does not exist changes only the key in that cache.
    usual = [GPU_OPTIONS[DISABLED_PASSES]] * (platform == "gpu")
    return lowered.compile({DISABLED_PASSES: ",".join([*map(str, usual), uuid.uuid4().hex])})


def _described(model: Any, weights: Sequence[jax.Array]) -> str:
    """A structure's text holds every static field of the models, their kernels included."""
    (device,) = weights[0].devices()
    where = (device.id, device.device_kind, device.client.platform_version, _processor())
    return repr((model, [(x.shape, x.dtype) for x in weights], where))


def _dynamic(call: Call) -> tuple[Any, ...]:
    return call.inputs[: len(call.inputs) - call.static]


def _signature(call: Call, state: tuple[Any, ...]) -> object:
    leaves, structure = jax.tree.flatten((state, dynamic := _dynamic(call)))
    arrays = tuple((x.shape, x.dtype) for x in leaves)
    return call.program.__name__, call.inputs[len(dynamic) :], structure, arrays


def _read(path: Path, devices: set[jax.Device]) -> Any:
    content = path.read_bytes()
    if hashlib.sha256(content[CHECKSUM:]).digest() != content[:CHECKSUM]:
        raise ValueError(f"{path} is damaged")
    code, inputs, outputs = pickle.loads(content[CHECKSUM:])
    (device,) = devices
    return serialize_executable.deserialize_and_load(code, inputs, outputs, device.client, [device])


@cache
def _release() -> object:
    """Any change to the source, or to what traces it, could change a program."""
    packages = (Path(__file__).parents[1], Path(pallas_kernels.__file__).parent)
    digest = hashlib.sha256()
    for path in sorted(x for package in packages for x in package.rglob("*.py")):
        digest.update(path.read_bytes())
    versions = [x.__version__ for x in (jax, jaxlib, flax)]
    return FORMAT_VERSION, digest.hexdigest(), versions, sys.version


def _processor() -> object:
    """XLA compiles for the instructions of this very processor, and a home folder may be shared."""
    with suppress(OSError, StopIteration), open("/proc/cpuinfo", encoding="ascii") as file:
        return library.loaded, next(x for x in file if x.startswith(("flags", "Features")))
    return library.loaded

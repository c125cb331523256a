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
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import flax
import jax
import jaxlib
from jax.experimental import serialize_executable

import pallas_kernels
from jspec.checkpoints.writing import write_whole
from jspec.cpu import library
from jspec.decoding.programs import GPU_OPTIONS, Program
from jspec.loading.compilation import has_own_cache
from pallas_kernels.user_cache import cache_folder

logger = logging.getLogger("jspec")

FORMAT_VERSION = 1
DISABLED_PASSES = "xla_disable_hlo_passes"
THREADS = min(os.cpu_count() or 1, 8)  # each of which takes a few hundred MB to compile
CHECKSUM = 32  # bytes


class Call(NamedTuple):
    """The program takes the model first. Of its inputs, the last `static` are static too."""

    program: Any
    inputs: tuple[Any, ...]  # after the model, its weights and the state
    static: int = 1


class Traced(NamedTuple):
    lowered: jax.stages.Lowered
    key: object
    name: str  # of its file. It depends on JAX's settings in the thread that traced it.


class Executables:
    """The programs of one model. Over a mesh, they are left to JAX's cache.

    `sizes` are those that the state was made with, which with the model fix all its shapes.
    """

    def __init__(self, model: Any, weights: Sequence[jax.Array]):
        self._model = model
        self._keeps = model.mesh is None and has_own_cache()
        self._saves = self._keeps and _is_writable()
        self._device = next(iter(weights[0].devices()))
        self._described = _described(model, weights, self._device) if self._keeps else ""
        self._loaded: dict[object, Future[Any]] = {}  # None where nothing was kept
        self._readers = ThreadPoolExecutor(THREADS, "jspec-read")
        if self._keeps and model.platform == "gpu":
            with suppress(ImportError):  # This import tells XLA where the kernels' runtime is.
                import_module("pallas_kernels.mosaic_gpu")

    def bound(self, call: Call, sizes: object, *arrays: Any) -> Callable[[], Any]:
        """Bind the call to the weights and any state. All use of the cache is then over."""
        if not self._keeps:
            return partial(call.program, self._model, *arrays, *call.inputs)
        compiled = self.find(call, sizes).result()
        compiled = compiled or self.compile(self.trace(call, sizes, *arrays))
        return partial(compiled, *arrays, *_dynamic(call))

    def trace(self, call: Call, sizes: object, *arrays: Any) -> Traced:
        program = call.program
        # A copy's code is freed with this model. Other engines on the model read it from its file.
        if self._saves and isinstance(program, Program):
            program = program.copy()
        lowered = program.lower(self._model, *arrays, *call.inputs)
        return Traced(lowered, key := _signature(call, sizes), self._name(key))

    def find(self, call: Call, sizes: object) -> Future[Any]:
        """Start reading the program, if an earlier run has compiled it."""
        if not self._keeps:
            return _done(None)
        if (key := _signature(call, sizes)) not in self._loaded:
            self._loaded[key] = self._readers.submit(_read, self._name(key), self._device)
        return self._loaded[key]

    def compile(self, traced: Traced) -> Any:
        lowered, key, name = traced
        compiled = _afresh(lowered, self._model.platform) if self._saves else lowered.compile()
        if self._keeps:
            self._loaded[key] = _done(compiled)
        if self._saves:
            try:
                data = pickle.dumps(serialize_executable.serialize(compiled))
                write_whole(_folder() / name, hashlib.sha256(data).digest() + data)
            except Exception as error:  # Not every back end can serialize, and disks fill up.
                logger.debug("No more programs are kept: %s", error)
                self._saves = False
        return compiled

    def _name(self, signature: object) -> str:
        settings = {k: x for k, x in jax.config.values.items() if "cache" not in k}
        flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
        about = repr((RELEASE, sorted(settings.items()), flags, self._described, signature))
        return hashlib.sha256(about.encode()).hexdigest()[:32]


_compiling = threading.local()


def _note_event(event: str, **_: str | int) -> None:
    """It stays registered: to remove a listener can make another thread's event skip one."""
    if (events := getattr(_compiling, "events", None)) is not None:
        events.add(event.rpartition("/")[2])


jax.monitoring.register_event_listener(_note_event)


def _afresh(lowered: jax.stages.Lowered, platform: str) -> Any:
    """A program that came from JAX's cache serializes without its code, and then fails to run."""
    events = _compiling.events = set[str]()
    compiled = lowered.compile()
    if "compile_requests_use_cache" in events and "cache_hits" not in events:
        return compiled
    # To turn off a pass that does not exist changes only the key in that cache.
    usual = [GPU_OPTIONS[DISABLED_PASSES]] * (platform == "gpu")
    return lowered.compile({DISABLED_PASSES: ",".join([*map(str, usual), uuid.uuid4().hex])})


def _described(model: Any, weights: Sequence[jax.Array], device: jax.Device) -> str:
    """A structure's text holds every static field of the models, their kernels included."""
    where = (device.id, device.device_kind, device.client.platform_version, _processor())
    return repr((model, [(x.shape, x.dtype) for x in weights], where))


def _dynamic(call: Call) -> tuple[Any, ...]:
    return call.inputs[: len(call.inputs) - call.static]


def _signature(call: Call, sizes: object) -> object:
    leaves, structure = jax.tree.flatten(dynamic := _dynamic(call))
    arrays = tuple((x.shape, x.dtype) for x in leaves)
    return call.program.__name__, sizes, call.inputs[len(dynamic) :], structure, arrays


def _folder() -> Path:
    return cache_folder("programs")


def _is_writable() -> bool:
    try:
        return os.access(_folder(), os.W_OK)
    except OSError:
        return False


def _done(result: Any) -> Future[Any]:
    future = Future[Any]()
    future.set_result(result)
    return future


def _read(name: str, device: jax.Device) -> Any:
    try:
        content = (_folder() / name).read_bytes()
        if hashlib.sha256(content[CHECKSUM:]).digest() == content[:CHECKSUM]:
            code, inputs, outputs = pickle.loads(content[CHECKSUM:])
            load = serialize_executable.deserialize_and_load
            return load(code, inputs, outputs, device.client, [device])
    except Exception as error:  # It is absent, or XLA refuses it.
        logger.debug("No kept program serves: %s", error)
    return None


def _release() -> object:
    """Any change to the source, or to what traces it, could change a program."""
    packages = (Path(__file__).parents[1], Path(pallas_kernels.__file__).parent)
    digest = hashlib.sha256()
    for path in sorted(x for package in packages for x in package.rglob("*.py")):
        digest.update(path.read_bytes())
    versions = [x.__version__ for x in (jax, jaxlib, flax)]
    return FORMAT_VERSION, digest.hexdigest(), versions, sys.version


RELEASE = _release()  # now, since an upgrade may replace the files while this code runs


def _processor() -> object:
    """XLA compiles for the instructions of this very processor, and a home folder may be shared."""
    with suppress(OSError, StopIteration), open("/proc/cpuinfo", encoding="ascii") as file:
        return library.loaded, next(x for x in file if x.startswith(("flags", "Features")))
    return library.loaded

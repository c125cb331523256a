"""Loading the compiled kernels into XLA."""

import ctypes
import os
from pathlib import Path

import jax

from jspec.errors import check_int

THREADS = "JSPEC_NUM_THREADS"
MOST_THREADS = 1024

tile_rows = 0  # that the loaded kernels multiply at once
loaded = ""  # names their build, which depends on the processor, and their threads


def target(op: str) -> str:
    return f"jspec_{op}"


def thread_count() -> int:
    """By default there is a thread for each CPU that affinity and a container's limit allow."""
    if given := os.environ.get(THREADS, "").strip():
        return check_int(THREADS, int(given) if given.isdecimal() else given, 1, MOST_THREADS)
    import joblib

    return joblib.cpu_count()


def load(path: Path, threads: int) -> None:
    """Start the library's threads, and register its ops. A process does this once."""
    global tile_rows, loaded
    loaded = f"{path.name} on {threads}"
    handlers: dict[bytes, int] = {}
    offer = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)(handlers.__setitem__)
    tile_rows = ctypes.CDLL(str(path)).jspec_start(threads, offer)
    for op, address in handlers.items():
        capsule = jax.ffi.pycapsule(ctypes.c_void_p(address))
        jax.ffi.register_ffi_target(target(op.decode()), capsule, platform="cpu")

"""Compiling the kernels with the system's compiler, into the cache."""

import hashlib
import os
import platform
import shlex
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import jaxlib
from filelock import FileLock

from pallas_kernels.verdicts import cache_folder

SOURCES = Path(__file__).with_name("src")
# Without contraction, a sum rounds alike in the code for every number of rows.
FLAGS = ("-std=c++17", "-O2", "-ffp-contract=off", "-fno-math-errno", "-pthread")
ON_ARM = platform.machine().lower() in ("aarch64", "arm64")
THIS_PROCESSOR = "-mcpu=native" if ON_ARM else "-march=native"


class BuildError(Exception):
    """The kernels cannot be compiled here."""


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def library() -> Path:
    """Return the shared library, which is compiled unless the cache has it."""
    command = [*compiler(), *FLAGS, THIS_PROCESSOR]
    # The predefined macros name the compiler's version and every feature of the processor.
    macros = sorted(_run([*command, "-dM", "-E", "-x", "c++", os.devnull]).splitlines())
    sources = [path.read_bytes() for path in sorted(SOURCES.iterdir())]
    key = repr((command, macros, sources, jaxlib.__version__, platform.libc_ver()))
    path = cache_folder() / "cpu" / f"kernels-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    # The lock spares other processes the work. The rename keeps them from a file half written.
    with FileLock(path.with_suffix(".lock")), TemporaryDirectory(dir=path.parent) as folder:
        if not path.exists():
            command += ["-shared", "-fPIC", "-fvisibility=hidden", "-I", jax.ffi.include_dir()]
            _run([*command, str(SOURCES / "xla.cc"), "-o", built := f"{folder}/{path.name}"])
            os.replace(built, path)
    return path


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(
            f"{command[0]}: {error.strerror}; install a C++ compiler, or name one in CXX"
        ) from None
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[0])
        raise BuildError(f"{command[0]} failed: {cause.strip()}")
    return done.stdout

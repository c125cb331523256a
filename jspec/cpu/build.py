"""Compiling the kernels with the system's compiler."""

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

from pallas_kernels.user_cache import PRIVATE, is_trusted

SOURCES = Path(__file__).with_name("src")
# Without contraction, a sum rounds alike in the code for every number of rows.
FLAGS = ("-std=c++17", "-O2", "-ffp-contract=off", "-fno-math-errno", "-pthread")
ON_ARM = platform.machine().lower() in ("aarch64", "arm64")
THIS_PROCESSOR = "-mcpu=native" if ON_ARM else "-march=native"


class BuildError(Exception):
    """The kernels cannot be compiled here."""


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def library(folder: Path) -> Path:
    """Return the shared library, which is compiled unless `folder` has it."""
    command = [*compiler(), *FLAGS, THIS_PROCESSOR]
    # The predefined macros name the compiler's version and every feature of the processor.
    macros = sorted(_run([*command, "-dM", "-E", "-x", "c++", os.devnull]).splitlines())
    sources = [path.read_bytes() for path in sorted(SOURCES.iterdir())]
    key = repr((command, macros, sources, jaxlib.__version__, platform.libc_ver()))
    path = folder / f"kernels-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    if _is_loadable(path):
        return path
    # The lock spares other processes the work. The rename leaves a loaded library as it is.
    with FileLock(path.with_suffix(".lock")), TemporaryDirectory(dir=folder) as scratch:
        if not _is_loadable(path):
            built = Path(scratch, path.name)
            command += ["-shared", "-fPIC", "-fvisibility=hidden", "-I", jax.ffi.include_dir()]
            _run([*command, str(SOURCES / "xla.cc"), "-o", str(built)])
            path.with_suffix(".sha256").write_bytes(_digest(built))
            built.chmod(PRIVATE)
            built.replace(path)
    return path


def _is_loadable(path: Path) -> bool:
    """A library that was cut short would kill the process, and another user's could do anything."""
    try:
        return is_trusted(path) and path.with_suffix(".sha256").read_bytes() == _digest(path)
    except OSError:
        return False


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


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

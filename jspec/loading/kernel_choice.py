"""Choosing the kernels. Their first use on a kind of device compares them with XLA."""

import functools
import logging
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
from jax.sharding import Mesh

from jspec.cpu import build, library
from jspec.errors import JspecError, check_choice, first_line
from jspec.loading import cpu_check
from jspec.ops.kernels import CPP_KERNELS, Kernels
from jspec.ops.meshes import in_any_process
from pallas_kernels import backends, cards, verdicts
from pallas_kernels.backends import warn_once
from pallas_kernels.user_cache import cache_folder

KERNELS = (*backends.IMPLEMENTATIONS, "cpu")


def start_kernels(kernels: str) -> bool:
    """Check the name. Return whether it means the CPU's kernels, and if so start on them."""
    check_choice("kernels", kernels, KERNELS)
    device = jax.devices()[0]
    chip = backends.device_implementation()
    if kernels in ("auto", "cpu") and (device.platform, chip) == ("cpu", "xla"):
        start_cpp()
        return True
    if kernels not in ("auto", "xla", chip):
        raise JspecError(
            f"kernels={kernels!r} cannot run on this device ({device.device_kind}); "
            'use "auto" or "xla".'
        )
    return False


def choose_kernels(kernels: str, mesh: Mesh | None = None) -> tuple[str, Kernels]:
    """Return the back end that samples and rejects, and the kernels of the model's own ops."""
    if start_kernels(kernels):
        return ("cpu", CPP_KERNELS) if _cpp_usable(kernels, mesh) else ("xla", Kernels("cpu"))
    device = jax.devices()[0]
    sampling, attention, products = (_checked(kernels, group, mesh) for group in verdicts.GROUPS)
    fp8 = cards.compute_capability(device) >= cards.ADA
    return sampling, Kernels(device.platform, attention, products, fp8)


def _checked(kernels: str, group: str, mesh: Mesh | None) -> str:
    pallas = backends.device_implementation(group)
    if kernels == "xla" or (kernels != "auto" and pallas == "xla"):
        return "xla"
    # Each process checks its own device, but all must compile the same programs, or all raise.
    failed = in_any_process(pallas != "xla" and bool(verdicts.problem(pallas, group)), mesh)
    try:
        chosen = verdicts.resolve(kernels, group)
    except ValueError as error:
        raise JspecError(str(error)) from None
    if failed and kernels != "auto":
        raise JspecError(
            'The kernels failed their self-check on another host; use "auto" or "xla".'
        )
    return "xla" if failed else chosen


logger = logging.getLogger("jspec")

FAILED_CHECK = "failed their self-check"


@functools.cache
def start_cpp() -> Future[str | None]:
    """Prepare the kernels while the caller goes on. The result is what is wrong, if anything."""
    # A new thread is also outside any `jit`, mesh or other JAX context that the caller is in.
    pool = ThreadPoolExecutor(1, "jspec-cpu")
    future = pool.submit(_prepare, library.thread_count())
    pool.shutdown(wait=False)
    return future


def _prepare(threads: int) -> str | None:
    try:
        try:
            return _load(cache_folder("cpu"), threads)
        except OSError as error:
            logger.warning("The CPU kernels are not kept: %s.", error)
            with TemporaryDirectory() as folder:
                return _load(Path(folder), threads)
    except Exception as error:  # XLA raises several kinds, and none may keep a model from loading.
        return f"could not be built ({first_line(error)})"


def _load(folder: Path, threads: int) -> str | None:
    library.load(path := build.library(folder), threads)
    if not (passed := path.with_suffix(".passed")).exists():
        if problem := cpu_check.first_problem():
            return f"{FAILED_CHECK} ({problem})"
        with suppress(OSError):  # A cache that is read-only still serves.
            passed.touch()
    return None


def _cpp_usable(kernels: str, mesh: Mesh | None = None) -> bool:
    """Wait for the kernels. If they fail, "auto" warns once, and "cpu" raises."""
    problem = start_cpp().result()
    # All processes must compile the same programs, or all raise.
    if not in_any_process(problem is not None, mesh):
        return True
    failure = f"The CPU kernels {problem or 'failed on another host'}"
    if kernels == "cpu":
        raise JspecError(f'{failure}; use kernels="auto" or "xla".')
    warn_once(f"{failure}; using XLA, which is slower.")
    return False

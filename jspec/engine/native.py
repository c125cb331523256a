"""Whether the native CPU kernels run here. Their first use compiles and checks them."""

import functools
import logging
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from jax.sharding import Mesh

from jspec.cpu import build, library
from jspec.engine import native_check
from jspec.errors import JspecError, first_line
from jspec.models.meshes import in_any_process
from pallas_kernels.backends import warn_once
from pallas_kernels.user_cache import cache_folder

logger = logging.getLogger("jspec")

FAILED_CHECK = "failed their self-check"


@functools.cache
def start() -> Future[str | None]:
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
        if problem := native_check.first_problem():
            return f"{FAILED_CHECK} ({problem})"
        with suppress(OSError):  # A cache that is read-only still serves.
            passed.touch()
    return None


def usable(kernels: str, mesh: Mesh | None = None) -> bool:
    """Wait for the kernels. If they fail, "auto" warns once, and "cpu" raises."""
    problem = start().result()
    # All processes must compile the same programs, or all raise.
    if not in_any_process(problem is not None, mesh):
        return True
    failure = f"The CPU kernels {problem or 'failed on another host'}"
    if kernels == "cpu":
        raise JspecError(f'{failure}; use kernels="auto" or "xla".')
    warn_once(f"{failure}; using XLA, which is slower.")
    return False

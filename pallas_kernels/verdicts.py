"""Remembering whether a back end's kernels passed their self-check on this kind of device."""

import hashlib
import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jaxlib

from pallas_kernels import backends, self_check
from pallas_kernels.user_cache import cache_folder

FORMAT_VERSION = 1
NO_MEMORY = re.compile("resource.exhausted|out.of.memory", re.IGNORECASE)

GROUPS = ("sampling", "attention", "products")  # of kernels. Each is checked, and fails, alone.

_problems: dict[tuple[str, str], str | None] = {}  # by back end and group, for this process


def problem(kernels: str, group: str = "sampling") -> str | None:
    """Return what is wrong with the kernels here, if anything. Only their first use checks them."""
    if (kernels, group) not in _problems:
        try:
            _problems[kernels, group] = json.loads(file_of(kernels, group).read_bytes())["problem"]
        except (OSError, ValueError, LookupError, TypeError):
            check_again(kernels, group)
    return _problems[kernels, group]


def check_again(kernels: str, group: str = "sampling") -> None:
    """Run the self-check, and replace the stored verdict."""
    # A new thread is outside any `jit`, mesh or other JAX context that the caller is in.
    with ThreadPoolExecutor(1) as pool:
        _problems[kernels, group] = pool.submit(self_check.first_problem, kernels, group).result()
    store(kernels, _problems[kernels, group], group)


def store(kernels: str, found: str | None, group: str = "sampling") -> None:
    """Keep a verdict for later processes."""
    content = _setup(kernels, group) | {"problem": found}
    try:
        path = file_of(kernels, group)
        if found and NO_MEMORY.search(found):  # The next program may have more.
            path.unlink(missing_ok=True)
        else:
            path.write_text(json.dumps(content), encoding="utf-8")
    except OSError as error:
        logging.getLogger(__name__).warning("The kernels' self-check is not kept: %s.", error)


def file_of(kernels: str, group: str = "sampling") -> Path:
    digest = hashlib.sha256(json.dumps(_setup(kernels, group)).encode()).hexdigest()[:16]
    return cache_folder("kernel-checks") / f"{kernels}-{digest}.json"


def _setup(kernels: str, group: str) -> dict[str, object]:
    """Return all that a verdict depends on."""
    device = jax.local_devices()[0]
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return {
        "format_version": FORMAT_VERSION,
        "kernels": kernels,
        "group": group,
        "source": hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest(),
        "device": device.device_kind,
        "runtime": device.client.platform_version,  # CUDA's version, or libtpu's build
        "jax": jax.__version__,
        "jaxlib": jaxlib.__version__,
    }


def resolve(implementation: str, group: str = "sampling") -> str:
    """Return the back end that runs. This device's kernels must first pass their self-check.

    "auto" falls back to XLA with one warning, and an explicit choice raises a `ValueError`.
    """
    pallas = backends.device_implementation(group)
    device = jax.devices()[0]
    if implementation not in ("auto", pallas):
        return implementation
    if pallas == "xla":
        if implementation == "auto" and (reason := backends.device_refusal(group)):
            backends.warn_once(f"Using XLA on {device.device_kind}: {reason}.")
        return pallas
    if not (found := problem(pallas, group)):
        return pallas
    name = pallas.upper() if group == "sampling" else f"{pallas.upper()} {group}"
    failure = f"The {name} kernels failed their self-check on {device.device_kind}"
    retry = "`jspec doctor` checks them again."
    if implementation == pallas:
        raise ValueError(f'{failure} ({found}); use "auto" or "xla". {retry}')
    backends.warn_once(f"{failure} ({found}); using XLA. {retry}")
    return "xla"

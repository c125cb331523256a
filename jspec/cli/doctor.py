"""`jspec doctor`."""

import platform
from collections.abc import Iterable
from importlib.metadata import PackageNotFoundError, version
from itertools import chain
from typing import Annotated

import jax
from typer import Context, Option

from jspec import JspecError
from jspec.cli import options
from jspec.cli.diagnose import diagnose
from jspec.cli.terminal import printable
from jspec.cpu.library import thread_count
from jspec.errors import check_int
from jspec.loading import op_paths
from jspec.loading.kernel_choice import FAILED_CHECK, start_cpp, start_kernels
from jspec.loading.plans import CPU_DRAFTS
from jspec.tools.bench import BUILT_IN_PROMPTS
from jspec.tools.kernel_checks import Check, check_cpp_ops, check_model_ops, check_ops
from pallas_kernels import backends, verdicts
from pallas_kernels.distribution import MAX_VOCAB

PACKAGES = ("jspec", "jax", "jaxlib", "flax", "libtpu", "jax-cuda12-plugin", "jax-cuda13-plugin")
LOADING = (
    *("dtype", "kernels", "quantization", "drafter_quantization", "drafter_overrides"),
    *("tensor_parallel_size", "revision", "drafter_revision"),
)
ON_CHIP = (8, 151_936)  # rows and vocabulary
INTERPRETED = (4, 4_099)


@options.with_shared((), LOADING, dtype=None, kernels=None)
def doctor(
    context: Context,
    batch_size: Annotated[
        int | None, Option(help="Rows to check; by default 8, or 4 on a CPU.")
    ] = None,
    vocab_size: Annotated[
        int | None, Option(help="Ids in a row; by default 151,936, or 4,099 on a CPU.")
    ] = None,
    model: Annotated[str | None, Option(help="Check drafting for this model.")] = None,
    drafter: Annotated[str | None, Option(help="Check this drafter.")] = None,
    num_draft_tokens: Annotated[
        str | None, Option(help="As for generate, but 2 by default.")
    ] = None,
) -> None:
    """Check and time each kernel on this device or, given a model or drafter, check the drafter."""
    sizes = ("batch_size", "vocab_size")
    given = [name for name, value in context.params.items() if value is not None]
    loading = [f"--{name.replace('_', '-')}" for name in given if name not in sizes]
    if loading and len(loading) < len(given):
        raise JspecError(f"--batch-size and --vocab-size are for kernel checks, not {loading[0]}.")
    devices = jax.devices()
    pallas = backends.device_implementation()
    interpret = devices[0].platform == "cpu"
    rows, vocab = INTERPRETED if interpret else ON_CHIP
    rows = rows if batch_size is None else check_int("--batch-size", batch_size, 1)
    vocab = vocab if vocab_size is None else check_int("--vocab-size", vocab_size, 1, MAX_VOCAB)
    print(f"Device    {len(devices)} x {devices[0].device_kind} ({devices[0].platform})")
    print(f"Versions  Python {platform.python_version()}, {', '.join(_versions())}")
    if loading:  # A load names the back ends that its own model takes.
        # A chain, since the engine would stop asking a head that is miswired.
        if num_draft_tokens is None and (drafter or "").lower() != "none":
            context.params["num_draft_tokens"] = str(CPU_DRAFTS)
        diagnose(options.load(context, slots=len(BUILT_IN_PROMPTS)))
        return
    for group in verdicts.GROUPS:
        if backends.device_implementation(group) != "xla":
            verdicts.check_again(pallas, group)
    compiled = start_kernels("auto")
    cpu_problem = start_cpp().result() if compiled else None
    _print_back_ends(cpu_works=compiled and not cpu_problem)
    failed = compiled and _check_cpu_kernels(cpu_problem)
    if _check_kernels(pallas, interpret, rows, vocab) or failed:
        raise JspecError('A kernel failed here; kernels="xla" or --kernels xla avoids them all.')


def _print_back_ends(cpu_works: bool) -> None:
    if cpu_works:
        print(f"Back end  cpu, {thread_count()} thread(s)", flush=True)
        return
    for group in verdicts.GROUPS:
        path = op_paths.on_device(group, verdicts.resolve("auto", group))
        print(f"Back end  {path.describe(group)}", flush=True)


def _check_cpu_kernels(problem: str | None) -> bool:
    """Return whether any failed."""
    if problem:
        print(f"\nThe CPU kernels {printable(problem)}.")
        return problem.startswith(FAILED_CHECK)  # A machine need not have a compiler.
    return _table("CPU kernels, on this processor", "cpu", check_cpp_ops())


def _check_kernels(pallas: str, interpret: bool, rows: int, vocab: int) -> bool:
    """Return whether any failed."""
    failed = False
    for kernels in ("tpu", "gpu") if interpret else (pallas,):
        title = f"{_title(kernels, interpret)}\nBatch {rows}, vocabulary {vocab:,}"
        groups = [
            x
            for x in verdicts.GROUPS[1:]
            if interpret or backends.device_implementation(x) == kernels
        ]
        of_models = (check_model_ops(kernels, interpret, group) for group in groups)
        checks = chain(check_ops(kernels, interpret, rows, vocab), *of_models)
        failed |= _table(title, kernels, checks)
    return failed


def _table(title: str, kernels: str, checks: Iterable[Check]) -> bool:
    print(f"\n{title}\n{'Op':<52}{'Time, us':>12}{'XLA, us':>10}  Result", flush=True)
    failed = False
    for check in checks:
        print(_line(check, kernels), flush=True)
        failed |= check.problem is not None
    return failed


def _versions() -> list[str]:
    found = []
    for package in PACKAGES:
        try:
            found.append(f"{package} {version(package)}")
        except PackageNotFoundError:
            continue
    return found


def _title(kernels: str, interpret: bool) -> str:
    if kernels == "xla":
        return "The XLA path, since no Pallas kernels run on this device"
    where = "interpreted on the CPU: times say nothing of a chip" if interpret else "on this device"
    return f"{kernels.upper()} kernels, {where}"


def _line(check: Check, kernels: str) -> str:
    ours = "-" if check.seconds is None else f"{1e6 * check.seconds:,.0f}"
    passed = "runs" if kernels == "xla" else "matches XLA"
    result = passed if check.problem is None else f"FAILED: {printable(check.problem)}"
    return f"{check.op:<52}{ours:>12}{1e6 * check.reference_seconds:>10,.0f}  {result}"

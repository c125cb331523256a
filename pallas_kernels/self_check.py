"""Comparing a back end's kernels with the XLA path, which defines every op."""

import importlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import programs
from pallas_kernels.backends import Backend
from pallas_kernels.cases import Case
from pallas_kernels.filtering import Form

# More rows than a TPU program takes, and enough ids for several blocks of every pass. Both end
# inside a tile.
ROWS = 9
VOCAB = 20_011
DRAFTS = 3
# Sums in another order may move one token of a wide nucleus across the cut.
MAX_DISTANCE = 1e-4
# Temperature, top-k and top-p. The checked rows take turns, and reach every branch of the search.
CHECKED = np.array([(1.0, 40, 0.95), (0.0, 0, 1.0), (2.0, 0, 0.9), (0.7, 1000, 1.0)])


Check = tuple[str, Callable[[], str | None]]  # a name, and what returns the problem


def arguments(rows: int, vocab: int, settings: np.ndarray) -> dict[str, Any]:
    """Return seeded arguments for each public op, by its name."""
    rng = np.random.default_rng(0)
    key = jax.random.key(0)
    logits = 3 * rng.standard_normal((rows, DRAFTS + 1, vocab), np.float32)
    logits[:, :, 1::9] = -np.inf
    noise = rng.standard_normal((rows, DRAFTS, vocab), np.float32)
    target, draft = (np.exp(x - x.max(-1, keepdims=True)) for x in (logits, logits[:, :-1] + noise))
    target, draft = (x / x.sum(-1, keepdims=True) for x in (target, draft))
    drafts = (draft / rng.standard_exponential(draft.shape)).argmax(-1).astype(np.int32)
    temperature, top_k, top_p = np.resize(settings, (rows, 3)).T.astype(np.float32)
    filters = (top_k.astype(np.int32), top_p)
    return {
        "softmax": (logits[:, 0], temperature),
        "filtered_probs": (logits[:, 0], temperature, *filters),
        "top_k_top_p_sampling_from_logits": (key, logits[:, 0], *filters),
        "top_k_top_p_sampling_from_probs": (key, target[:, 0], *filters),
        "chain_speculative_sampling": (key, draft, drafts, target),
    }


def difference(result: Any, expected: Any) -> str | None:
    for ours, right in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
        ours = np.asarray(ours)
        right = np.asarray(right)
        if np.issubdtype(right.dtype, np.integer):
            if wrong := np.count_nonzero(ours != right):
                return f"{wrong} of {right.size} numbers differ"
        elif not (distance := np.abs(ours - right).sum(-1).max() / 2) <= MAX_DISTANCE:
            return f"probabilities are off by {distance:.1e} in total variation"
    return None


def cases_of(group: str) -> Any:
    """Return the module whose `checked(kernels)` and `timed(tiny)` list a group's cases."""
    return importlib.import_module(f"pallas_kernels.{group}.cases")


def case_on(backend: Backend, case: Case) -> Callable[..., Any]:
    return jax.jit(partial(case.op, implementation=backend.name, interpret=backend.interpret))


def case_difference(result: Any, expected: Any, case: Case) -> str | None:
    ours, right = (np.asarray(x, np.float32) for x in (result, expected))
    error = np.abs(ours - right).max() / np.abs(right).max()
    return None if error <= case.tolerance else f"it is off by {error:.1e} of the largest value"


def first_problem(kernels: str, group: str) -> str | None:
    """Run every op of a group on the default device. Return what is wrong."""
    backend = Backend(kernels)
    return run_checks(
        _sampling_checks(backend) if group == "sampling" else _model_checks(group, backend)
    )


def run_checks(checks: Iterable[Check]) -> str | None:
    """Return the first problem, with the name of its check."""
    # The inputs hold infinities, and come from the host, which a program may have forbidden.
    with jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow"):
        for name, check in checks:
            try:
                problem = check()
            except Exception as error:  # A compiler may raise anything.
                problem = str(error).strip().partition("\n")[0] or type(error).__name__
            if problem:
                return f"{name}: {problem}"
    return None


def _sampling_checks(backend: Backend) -> Iterator[Check]:
    """Every op's program is checked, and softmax on bfloat16 too."""

    def check(program: Callable[..., Any], *inputs: Any) -> Callable[[], str | None]:
        return lambda: difference(*(program(x, *inputs) for x in (backend, Backend("xla"))))

    softmax, filtered, _, from_probs, chain = arguments(ROWS, VOCAB, CHECKED).values()
    logits, temperature, top_k, top_p = filtered
    key, probs, *_ = from_probs
    filters = {"temperature": np.ones_like(top_p), "top_k": top_k, "top_p": top_p}
    filters["min_p"] = np.zeros_like(top_p)
    warm = {"temperature": temperature}
    of_logits = Form(logits=True, order="top_k_first")
    for values in (softmax[0], softmax[0].astype(jnp.bfloat16)):
        yield "softmax", check(programs.probs, Form(logits=True, order=None), values, warm)
    yield "filtered_probs", check(programs.probs, of_logits, logits, filters | warm)
    yield "sampling from logits", check(programs.sample, of_logits, key, logits, filters)
    yield (
        "sampling from probs",
        check(programs.sample, Form(False, "top_k_first"), key, probs, filters),
    )
    yield "chain_speculative_sampling", check(programs.verify, "block", *chain)


def _model_checks(group: str, backend: Backend) -> Iterator[Check]:
    def check(case: Case) -> str | None:
        inputs = case.arguments()
        ours, right = (case_on(x, case)(*inputs) for x in (backend, Backend("xla")))
        return case_difference(ours, right, case)

    for case in cases_of(group).checked(backend.name):
        yield case.name, partial(check, case)

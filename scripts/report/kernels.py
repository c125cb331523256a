"""Every kernel against XLA, and our sampler beside plain top-k sampling in JAX and in torch."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import torch
from compare_samplers import make_logits, with_lax_top_k, with_transformers

from jspec.tools.bench import in_turns
from jspec.tools.kernel_checks import Check, check_model_ops, check_ops, on
from pallas_kernels import backends, top_k_top_p_sampling_from_logits, verdicts
from report import device
from report.runner import Json, Results, attempt

TOP_K = 40
TOP_P = 0.95
CALLS = 20
TURNS = 5


def measure(rows: int, vocab: int, tiny: bool) -> Results:
    yield from _group("sampling", partial(check_ops, rows=rows, vocab=vocab), tiny)
    yield {"sampling_seconds": _samplers(backends.device_implementation(), rows, vocab)}


def measure_model_ops(group: str, tiny: bool) -> Results:
    yield from _group(group, partial(check_model_ops, group=group), tiny)


def _group(group: str, checks: Callable[[str, bool], Iterator[Check]], tiny: bool) -> Results:
    yield device.describe(tiny)
    pallas = backends.device_implementation(group)
    if pallas != "xla":
        problem = verdicts.problem(pallas, group)
        yield {"self_check": {"error": problem} if problem else "passed"}
    interpret = jax.default_backend() == "cpu"
    name = "gpu" if interpret else pallas
    yield {"checked_kernels": name, "interpreted": interpret}
    for check in checks(name, interpret):
        times = {"seconds": check.seconds, "xla_seconds": check.reference_seconds}
        yield {check.op: times | ({"error": check.problem} if check.problem else {})}


def with_torch_topk(logits: torch.Tensor) -> torch.Tensor:
    """The race of exponentials spares `torch.multinomial`'s wait for the device."""
    values, ids = logits.topk(TOP_K)
    probs = values.softmax(-1)
    kept = probs * (probs.cumsum(-1) - probs < TOP_P)
    return ids.gather(1, (kept / torch.empty_like(kept).exponential_()).argmax(-1, keepdim=True))


def _samplers(pallas: str, rows: int, vocab: int) -> Json:
    """Return the time of a call, when `CALLS` of them are queued before each wait."""
    on_host = make_logits("peaked", rows, vocab)
    key, logits, *filters = jax.device_put((jax.random.key(0), on_host, TOP_K, TOP_P))
    tensor = torch.from_numpy(on_host).to("cuda" if torch.cuda.is_available() else "cpu")
    calls: dict[str, Callable[[], Any]] = {
        f"pallas_kernels, {name}": partial(
            on(backends.Backend(name), top_k_top_p_sampling_from_logits), key, logits, *filters
        )
        for name in (pallas, "xla")
    }
    calls["lax.top_k"] = partial(with_lax_top_k, key, logits, TOP_K, filters[1])
    calls[f"torch.topk on {tensor.device.type}"] = partial(with_torch_topk, tensor)
    calls[f"transformers on {tensor.device.type}"] = partial(
        with_transformers, tensor, TOP_K, TOP_P
    )

    def seconds(call: Callable[[], Any], _: object = None) -> float:
        started = time.perf_counter()
        [call() for _ in range(CALLS)][-1].tolist()
        return (time.perf_counter() - started) / CALLS

    first = {name: attempt(partial(seconds, call)) for name, call in calls.items()}
    working = {name: partial(seconds, calls[name]) for name in calls if type(first[name]) is float}
    return first | {x: statistics.median(t) for x, t in in_turns(working, range(TURNS)).items()}

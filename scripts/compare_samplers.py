"""Time `top_k_top_p_sampling_from_logits` beside sampling on `lax.top_k`, and beside transformers.

Needs torch. The samplers take turns on the same logits, and each time is a median.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
import torch
import typer
from jax import Array, lax
from transformers import LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper

import pallas_kernels as pk

TOP_P = 0.9
# kind of logits, batch, vocabulary, top-k
CASES = [
    *(("peaked", 1, vocab, 50) for vocab in (49_152, 151_936)),
    *(("peaked", *size, k) for size in ((32, 49_152), (16, 128_256)) for k in (40, 50)),
    ("flat", 32, 49_152, 50),
    *((kind, 16, 128_256, 0) for kind in ("peaked", "flat")),
]


def make_logits(kind: str, rows: int, vocab: int) -> np.ndarray:
    """Peaked rows follow Zipf's law, with about 30 ids in the nucleus. Flat ones have most ids."""
    rng = np.random.default_rng(0)
    if kind == "flat":
        return rng.normal(size=(rows, vocab)).astype(np.float32)
    ranks = np.stack([rng.permutation(vocab) + 1 for _ in range(rows)])
    return (-1.8 * np.log(ranks) + rng.normal(0, 0.1, ranks.shape)).astype(np.float32)


@partial(jax.jit, static_argnames="top_k")
def with_lax_top_k(key: Array, logits: Array, top_k: int, top_p: Array) -> Array:
    """The usual few lines. They compile for each top-k, and drop ties at its edge."""
    values, ids = lax.top_k(logits, top_k)
    probs = jax.nn.softmax(values)
    kept = jnp.where(jnp.cumsum(probs, axis=1) - probs < top_p, values, -jnp.inf)
    return jnp.take_along_axis(ids, jax.random.categorical(key, kept)[:, None], axis=1)[:, 0]


def with_transformers(logits: torch.Tensor, top_k: int, top_p: float) -> torch.Tensor:
    warpers = [TopKLogitsWarper(top_k)] if top_k else []
    warpers += [TopPLogitsWarper(top_p)] if top_p < 1 else []
    return torch.multinomial(LogitsProcessorList(warpers)(None, logits).softmax(-1), 1)


def median_milliseconds(samplers: list[Callable[[], object]], repeats: int) -> list[float]:
    times: list[list[float]] = [[] for _ in samplers]
    for _ in range(repeats + 1):
        for sampler, own in zip(samplers, times, strict=True):
            time.sleep(0.02)  # Lets the last library's spinning threads go to sleep.
            started = time.perf_counter()
            jax.block_until_ready(sampler())
            own.append(1e3 * (time.perf_counter() - started))
    return [statistics.median(own[1:]) for own in times]  # The first call compiles.


def main(repeats: Annotated[int, typer.Option(min=1)] = 41) -> None:
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, torch {torch.__version__}\n")
    print("| Logits | Shape | Top-k | Ours, ms | Speed over `lax.top_k` | Over transformers |")
    print("|---|---|---|---|---|---|")
    ours = jax.jit(pk.top_k_top_p_sampling_from_logits)
    for kind, rows, vocab, top_k in CASES:
        on_host = make_logits(kind, rows, vocab)
        key, logits, on_device, top_p = jax.device_put((jax.random.key(0), on_host, top_k, TOP_P))
        samplers: list[Callable[[], object]] = [
            partial(ours, key, logits, on_device, top_p),
            partial(with_transformers, torch.from_numpy(on_host), top_k, TOP_P),
        ]
        if top_k:
            samplers.append(partial(with_lax_top_k, key, logits, top_k, top_p))
        own, theirs, *plain = median_milliseconds(samplers, repeats)
        over_plain = f"{plain[0] / own:.2f}x" if plain else ""
        cells = (kind, f"{rows} x {vocab:,}", top_k or "off", f"{own:.2f}", over_plain)
        print(f"| {' | '.join(map(str, cells))} | {theirs / own:.1f}x |", flush=True)


if __name__ == "__main__":
    typer.run(main)

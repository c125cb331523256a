"""Measuring the device's memory bandwidth."""

import time

import jax
import jax.numpy as jnp

ROW = 2**14  # float32 values
CALLS = 8  # before each wait, which on an accelerator is not short beside one call


def read_bandwidth(size: int = 2**30) -> float:
    """Return the best bytes/s at which JAX sums `size` bytes, which must far exceed any cache."""
    values = jnp.ones((size // 4 // ROW, ROW), jnp.float32)
    add = jax.jit(lambda x: x.sum(1))
    times = []
    for _ in range(5):
        started = time.perf_counter()
        jax.block_until_ready([add(values) for _ in range(CALLS)])
        times.append(time.perf_counter() - started)
    return CALLS * values.nbytes / min(times)

"""Measuring the device's memory bandwidth."""

import time

import jax
import jax.numpy as jnp

ROW = 2**14  # float32 values


def read_bandwidth(size: int = 2**30) -> float:
    """Return the best bytes/s at which JAX sums `size` bytes, which must far exceed any cache."""
    values, add, times = (
        jnp.ones((size // 4 // ROW, ROW), jnp.float32),
        jax.jit(lambda x: x.sum(1)),
        [],
    )
    for _ in range(10):
        started = time.perf_counter()
        add(values).block_until_ready()
        times.append(time.perf_counter() - started)
    return values.nbytes / min(times)

"""The CPU kernels: their C++ source, its compilation, and their calls from JAX."""

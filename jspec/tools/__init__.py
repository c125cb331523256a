"""Users of the engine: the benchmark, the diagnosis of a head, and the kernel checks."""

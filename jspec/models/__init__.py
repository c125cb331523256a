"""Flax NNX modules. They are built from tensors, so no weight can stay at a random start."""

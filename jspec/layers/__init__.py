"""Flax NNX modules that families share. They are built from tensors, never at a random start."""

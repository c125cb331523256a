"""Gemma 4's text model in the checkpoints that have no towers. It has no per-layer embeddings."""

from dataclasses import replace

from jspec.families import gemma4

OWN = {"max_position_embeddings": 2**18, "sliding_window": 1024, "hidden_size_per_layer_input": 0}
FAMILY = replace(gemma4.FAMILY, defaults={**gemma4.FAMILY.defaults, **OWN})

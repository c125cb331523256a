"""Lossless speculative decoding for JAX: exactly the model's output, sooner."""

from jspec import functional
from jspec.engine.llm import LLM
from jspec.engine.outputs import Chunk, Completion
from jspec.engine.params import SamplingParams
from jspec.errors import JspecError

__all__ = ["LLM", "Chunk", "Completion", "JspecError", "SamplingParams", "functional"]

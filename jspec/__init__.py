"""Lossless speculative decoding for JAX: exactly the model's output, sooner."""

from jspec import functional
from jspec.api.llm import LLM
from jspec.api.outputs import Chunk, Completion
from jspec.api.params import SamplingParams
from jspec.errors import JspecError

__all__ = ["LLM", "Chunk", "Completion", "JspecError", "SamplingParams", "functional"]

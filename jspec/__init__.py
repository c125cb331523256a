"""Lossless speculative decoding for JAX: exactly the model's output, sooner."""

import gc

# The imports make no garbage, and the collector would spend an eighth of their time looking for it.
_collecting = gc.isenabled()
gc.disable()
try:
    from jspec import functional
    from jspec.api.llm import LLM
    from jspec.api.outputs import Chunk, Completion
    from jspec.api.params import SamplingParams
    from jspec.errors import JspecError
finally:
    if _collecting:
        gc.enable()

__all__ = ["LLM", "Chunk", "Completion", "JspecError", "SamplingParams", "functional"]

"""Other engines on the weights of a loaded `LLM`."""

from typing import Any

from jspec import LLM
from jspec.api.llm import engine_of, llm_over
from jspec.decoding.state import Plan
from jspec.drafters.tree import Shape


def variant(llm: LLM, **changes: Any) -> LLM:
    """Return an `LLM` on the same weights, with other fields of the engine's setup."""
    return llm_over(engine_of(llm).variant(**changes))


def with_tree(llm: LLM, nodes: int = 6, depth: int = 4, width: int = 3) -> LLM:
    """Return `llm` with one shape of tree, where "auto" would choose by the clock."""
    return variant(
        llm, plans=[Plan(Shape(nodes, depth, width), engine_of(llm).plan.kernels, "coupled")]
    )

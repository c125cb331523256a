"""Other engines on the weights of a loaded `LLM`."""

from typing import Any

import jax.numpy as jnp

from jspec import LLM
from jspec.api.llm import engine_of, llm_over
from jspec.decoding.state import Plan
from jspec.drafters.base import Drafter, Verified
from jspec.drafters.tree import Shape
from jspec.loading.drafter_choice import Chosen


def variant(llm: LLM, **changes: Any) -> LLM:
    """Return an `LLM` on the same weights, with other fields of the engine's setup."""
    return llm_over(engine_of(llm).variant(**changes))


def with_tree(llm: LLM, nodes: int = 6, depth: int = 4, width: int = 3) -> LLM:
    """Return `llm` with one shape of tree, where "auto" would choose by the clock."""
    return variant(
        llm, plans=[Plan(Shape(nodes, depth, width), engine_of(llm).plan.kernels, "coupled")]
    )


class _Blind(Drafter):
    def __init__(self, other: Drafter):
        super().__init__(other.vocab_size, other.taps)
        self.other = other

    @property
    def block_size(self) -> int:
        return self.other.block_size

    def empty_state(self, *sizes: Any) -> Any:
        return self.other.empty_state(*sizes)

    def propose(self, *arguments: Any) -> Any:
        return self.other.propose(*arguments)

    def grow(self, *arguments: Any) -> Any:
        return self.other.grow(*arguments)

    def observe(self, state: Any, block: Verified) -> Any:
        zeroed = [jnp.zeros_like(features) for features in block.features]
        return self.other.observe(state, block._replace(features=zeroed))


def blinded(llm: LLM) -> LLM:
    """Return `llm` with a head that gets zeros for its features."""
    return variant(llm, chosen=Chosen(_Blind(engine_of(llm).models.drafter), "blind"))

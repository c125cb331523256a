"""What a request asks for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

from jspec.decoding.state import MAX_TOP_LOGPROBS
from jspec.errors import JspecError, check_int, check_number


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to sample and when to stop. Names follow vLLM.

    The order is temperature, min-p, top-k, top-p, and ties at a filter's edge all stay.

    Attributes:
        temperature: 0 is greedy, where the lowest id wins a tie.
        top_k: Keep this many tokens; 0 or -1 keeps all.
        top_p: Keep the fewest tokens whose probability reaches this.
        min_p: Keep tokens at least this likely, relative to the best.
        max_tokens: The most tokens to generate; `None` goes on to the end of the context.
        stop: Strings that end the text. They are left out of it.
        stop_token_ids: Tokens that end the text, besides the model's end tokens.
        ignore_eos: Go on past the model's end tokens.
        seed: A 64-bit integer or a JAX key; `None` takes fresh entropy.
        logprobs: Report each token's logprob, with this many of the best alternatives.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    max_tokens: int | None = 256
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    seed: int | Array | None = None
    logprobs: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.ignore_eos, bool):
            raise JspecError(f"ignore_eos must be True or False, not {self.ignore_eos!r}.")
        stop = _as_tuple("stop", [self.stop] if isinstance(self.stop, str) else self.stop)
        if not all(isinstance(text, str) and text for text in stop):
            raise JspecError(f"stop must hold strings that are not empty, not {self.stop!r}.")
        stop_ids = _as_tuple("stop_token_ids", self.stop_token_ids)
        checked: dict[str, Any] = {
            "temperature": check_number("temperature", self.temperature, 0, 1e30),
            "top_k": check_int("top_k", self.top_k, -1),
            "top_p": check_number("top_p", self.top_p, 0, 1, above=True),
            "min_p": check_number("min_p", self.min_p, 0, 1),
            "stop": stop,
            "stop_token_ids": tuple(check_int("Each of stop_token_ids", i, 0) for i in stop_ids),
        }
        if self.max_tokens is not None:
            checked["max_tokens"] = check_int("max_tokens", self.max_tokens, 1)
        if self.logprobs is not None:
            checked["logprobs"] = check_int("logprobs", self.logprobs, 0, MAX_TOP_LOGPROBS)
        if self.seed is not None:
            checked["seed"] = _check_seed(self.seed)
        for name, value in checked.items():
            object.__setattr__(self, name, value)


def _as_tuple(name: str, values: object) -> tuple[Any, ...]:
    if values is not None and not isinstance(values, list | tuple | set | frozenset | range):
        raise JspecError(f"{name} must be a list, not {values!r}.")
    return tuple(values or ())


def _check_seed(seed: Any) -> int | Array:
    if isinstance(seed, Array):
        if jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
            if seed.shape == ():
                return seed
        elif seed.shape == ():
            return _check_seed(seed.item())
        elif seed.dtype == "uint32" and seed.shape in ((2,), (4,)):  # from `jax.random.PRNGKey`
            return jax.random.wrap_key_data(seed, impl="threefry2x32" if len(seed) == 2 else "rbg")
        raise JspecError(f"seed must be an integer or one JAX key, not shape {seed.shape}.")
    return check_int("seed", seed, -(2**63), 2**64 - 1)

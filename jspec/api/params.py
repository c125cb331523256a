"""What a request asks for."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import Tracer

from jspec.api.keywords import explaining_keywords
from jspec.decoding.state import MAX_TOP_LOGPROBS
from jspec.errors import JspecError, check_choice, check_flag, check_int, check_number
from jspec.text.structured import check_structured

FILTERS = ("temperature", "top_k", "top_p", "min_p")
MAX_CHOICES = 2**14
LOGPROBS_MODES = ("raw", "processed", "raw_logprobs", "processed_logprobs")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to sample and when to stop. Names follow vLLM.

    The order is a grammar, bias, penalties, temperature, min-p, top-k, top-p. Ties at a filter's
    edge stay.

    Attributes:
        temperature: 0 is greedy, where the lowest id wins a tie.
        top_k: Keep this many tokens; 0 or -1 keeps all.
        top_p: Keep the fewest tokens whose probability reaches this; 0 keeps the best.
        min_p: Keep tokens at least this likely, relative to the best.
        repetition_penalty: Divides the positive logits, and multiplies the negative ones, of tokens
            in the prompt or the output.
        presence_penalty: Subtracted from the logits of tokens in the output.
        frequency_penalty: Subtracted once for each time that a token is in the output.
        logit_bias: Added to the logits of these token ids; `-inf` bans one.
        min_tokens: Nothing but the length limit ends the text before it has this many tokens. Until
            then no end token is drawn, even with `ignore_eos`.
        max_tokens: The most tokens to generate; `None` goes on to the end of the context. With
            `prompt_logprobs` it may be 0, which only scores the prompt.
        stop: Strings that end the text, which may spell out special tokens.
        include_stop_str_in_output: Keep the stop string or stop token in the text.
        skip_special_tokens: Leave special tokens out of the text.
        stop_token_ids: Tokens that end the text, besides the model's end tokens.
        ignore_eos: Go on past the model's end tokens.
        seed: A 64-bit integer or a JAX key; `None` takes fresh entropy.
        logprobs: Report each token's logprob, with this many of the best alternatives.
        logprobs_mode: "raw" is the model's own values; "processed" is after all settings above.
            vLLM's "raw_logprobs" and "processed_logprobs" mean the same.
        prompt_logprobs: Like `logprobs`, for the tokens of the prompt. These are always raw.
        n: How many independent completions each prompt gets.
        structured_outputs: What the text must match, under exactly one key: "json" (a schema or a
            pydantic model), "json_object" (`True`), "regex", "choice" (a list) or "grammar" (Lark).
        cache_salt: Requests share cached prefixes and learned drafts only if their salts are equal.
        prediction: Text that the answer will mostly repeat, such as a file to edit. It is drafted
            in long chains, and the model never reads it.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    min_tokens: int = 0
    max_tokens: int | None = 256
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    seed: int | Array | None = None
    logprobs: int | None = None
    logprobs_mode: str = "raw"
    prompt_logprobs: int | None = None
    n: int = 1
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    structured_outputs: Mapping[str, Any] | None = field(default=None, hash=False)
    cache_salt: str | None = field(default=None, repr=False)
    prediction: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name in ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens"):
            check_flag(name, getattr(self, name))
        stop = _as_tuple("stop", [self.stop] if isinstance(self.stop, str) else self.stop)
        if not all(isinstance(text, str) and text for text in stop):
            raise JspecError(f"stop must hold strings that are not empty, not {self.stop!r}.")
        if self.cache_salt is not None and not (
            isinstance(self.cache_salt, str) and self.cache_salt
        ):
            raise JspecError("cache_salt must be a string that is not empty, or None.")
        if not isinstance(self.prediction, str | None):
            raise JspecError(f"prediction must be a string or None, not {self.prediction!r:.80}.")
        stop_ids = _as_tuple("stop_token_ids", self.stop_token_ids)
        checked: dict[str, Any] = {
            **{name: _check_filter(name, getattr(self, name)) for name in FILTERS},
            "repetition_penalty": check_number(
                "repetition_penalty", self.repetition_penalty, 1e-6, 1e6
            ),
            "presence_penalty": check_number("presence_penalty", self.presence_penalty, -2, 2),
            "frequency_penalty": check_number("frequency_penalty", self.frequency_penalty, -2, 2),
            "min_tokens": check_int("min_tokens", self.min_tokens, 0),
            "logprobs_mode": check_choice(
                "logprobs_mode", self.logprobs_mode, LOGPROBS_MODES
            ).removesuffix("_logprobs"),
            "n": check_int("n", self.n, 1, MAX_CHOICES),
            "stop": stop,
            "stop_token_ids": tuple(check_int("Each of stop_token_ids", i, 0) for i in stop_ids),
        }
        if self.max_tokens is not None:
            checked["max_tokens"] = check_int("max_tokens", self.max_tokens, 0)
            if self.max_tokens == 0 and self.prompt_logprobs is None:
                raise JspecError(
                    "max_tokens must be at least 1, unless the request only scores a prompt (with "
                    "prompt_logprobs in Python, or with echo on the server)."
                )
            if self.min_tokens > self.max_tokens:
                raise JspecError(
                    f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})."
                )
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) is not None:
                checked[name] = check_int(name, getattr(self, name), 0, MAX_TOP_LOGPROBS)
        if self.logit_bias is not None:
            checked["logit_bias"] = _check_bias(self.logit_bias)
        if self.structured_outputs is not None:
            checked["structured_outputs"] = check_structured(self.structured_outputs)
        if self.seed is not None:
            checked["seed"] = _check_seed(self.seed)
        for name, value in checked.items():
            object.__setattr__(self, name, value)


SETTINGS = tuple(setting.name for setting in fields(SamplingParams))
SamplingParams.__init__ = explaining_keywords("SamplingParams")(SamplingParams.__init__)  # type: ignore[method-assign]


def traced_filters(params: SamplingParams) -> dict[str, Array]:
    return {name: x for name in FILTERS if isinstance(x := getattr(params, name), Tracer)}


def _check_filter(name: str, value: Any) -> Any:
    """A traced value has no range to check until `functional.prefill` runs."""
    if isinstance(value, Array):
        kinds = ("integral",) if name == "top_k" else ("integral", "real floating")
        if value.shape or not jnp.isdtype(value.dtype, kinds):
            raise JspecError(f"{name} must be one number, not {value.dtype}{list(value.shape)}.")
        if isinstance(value, Tracer):
            return value
        value = value.item()
    if name == "top_k":
        return min(check_int(name, value, -1), 2**31 - 1)
    return check_number(name, value, 0, 1e30 if name == "temperature" else 1)


def _as_tuple(name: str, values: object) -> tuple[Any, ...]:
    if values is not None and not isinstance(values, list | tuple | set | frozenset | range):
        raise JspecError(f"{name} must be a list, not {values!r}.")
    return tuple(values or ())


def _check_bias(bias: object) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise JspecError(f"logit_bias must map token ids to numbers, not {bias!r}.")

    def amount(value: object) -> float:
        if isinstance(value, Real) and value == -math.inf:
            return -math.inf
        return check_number("Each value of logit_bias, unless -inf,", value, -1e30, 1e30)

    return {check_int("Each key of logit_bias", i, 0): amount(value) for i, value in bias.items()}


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

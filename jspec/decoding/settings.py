"""What each request asked for. These are array values, so a new setting never recompiles."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, UInt32


class Settings(NamedTuple):
    seed: UInt32[Array, "B 3"]
    limit: Int[Array, " B"]  # the length at which the row ends
    min_length: Int[Array, " B"]
    stop_tokens: Bool[Array, "B V"]
    # Masked below `min_length`: the stop tokens, and the end tokens even with `ignore_eos`.
    banned_early: Bool[Array, "B V"]
    bias: Float[Array, "B V"]
    in_prompt: Bool[Array, "B V"]
    repetition_penalty: Float[Array, " B"]
    presence_penalty: Float[Array, " B"]
    frequency_penalty: Float[Array, " B"]
    temperature: Float[Array, " B"]
    top_k: Int[Array, " B"]
    top_p: Float[Array, " B"]
    min_p: Float[Array, " B"]
    logprobs: Bool[Array, " B"]
    processed_logprobs: Bool[Array, " B"]
    prompt_logprobs: Bool[Array, " B"]

    def with_filters(self, values: Mapping[str, Array]) -> "Settings":
        """Give every row these values, which may be traced."""
        old = {name: getattr(self, name) for name in values}
        new = self._replace(**{name: jnp.full_like(old[name], x) for name, x in values.items()})
        top_k = jnp.where(new.top_p == 0, 1, jnp.minimum(new.top_k, self.bias.shape[1]))
        return new._replace(top_k=top_k, top_p=jnp.where(new.top_p == 0, 1, new.top_p))

    @property
    def filters_in_range(self) -> Bool[Array, " B"]:
        shares = (self.top_p > 0) & (self.top_p <= 1) & (self.min_p >= 0) & (self.min_p <= 1)
        return shares & (self.temperature >= 0) & (self.temperature < jnp.inf) & (self.top_k >= -1)

    @classmethod
    def of_row(
        cls,
        vocab_size: int,
        *,
        seed: UInt32[np.ndarray, " 3"],
        limit: int,
        prompt: Collection[int] = (),
        min_tokens: int = 0,
        stop_token_ids: Collection[int] = (),
        end_token_ids: Collection[int] = (),
        ignore_eos: bool = False,
        logit_bias: Mapping[int, float] | None = None,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        logprobs: bool = False,
        processed_logprobs: bool = False,
        prompt_logprobs: bool = False,
    ) -> "Settings":
        def one(value: Any, dtype: type) -> Any:
            return np.array([value], dtype)

        def by_token(values: Mapping[int, Any], dtype: type) -> Any:
            row: np.ndarray = np.zeros((1, vocab_size), dtype)
            row[0, list(values)] = list(values.values())
            return row

        endings = [*stop_token_ids, *end_token_ids]
        return cls(
            seed=one(seed, np.uint32),
            limit=one(limit, np.int32),
            min_length=one(min(len(prompt) + min_tokens, limit), np.int32),
            stop_tokens=by_token(
                dict.fromkeys(stop_token_ids if ignore_eos else endings, True), bool
            ),
            banned_early=by_token(dict.fromkeys(endings, True), bool),
            bias=by_token(logit_bias or {}, np.float32),
            in_prompt=by_token(dict.fromkeys(prompt, True), bool),
            repetition_penalty=one(repetition_penalty, np.float32),
            presence_penalty=one(presence_penalty, np.float32),
            frequency_penalty=one(frequency_penalty, np.float32),
            temperature=one(temperature, np.float32),
            top_k=one(min(top_k, vocab_size) if top_p else 1, np.int32),
            top_p=one(top_p or 1, np.float32),
            min_p=one(min_p, np.float32),
            logprobs=one(logprobs, bool),
            processed_logprobs=one(processed_logprobs, bool),
            prompt_logprobs=one(prompt_logprobs, bool),
        )

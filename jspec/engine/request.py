"""One completion to make, checked and ready to run."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jspec.decoding.prefill import Picture
from jspec.decoding.settings import Settings
from jspec.engine.params import SamplingParams


class Request(NamedTuple):
    """It holds nothing as large as the vocabulary while it waits."""

    prompt: list[int]
    params: SamplingParams
    seed: np.ndarray
    limit: int  # on prompt plus output
    end_token_ids: frozenset[int]
    vocab_size: int
    pictures: Sequence[Picture] = ()

    @property
    def settings(self) -> Settings:
        params = self.params
        return Settings.of_row(
            self.vocab_size,
            seed=self.seed,
            limit=self.limit,
            prompt=self.prompt,
            min_tokens=params.min_tokens,
            stop_token_ids=params.stop_token_ids or (),
            end_token_ids=self.end_token_ids,
            ignore_eos=params.ignore_eos,
            logit_bias=params.logit_bias,
            repetition_penalty=params.repetition_penalty,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            temperature=params.temperature,
            top_k=params.top_k,
            top_p=params.top_p,
            min_p=params.min_p,
            logprobs=params.logprobs is not None,
            processed_logprobs=params.logprobs_mode == "processed",
            prompt_logprobs=params.prompt_logprobs is not None,
        )

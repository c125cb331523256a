"""From prompts and settings to requests, each of which is one completion to make."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jspec.api.forks import refuse_fork
from jspec.api.params import SamplingParams, traced_filters
from jspec.checkpoints.generation import SAMPLING
from jspec.checkpoints.hub import GENERATION_CONFIG
from jspec.decoding.keys import request_seed
from jspec.decoding.settings import Settings
from jspec.decoding.visual import Picture
from jspec.errors import JspecError, PromptTooLong, check_int, located
from jspec.families.checkpoint import Checkpoint
from jspec.text.answers import PLAIN_TEXT, AnswerForm
from jspec.text.conversations import EMPTY_PROMPT, is_message
from jspec.text.grammars import Grammars
from jspec.text.guide import Guide
from jspec.text.prompt_files import FilePrompt
from jspec.text.prompts import Encoded, PromptReader, check_room
from jspec.text.templates import ChatOptions

SAME_SETTINGS = (*SAMPLING, "min_tokens", "ignore_eos", "logit_bias")

Params = SamplingParams | Sequence[SamplingParams] | None


class Request(NamedTuple):
    """It holds nothing as large as the vocabulary while it waits."""

    prompt: list[int]
    params: SamplingParams
    seed: np.ndarray
    limit: int  # on prompt plus output
    end_token_ids: frozenset[int]
    vocab_size: int
    pictures: Sequence[Picture] = ()
    form: AnswerForm = PLAIN_TEXT
    guides: Callable[[], Guide] | None = None  # if a grammar constrains the output
    prediction: Sequence[int] = ()

    @property
    def sampling(self) -> dict[str, Any]:
        """The keywords of `Settings.of_row`."""
        params = self.params
        return {name: getattr(params, name) for name in SAME_SETTINGS} | {
            "seed": self.seed,
            "limit": self.limit,
            "prompt": self.prompt,
            "stop_token_ids": params.stop_token_ids or (),
            "end_token_ids": self.end_token_ids,
            "logprobs": params.logprobs is not None,
            "processed_logprobs": params.logprobs_mode == "processed",
            "prompt_logprobs": params.prompt_logprobs is not None,
        }

    @property
    def settings(self) -> Settings:
        return Settings.of_row(self.vocab_size, **self.sampling)


class RequestBuilder:
    """Checks prompts and settings against a model. Any thread may use it."""

    def __init__(
        self,
        reader: PromptReader,
        vocab_size: int,
        max_model_len: int,
        defaults: SamplingParams,
        drafts: bool = True,
    ):
        """`drafts` says whether any round can verify drafts."""
        self._drafts = drafts
        self.defaults = defaults  # for a request that has no settings of its own
        self._reader = reader
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len
        self._grammars = Grammars(reader.tokenizer, vocab_size, reader.end_token_ids)

    def prepare_grammars(self) -> bool:
        """Return whether this model can take a grammar. The first then has nothing to wait for."""
        return self._grammars.prepare()

    def build_all(
        self, prompts: Sequence[Any], encode: Callable[[Any], list[int] | Encoded], params: Params
    ) -> list[Request]:
        """Check every prompt before any runs."""
        params = self.defaults if params is None else params
        each: list[Any] = (
            list(params) if isinstance(params, list | tuple) else [params] * len(prompts)
        )
        if len(each) != len(prompts) or not all(isinstance(p, SamplingParams) for p in each):
            raise JspecError(
                f"params must be one SamplingParams, or one for each of {len(prompts)} prompt(s)."
            )
        requests = []
        for index, (prompt, settings) in enumerate(zip(prompts, each, strict=True)):
            with located(f"prompts[{index}]") if len(prompts) > 1 else nullcontext():
                first = self.build(encode(prompt), settings)
            seeds = (request_seed(first.params.seed, choice) for choice in range(1, first.params.n))
            requests += [first, *(first._replace(seed=seed) for seed in seeds)]
        return requests

    def encode(self, prompt: object) -> list[int] | Encoded:
        if isinstance(prompt, Encoded):
            return prompt
        prompt = as_list(prompt)
        if isinstance(prompt, str):
            return self._reader.text(prompt).ids
        if not isinstance(prompt, list) or is_conversation(prompt):
            raise JspecError("A prompt must be a string or token ids; chat() takes conversations.")
        return prompt

    def from_file(
        self, prompt: FilePrompt, params: SamplingParams, options: ChatOptions, raw: bool = False
    ) -> Request:
        encoded = self._reader.from_file(prompt, options, raw)
        with located(prompt.where):
            return self.build(encoded, replace(params, **prompt.settings))

    def build(self, given: list[int] | Encoded, params: SamplingParams) -> Request:
        refuse_fork()
        encoded = given if isinstance(given, Encoded) else Encoded(given)
        prompt = encoded.ids
        pictures = encoded.pictures
        vocab = self._vocab_size
        if traced := traced_filters(params):
            raise JspecError(f"{min(traced)} is traced; inside jit, use jspec.functional.")
        if not prompt:
            raise JspecError(EMPTY_PROMPT)
        of_images = sum(picture.rows * picture.columns for picture in pictures)
        check_room(len(prompt), self._max_model_len, of_images, params.max_tokens != 0)
        guides = self.guides(params, encoded.form)
        named = map(self._reader.tokenizer.id_of, encoded.form.ends)
        ends = {token for token in named if token is not None and token < vocab}
        room = self._max_model_len - len(prompt)
        return Request(
            prompt=[check_int("Each token id", token, 0, vocab - 1) for token in prompt],
            params=params,
            seed=request_seed(params.seed),
            limit=len(prompt)
            + (room if params.max_tokens is None else min(params.max_tokens, room)),
            end_token_ids=self._reader.end_token_ids | ends,
            vocab_size=vocab,
            pictures=pictures,
            form=encoded.form,
            guides=guides,
            prediction=self._prediction(params.prediction) if params.prediction else (),
        )

    def _prediction(self, text: str) -> list[int]:
        if not self._drafts:
            raise JspecError(
                'With no drafts, prediction needs verification="coupled"; leave that argument out.'
            )
        limit = self._max_model_len
        try:
            ids = self._reader.tokenizer.encode(text, limit, special_tokens=False)
        except JspecError as error:
            long = f"it is far longer than the context of {limit} tokens"
            cause = long if isinstance(error, PromptTooLong) else "it is not valid Unicode"
            raise JspecError(f"The prediction cannot be used: {cause}.") from None
        return [token for token in ids if token < self._vocab_size]

    def guides(self, params: SamplingParams, form: AnswerForm) -> Callable[[], Guide] | None:
        """Check the settings against the model, and return what makes their grammar's guides."""
        last = self._vocab_size - 1
        check_int("Each of stop_token_ids", max(params.stop_token_ids or [0]), 0, last)
        check_int("Each key of logit_bias", max(params.logit_bias or [0]), 0, last)
        guides = self._grammars.guides(params.structured_outputs, form, params.cache_salt)
        if guides and (params.min_tokens or params.ignore_eos):
            name = "min_tokens" if params.min_tokens else "ignore_eos"
            raise JspecError(f"{name} cannot be set, since a grammar decides where this text ends.")
        return guides


def default_params(checkpoint: Checkpoint) -> SamplingParams:
    """Return the sampling that the checkpoint's makers advise."""
    settings = checkpoint.sampling
    with located(str(checkpoint.file(GENERATION_CONFIG))):
        return SamplingParams(**settings)


def as_list(value: Any) -> Any:
    if isinstance(value, np.ndarray | jax.Array):
        return value.tolist()
    return list(value) if isinstance(value, tuple | range) else value


def is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and is_message(value[0])

"""The object that users generate with."""

import copy
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm.auto import tqdm

from jspec.checkpoints.quantization.choice import check_quantization
from jspec.checkpoints.verifier import Checkpoint
from jspec.decoding.batch import MIN_CAPACITY, bucket
from jspec.decoding.keys import request_seed
from jspec.decoding.state import Models, Plan
from jspec.drafters.tree import Shape
from jspec.engine import choices
from jspec.engine.collapse import CollapseWatch
from jspec.engine.compilation import announce, use_persistent_cache
from jspec.engine.costs import Costs
from jspec.engine.drafter_choice import Chosen, DrafterChoice, no_drafter, with_revision
from jspec.engine.job import Job, completion
from jspec.engine.keywords import explaining_keywords
from jspec.engine.outputs import Chunk, Completion
from jspec.engine.pacer import Pacer
from jspec.engine.params import SETTINGS, SamplingParams
from jspec.engine.request import Request
from jspec.engine.scheduler import Scheduler
from jspec.engine.suggestions import faster_drafter
from jspec.engine.warmup import warm_up
from jspec.errors import JspecError, PromptTooLong, check_int, located
from jspec.meshes import choose_mesh, under
from jspec.models.decoder import Decoder
from jspec.text.conversations import EMPTY_PROMPT, Conversation, is_message
from jspec.text.prompt_files import FilePrompt
from jspec.text.prompts import Encoded, PromptReader
from jspec.text.templates import NO_OPTIONS, ChatOptions, Tools

CAPACITY_STEP = 4  # between the cache lengths that are compiled

Prompt = str | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A language model with a drafter. Its output is the model's own, whatever the drafter.

    Args:
        model: A hub id or a folder, holding a model of a supported family.
        drafter: The hub id or folder of an EAGLE head or of a smaller model, "bundled", "ngram",
            or `None` for plain decoding. "auto" is "ngram", except on the bundled head's own
            model, where it copies from the context if the text repeats, and asks the head if not.
        num_draft_tokens: The length of a chain that is proposed in each round. "auto" chooses among
            a few trees, and no draft at all, from acceptance and the cost of a round.
        dtype: "bfloat16", "float32", or "auto" to follow the checkpoint's width.
        max_model_len: The limit on prompt plus output; by default, the longest that the model
            allows and memory holds.
        max_num_seqs: How many prompts run together. The others wait for a slot.
        verification: The acceptance rule. "block" keeps the most of a chain, and "token" tests each
            draft alone. With "coupled", which trees need, a seed fixes the text for every drafter
            and for none. "auto" is "block" for a fixed `num_draft_tokens`, else "coupled".
        kernels: "xla", "gpu", "tpu", or "auto" to choose by device. Pallas kernels are compared
            with XLA on their first use on a kind of device.
        quantization: "int8" quantizes the model as it loads. A checkpoint that is already
            quantized is read as its own config says.
        drafter_quantization: The same for the drafter.
        drafter_overrides: Corrections to a head's config, such as `jspec doctor` suggests.
        mesh: Devices to shard over. Its axis "model" splits the weights and the cache, and its
            axis "data", if it has one, the batch.
        tensor_parallel_size: Short for a mesh of this many devices along "model".
        revision: The branch, tag or commit of a model on the hub.
        drafter_revision: The same for the drafter.
    """

    _shared: Scheduler | None  # after `warmup`

    @explaining_keywords("LLM", SETTINGS)
    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        drafter: str | os.PathLike[str] | None = "auto",
        num_draft_tokens: int | str = "auto",
        dtype: str = "auto",
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        verification: str = "auto",
        kernels: str = "auto",
        quantization: str | None = None,
        drafter_quantization: str | None = None,
        drafter_overrides: Mapping[str, Any] | None = None,
        mesh: Mesh | None = None,
        tensor_parallel_size: int | None = None,
        revision: str | None = None,
        drafter_revision: str | None = None,
    ):
        mesh = choose_mesh(mesh, tensor_parallel_size)
        slots = choices.DEFAULT_SLOTS if max_num_seqs is None else max_num_seqs
        self._slots = check_int("max_num_seqs", slots, 1, choices.MAX_SLOTS)
        count = choices.check_drafting(num_draft_tokens, verification, drafter is not None)
        choice = DrafterChoice(drafter, drafter_quantization, drafter_overrides, drafter_revision)
        quantization = check_quantization("quantization", quantization)
        checkpoint = Checkpoint.open(model, dtype, quantization, revision)
        use_persistent_cache()
        kernels = choices.choose_kernels(kernels, mesh)
        self._reader = PromptReader(checkpoint)
        self._tokenizer = self._reader.tokenizer
        self._end_token_ids = self._reader.end_token_ids
        choice.check(checkpoint.config, self._tokenizer)
        with under(mesh):
            self._checkpoint, verifier = checkpoint, checkpoint.load(mesh)
            chosen = choice.load(verifier)
        chosen = no_drafter(checkpoint.config.vocab_size) if count == 0 else chosen
        plans = choices.choose_plans(count, verification, kernels)
        self._use(verifier, chosen, plans)
        self._max_model_len = choices.choose_max_model_len(max_model_len, self._models, self._slots)
        self._reader.limit = self._max_model_len
        device = jax.devices()[0].device_kind
        if mesh is not None:
            axes = " by ".join(f"{size} {axis}" for axis, size in mesh.shape.items())
            device = f"{mesh.size} x {mesh.devices.flat[0].device_kind} ({axes})"
        device += ", cuDNN attention" * bool(verifier.fused)
        weights = f" with {checkpoint.scheme.label} weights" if checkpoint.scheme.label else ""
        self._description = (
            f"{with_revision(model, revision)}{weights} in {checkpoint.dtype} on {device}, "
            f"{kernels} kernels, {chosen.description}, {choices.describe_plans(plans)}, "
            f"context of {self._max_model_len} tokens"
        )
        self._suggestion: str | None = None
        if drafter == "auto" and chosen.checkpoint is None and count != 0:
            self._suggestion = faster_drafter(str(model), checkpoint.config)
        self._report(announce)

    def _report(self, say: Callable[[str], None]) -> None:
        say(f"Loaded {self._description}.")
        if self._suggestion:
            say(self._suggestion)

    def __repr__(self) -> str:
        return f"<jspec.LLM: {self._description}>"

    @property
    def tokenizer(self) -> Any:
        """The model's transformers tokenizer, of the class that `AutoTokenizer` chooses."""
        return self._tokenizer.inner

    @explaining_keywords("generate", SETTINGS)
    def generate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None
    ) -> list[Completion]:
        """Continue a string, a list of token ids, or each of a list of either."""
        prompts = _as_list(prompts)
        one = not isinstance(prompts, list) or bool(prompts and isinstance(prompts[0], Integral))
        return self._complete(self._requests([prompts] if one else prompts, self._encode, params))

    @explaining_keywords("chat", SETTINGS)
    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools | None = None,
        continue_final_message: bool = False,
    ) -> list[Completion]:
        """Answer one OpenAI-style conversation, or each of a list of them.

        Args:
            chat_template: Jinja text to use in the place of the model's template.
            chat_template_kwargs: Variables for the template, such as Qwen3's `enable_thinking`.
            tools: JSON schemas or Python functions, for the template to describe to the model.
            continue_final_message: Go on with the last message instead of starting an answer.
        """
        options = ChatOptions(chat_template, chat_template_kwargs, tools, continue_final_message)
        many = isinstance(messages, list | tuple) and not _is_conversation(messages)
        encode = partial(self._reader.chat, options=options)
        return self._complete(self._requests(messages if many else [messages], encode, params))

    @explaining_keywords("stream", SETTINGS)
    def stream(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None = None,
        *,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools | None = None,
        continue_final_message: bool = False,
    ) -> Iterator[Chunk]:
        """Continue a string or token ids, or answer a conversation, with a chunk for each round.

        The keyword arguments are those of `chat`, and need a conversation.
        """
        options = ChatOptions(chat_template, chat_template_kwargs, tools, continue_final_message)
        if _is_conversation(prompt):
            requests = self._requests([prompt], partial(self._reader.chat, options=options), params)
        elif options != NO_OPTIONS:
            raise JspecError("tools and the chat template's options need a conversation, not text.")
        else:
            requests = self._requests([prompt], self._encode, params)
        if len(requests) > 1:
            raise JspecError("A stream holds one completion; for n above 1, use generate or chat.")
        return (chunk for _, chunk in self._run(requests, streaming=True))

    def warmup(self) -> None:
        """Compile every shape now, and keep one cache of `max_num_seqs` by `max_model_len`.

        After this nothing compiles, all calls and threads share the slots, and a round runs only
        the slots in use.
        """
        if self._shared is None:
            scheduler = self._scheduler(self._slots, self._max_model_len, shrinks=True)
            warm_up(scheduler, self._models.verifier)
            self._shared = scheduler

    def _use(self, verifier: Decoder, chosen: Chosen, plans: Sequence[Plan]) -> None:
        self._chosen, self._models = chosen, Models(verifier, chosen.drafter)
        self._pacer = Pacer(plans, Costs.of(self._models) if len(plans) > 1 else None)
        self._shared = None
        # The n-gram drafter has no wiring to get wrong.
        self._watch = CollapseWatch(watching=chosen.checkpoint is not None)

    @property
    def _plan(self) -> Plan:
        """The one with the largest draft."""
        return self._pacer.plans[-1]

    def _with(self, chosen: Chosen | None = None, plans: Sequence[Plan] = ()) -> "LLM":
        """Return another drafter, or other rounds, on the same weights."""
        other = copy.copy(self)
        other._use(self._models.verifier, chosen or self._chosen, plans or self._pacer.plans)
        return other

    def _without_drafter(self) -> "LLM":
        plain = replace(self._plan, shape=Shape.chain(0))
        return self._with(no_drafter(self._checkpoint.config.vocab_size), [plain])

    def _scheduler(self, slots: int, length: int, shrinks: bool) -> Scheduler:
        longest = self._max_model_len + -self._max_model_len % MIN_CAPACITY
        capacity = min(bucket(length, MIN_CAPACITY, CAPACITY_STEP), longest)
        return Scheduler(
            self._models, self._pacer, min(bucket(slots), self._slots), capacity, shrinks
        )

    def _job(self, request: Request, streaming: bool) -> Job:
        return Job(request, self._tokenizer, self._plan.shape.depth, streaming)

    def _run(
        self, requests: Sequence[Request], streaming: bool
    ) -> Generator[tuple[int, Chunk], None, None]:
        """Before `warmup`, a call gets a cache of its own size, which lives as long as it does."""
        longest = max((request.limit for request in requests), default=1)
        scheduler = self._shared or self._scheduler(len(requests), longest, shrinks=False)
        jobs = [self._job(request, streaming) for request in requests]
        with closing(scheduler.run(jobs)) as chunks:
            for index, chunk in chunks:
                self._watch.note(jobs[index], chunk)
                yield index, chunk

    def _as_they_end(
        self, requests: Sequence[Request]
    ) -> Generator[tuple[int, Completion], None, None]:
        unfinished: dict[int, list[Chunk]] = {}
        with closing(self._run(requests, streaming=False)) as chunks:
            for index, chunk in chunks:
                unfinished.setdefault(index, []).append(chunk)
                if chunk.finish_reason:
                    yield index, completion(requests[index], unfinished.pop(index))

    def _complete(self, requests: Sequence[Request]) -> list[Completion]:
        lone: Any = {"disable": True} if len(requests) == 1 else {}  # else as TQDM_DISABLE says
        with closing(self._as_they_end(requests)) as ended:
            results = dict(
                iter(tqdm(ended, "Generating", len(requests), unit="prompt", delay=1, **lone))
            )
        return [results[index] for index in range(len(requests))]

    def _requests(
        self, prompts: Sequence[Any], encode: Callable[[Any], list[int] | Encoded], params: Params
    ) -> list[Request]:
        """Check every prompt before any runs."""
        params = SamplingParams() if params is None else params
        each = list(params) if isinstance(params, list | tuple) else [params] * len(prompts)
        if len(each) != len(prompts) or not all(isinstance(p, SamplingParams) for p in each):
            raise JspecError(
                f"params must be one SamplingParams, or one for each of {len(prompts)} prompt(s)."
            )
        requests = []
        for index, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
            with located(f"prompts[{index}]") if len(prompts) > 1 else nullcontext():
                first = self._request(encode(prompt), own)
            seeds = (request_seed(first.params.seed, choice) for choice in range(1, first.params.n))
            requests += [first, *(first._replace(seed=seed) for seed in seeds)]
        return requests

    def _encode(self, prompt: object) -> list[int] | Encoded:
        if isinstance(prompt, Encoded):
            return prompt
        prompt = _as_list(prompt)
        if isinstance(prompt, str):
            return self._reader.text(prompt).ids
        if not isinstance(prompt, list) or _is_conversation(prompt):
            raise JspecError("A prompt must be a string or token ids; chat() takes conversations.")
        return prompt

    def _file_request(
        self, prompt: FilePrompt, params: SamplingParams, options: ChatOptions, raw: bool = False
    ) -> Request:
        encoded = self._reader.from_file(prompt, options, raw)
        with located(prompt.where):
            return self._request(encoded, params)

    def _request(self, given: list[int] | Encoded, params: Any) -> Request:
        encoded = given if isinstance(given, Encoded) else Encoded(given)
        prompt, pictures = encoded.ids, encoded.pictures
        vocab = self._models.verifier.config.vocab_size
        if not prompt:
            raise JspecError(EMPTY_PROMPT)
        if len(prompt) + (params.max_tokens != 0) > self._max_model_len:
            of_images = sum(picture.rows * picture.columns for picture in pictures)
            advice = f"scale down its images, which take {of_images}" if pictures else "shorten it"
            raise PromptTooLong(
                f"The prompt has {len(prompt)} tokens, which leaves no room in a context of "
                f"{self._max_model_len}; {advice}."
            )
        for token in params.stop_token_ids:
            check_int("Each of stop_token_ids", token, 0, vocab - 1)
        for token in params.logit_bias or ():
            check_int("Each key of logit_bias", token, 0, vocab - 1)
        room = self._max_model_len - len(prompt)
        return Request(
            prompt=[check_int("Each token id", token, 0, vocab - 1) for token in prompt],
            params=params,
            seed=request_seed(params.seed),
            limit=len(prompt)
            + (room if params.max_tokens is None else min(params.max_tokens, room)),
            end_token_ids=self._end_token_ids,
            vocab_size=vocab,
            pictures=pictures,
        )


def _as_list(value: Any) -> Any:
    if isinstance(value, np.ndarray | jax.Array):
        return value.tolist()
    return list(value) if isinstance(value, tuple | range) else value


def _is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and is_message(value[0])

"""The object that users generate with."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

from jax.sharding import Mesh
from tqdm.auto import tqdm

from jspec.api.forks import refuse_fork
from jspec.api.keywords import explaining_keywords
from jspec.api.llm_engine import LLMEngine
from jspec.api.outputs import Chunk, Completion
from jspec.api.params import SETTINGS, SamplingParams
from jspec.api.race import race
from jspec.api.requests import Params, Request, as_list, default_params, is_conversation
from jspec.errors import JspecError, check_int
from jspec.loading.compilation import announce
from jspec.loading.drafter_choice import DrafterChoice
from jspec.loading.setup import Loader
from jspec.loading.updates import Arrays
from jspec.ops.meshes import choose_mesh
from jspec.text.conversations import Conversation
from jspec.text.templates import NO_OPTIONS, ChatOptions
from jspec.text.tool_calls import ToolChoice, Tools

if TYPE_CHECKING:
    from jspec.distillation.following import DrafterTraining

Prompt = str | Sequence[int]


class LLM:
    """A language model with a drafter. Its output is the model's own, whatever the drafter.

    Args:
        model: A hub id or a folder, with a model of a supported family or a LoRA adapter for one.
        drafter: The hub id or folder of a head, a Gemma 4 assistant or a smaller model,
            "bundled", "mtp", "ngram", "self" for a 4-bit copy of the model, or `None` for plain
            decoding. "auto" drafts with n-grams, together with whichever head, small relative or
            copy of the model measures fastest.
        num_draft_tokens: The length of a chain that is proposed in each round. "auto" chooses among
            sizes of tree, and no draft at all, from the acceptance and the times of real rounds.
        dtype: "bfloat16", "float16", "float32", or "auto" to follow the checkpoint's width. For 16
            bits that means bfloat16, and float16 on GPUs before Ampere.
        max_model_len: The limit on prompt plus output; by default, the longest that the model
            allows and the cache holds.
        max_num_seqs: How many prompts run together. The others wait for a slot.
        verification: The acceptance rule. "block" keeps the most of a chain, and "token" tests each
            draft alone. With "coupled", which trees need, a seed fixes the text for every drafter
            and for none. "auto" is "block" for a fixed `num_draft_tokens`, else "coupled".
        kernels: "xla", "cpu", "gpu", "tpu", or "auto" to choose by device. Kernels are compared
            with XLA on their first use on a kind of device. "cpu" needs a C++ compiler.
        quantization: "int8" or "int4" quantizes the model as it loads. A checkpoint that is already
            quantized is read as its own config says.
        drafter_quantization: The same for the drafter.
        drafter_overrides: Corrections to a head's config, such as `jspec doctor` suggests.
        mesh: Devices to shard over. Its axis "model" splits the weights and the cache, and its
            axis "data", if it has one, the batch.
        tensor_parallel_size: Short for a mesh of this many devices along "model".
        revision: The branch, tag or commit of a model on the hub.
        drafter_revision: The same for the drafter.
        enable_prefix_caching: Reuse the cache of a prefix that an earlier request has read.
        kv_cache_memory_bytes: The size of the cache on each device. By default it holds
            `max_num_seqs` whole contexts, or as much as memory allows.
        mm_processor_kwargs: Settings of the image processor, under transformers' names.
    """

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
        enable_prefix_caching: bool = True,
        kv_cache_memory_bytes: int | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ):
        refuse_fork()
        loader = Loader(
            model,
            DrafterChoice(drafter, drafter_quantization, drafter_overrides, drafter_revision),
            num_draft_tokens=num_draft_tokens,
            dtype=dtype,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            kv_cache_memory_bytes=kv_cache_memory_bytes,
            enable_prefix_caching=enable_prefix_caching,
            verification=verification,
            kernels=kernels,
            quantization=quantization,
            mesh=choose_mesh(mesh, tensor_parallel_size),
            revision=revision,
            mm_processor_kwargs=mm_processor_kwargs,
        )
        checkpoint = loader.open()
        default_params(checkpoint)  # A bad generation_config.json is refused before the long wait.
        self._engine = LLMEngine(loader.load(checkpoint, race))
        self._engine.report(announce)

    def __repr__(self) -> str:
        return f"<jspec.LLM: {self._engine.setup.description}>"

    @property
    def tokenizer(self) -> Any:
        """The model's transformers tokenizer, of the class that `AutoTokenizer` chooses."""
        return self._engine.setup.reader.tokenizer.inner

    @explaining_keywords("generate", SETTINGS)
    def generate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None
    ) -> list[Completion]:
        """Continue a string, a list of token ids, or each of a list of either."""
        prompts = as_list(prompts)
        one = not isinstance(prompts, list) or bool(prompts and isinstance(prompts[0], Integral))
        builder = self._engine.requests
        return self._complete(
            builder.build_all([prompts] if one else prompts, builder.encode, params)
        )

    @explaining_keywords("chat", SETTINGS)
    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools | None = None,
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
        continue_final_message: bool = False,
    ) -> list[Completion]:
        """Answer one OpenAI-style conversation, or each of a list of them.

        Args:
            chat_template: Jinja text to use in the place of the model's template.
            chat_template_kwargs: Variables for the template, such as Qwen3's `enable_thinking`.
            tools: JSON schemas or Python functions, for the template to describe to the model.
            tool_choice: "auto" lets the model decide, and "none" leaves the tools out. With
                "required", or the name of a tool, the answer is a call that fits its schema.
                OpenAI's `allowed_tools` object limits which may be called.
            parallel_tool_calls: Whether an answer may hold more than one call.
            continue_final_message: Go on with the last message instead of starting an answer.
        """
        options = ChatOptions(
            chat_template,
            chat_template_kwargs,
            tools,
            continue_final_message,
            tool_choice,
            parallel_tool_calls,
        )
        many = isinstance(messages, list | tuple) and not is_conversation(messages)
        encode = partial(self._engine.setup.reader.chat, options=options)
        conversations = messages if many else [messages]
        return self._complete(self._engine.requests.build_all(conversations, encode, params))

    @explaining_keywords("stream", SETTINGS)
    def stream(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None = None,
        *,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools | None = None,
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
        continue_final_message: bool = False,
    ) -> Iterator[Chunk]:
        """Continue a string or token ids, or answer a conversation, with a chunk for each round.

        The keyword arguments are those of `chat`, and need a conversation.
        """
        options = ChatOptions(
            chat_template,
            chat_template_kwargs,
            tools,
            continue_final_message,
            tool_choice,
            parallel_tool_calls,
        )
        engine = self._engine
        encode: Any = engine.requests.encode
        if is_conversation(prompt):
            encode = partial(engine.setup.reader.chat, options=options)
        elif options != NO_OPTIONS:
            raise JspecError("tools and the chat template's options need a conversation, not text.")
        request, *others = engine.requests.build_all([prompt], encode, params)
        if others:
            raise JspecError("A stream holds one completion; for n above 1, use generate or chat.")
        return (chunk for _, chunk in engine.run([engine.job(request, streaming=True)]))

    def warmup(self) -> None:
        """Compile every program now, and take all the memory that the cache may use.

        After this nothing compiles, whatever the number, length and images of the prompts. Only
        the first requests with a grammar or a prediction compile programs of their own.
        """
        self._engine.warmup()

    def update_weights(self, arrays: Arrays) -> None:
        """Replace all or some of the model's weights. Generation does not compile again.

        `arrays` holds JAX, NumPy or torch arrays with the names and shapes that transformers saves.
        They are copied, cast, quantized and sharded on the device. What the drafter borrows follows
        them, and cached prefixes are dropped. Requests that have begun finish first, on the old
        weights. If a name or a shape is wrong, nothing changes.
        """
        self._engine.update_weights(arrays)

    def train_drafter(
        self, completions: Sequence[Completion], *, steps: int = 40
    ) -> "DrafterTraining":
        """Distil the head further on text that the model wrote. Generation does not compile again.

        The optimiser's state is kept from call to call. About one completion in eight is held out,
        and if acceptance on those falls, the old head stays. The result has that acceptance length
        `before` and `after`, and says whether the new head was `kept`.
        """
        steps = check_int("steps", steps, 1)
        if not isinstance(completions, list | tuple) or not all(
            isinstance(x, Completion) for x in completions
        ):
            raise JspecError("completions must be a list of what generate or chat returns.")
        texts = [(x.prompt_token_ids, x.token_ids) for x in completions if len(x.token_ids) > 1]
        if len(texts) < 2:
            raise JspecError("train_drafter needs at least two completions of two or more tokens.")
        checkpoint = self._engine.setup.checkpoint
        ids = [{*prompt, *answer} for prompt, answer in texts]
        check_int("Each token id", max(map(max, ids)), 0, checkpoint.config.vocab_size - 1)
        if checkpoint.vision and any(checkpoint.vision.image_token_id in x for x, _ in texts):
            raise JspecError("A completion does not keep its images; for those, use `jspec train`.")
        return self._engine.train_drafter(texts, steps)

    def save_pretrained(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write today's weights, the configs, the tokenizer and any head, as transformers does.

        Quantized weights are written dequantized. A model in the folder is replaced only with
        `overwrite`, and only once the new one is written whole.
        """
        self._engine.save(folder, overwrite)

    def _complete(self, requests: Sequence[Request]) -> list[Completion]:
        lone: Any = {"disable": True} if len(requests) == 1 else {}  # else as TQDM_DISABLE says
        with closing(self._engine.complete(requests)) as ended:
            results = dict(
                iter(tqdm(ended, "Generating", len(requests), unit="prompt", delay=1, **lone))
            )
        return [results[index] for index in range(len(requests))]


def engine_of(llm: LLM) -> LLMEngine:
    """Return the engine behind an `LLM`, for jspec's own front ends and tools."""
    refuse_fork()
    if not isinstance(llm, LLM):
        raise JspecError(f"This takes a jspec.LLM, not {type(llm).__name__}.")
    return llm._engine


def llm_over(engine: LLMEngine) -> LLM:
    """Return the Python front end of an engine."""
    llm = LLM.__new__(LLM)
    llm._engine = engine
    return llm

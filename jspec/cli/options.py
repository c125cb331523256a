"""Options that several commands share."""

import functools
import inspect
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from jspec import LLM, JspecError, SamplingParams
from jspec.api.llm import engine_of
from jspec.api.llm_engine import LLMEngine
from jspec.checkpoints.generation import SAMPLING as ADVISED
from jspec.errors import check_object
from jspec.families.known_models import SMOLLM2_135M
from jspec.loading.drafter_choice import KEYWORDS
from jspec.text.templates import ChatOptions

FILTERS = "Sampling; by default, as the model's generation_config.json says"
SAMPLING = "Length, stopping and bias"

Model = Annotated[str, Option(help="Hub id or folder of the model.")]
Dtype = Annotated[str, Option(help="auto, bfloat16, float16 or float32.")]
Drafter = Annotated[
    str, Option(help="auto, bundled, mtp, ngram, none, or a head's or a model's hub id or folder.")
]
NumDraftTokens = Annotated[str, Option(help="The length of a chain, or auto for adaptive trees.")]
MaxModelLen = Annotated[int | None, Option(help="Limit on prompt plus output tokens.")]
Verification = Annotated[str, Option(help="The acceptance rule: auto, block, token or coupled.")]
Kernels = Annotated[str, Option(help="auto, xla, cpu, gpu or tpu.")]
Quantization = Annotated[str | None, Option(help="int8 quantizes the model as it loads.")]
DrafterQuantization = Annotated[str | None, Option(help="The same for the drafter.")]
DrafterOverrides = Annotated[
    str | None, Option(metavar="JSON", help="Corrections to a head's config; see jspec doctor.")
]
TensorParallelSize = Annotated[int | None, Option(help="Shard the model over this many devices.")]
Revision = Annotated[str | None, Option(help="The model's branch, tag or commit on the hub.")]
DrafterRevision = Annotated[str | None, Option(help="The same for the drafter.")]
PrefixCaching = Annotated[bool, Option(help="Reuse the cache of a prefix that was read before.")]
CacheBytes = Annotated[int | None, Option(help="The size of the cache on each device.")]
ChatTemplate = Annotated[
    str | None, Option(metavar="FILE", help="A Jinja template to use for the model's, or its text.")
]
ChatTemplateKwargs = Annotated[
    str | None,
    Option(metavar="JSON", help="""The template's variables: '{"enable_thinking": false}'."""),
]

MmProcessorKwargs = Annotated[
    str | None,
    Option(metavar="JSON", help="""The image processor's settings: '{"max_pixels": 250000}'."""),
]
Temperature = Annotated[float | None, Option(help="0 is greedy.", rich_help_panel=FILTERS)]
TopK = Annotated[
    int | None, Option(help="Keep this many tokens; 0 keeps all.", rich_help_panel=FILTERS)
]
TopP = Annotated[float | None, Option(help="Keep this much probability.", rich_help_panel=FILTERS)]
MinP = Annotated[
    float | None,
    Option(help="Keep tokens this likely, relative to the best.", rich_help_panel=FILTERS),
]
RepetitionPenalty = Annotated[
    float | None, Option(help="Above 1, discourages tokens seen so far.", rich_help_panel=FILTERS)
]
PresencePenalty = Annotated[
    float | None, Option(help="Taken from logits of tokens in the output.", rich_help_panel=FILTERS)
]
FrequencyPenalty = Annotated[
    float | None, Option(help="The same, once for each occurrence.", rich_help_panel=FILTERS)
]
LogitBias = Annotated[
    list[str] | None,
    Option(metavar="ID=BIAS", help="Add to a logit; may be repeated.", rich_help_panel=SAMPLING),
]
MinTokens = Annotated[int, Option(help="The fewest tokens to generate.", rich_help_panel=SAMPLING)]
MaxTokens = Annotated[
    int | None, Option(help="The most tokens to generate.", rich_help_panel=SAMPLING)
]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.", rich_help_panel=FILTERS)]
Stop = Annotated[
    list[str] | None, Option(help="End at this string; may be repeated.", rich_help_panel=SAMPLING)
]
StopTokenIds = Annotated[
    list[int] | None,
    Option("--stop-token-id", help="End at this token; may be repeated.", rich_help_panel=SAMPLING),
]
IgnoreEos = Annotated[
    bool, Option("--ignore-eos", help="Go on past end tokens.", rich_help_panel=SAMPLING)
]
IncludeStop = Annotated[
    bool,
    Option(
        "--include-stop-str-in-output", help="Keep what ended the text.", rich_help_panel=SAMPLING
    ),
]
SkipSpecialTokens = Annotated[
    bool, Option(help="Leave special tokens out of the text.", rich_help_panel=SAMPLING)
]


SHARED: dict[str, tuple[Any, Any]] = {
    "model": (Model, SMOLLM2_135M.name),
    "drafter": (Drafter, "auto"),
    "num_draft_tokens": (NumDraftTokens, "auto"),
    "dtype": (Dtype, "auto"),
    "max_model_len": (MaxModelLen, None),
    "verification": (Verification, "auto"),
    "kernels": (Kernels, "auto"),
    "quantization": (Quantization, None),
    "drafter_quantization": (DrafterQuantization, None),
    "drafter_overrides": (DrafterOverrides, None),
    "tensor_parallel_size": (TensorParallelSize, None),
    "revision": (Revision, None),
    "drafter_revision": (DrafterRevision, None),
    "enable_prefix_caching": (PrefixCaching, True),
    "kv_cache_memory_bytes": (CacheBytes, None),
    "mm_processor_kwargs": (MmProcessorKwargs, None),
    "chat_template": (ChatTemplate, None),
    "chat_template_kwargs": (ChatTemplateKwargs, None),
    "temperature": (Temperature, None),
    "top_k": (TopK, None),
    "top_p": (TopP, None),
    "min_p": (MinP, None),
    "repetition_penalty": (RepetitionPenalty, None),
    "presence_penalty": (PresencePenalty, None),
    "frequency_penalty": (FrequencyPenalty, None),
    "logit_bias": (LogitBias, None),
    "min_tokens": (MinTokens, 0),
    "max_tokens": (MaxTokens, 256),
    "seed": (Seed, None),
    "stop": (Stop, None),
    "stop_token_ids": (StopTokenIds, None),
    "ignore_eos": (IgnoreEos, False),
    "include_stop_str_in_output": (IncludeStop, False),
    "skip_special_tokens": (SkipSpecialTokens, True),
}
CACHE = ("enable_prefix_caching", "kv_cache_memory_bytes")
Command = Callable[..., None]


def with_shared(
    without: Collection[str] = (), only: Collection[str] = SHARED, **defaults: Any
) -> Callable[[Command], Command]:
    """Add the loading and sampling options to a command, which reads them from its context."""

    def decorate(command: Command) -> Command:
        declared = inspect.signature(command).parameters
        added = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=defaults.get(name, usual),
                annotation=kind,
            )
            for name, (kind, usual) in SHARED.items()
            if name in only and name not in without
        ]

        @functools.wraps(command)
        def wrapper(**given: Any) -> None:
            command(**{name: given[name] for name in declared})

        parameters = [*declared.values(), *added]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {x.name: x.annotation for x in parameters}
        return wrapper

    return decorate


def sampling(context: Context) -> dict[str, Any]:
    """Return the checked fields of `SamplingParams` that a command's options set."""
    names = {field.name for field in fields(SamplingParams)}
    given = {name: value for name, value in context.params.items() if name in names}
    given = {name: x for name, x in given.items() if x is not None or name not in ADVISED}
    bias = dict(map(_parse_bias, given.pop("logit_bias", None) or ()))
    schema, regex, choices = map(context.params.get, ("json_schema", "regex", "choice"))
    schema = _json("--json-schema", _text_or_file("--json-schema", schema), '{"type": "object"}')
    kinds = {"json": schema, "regex": regex, "choice": choices or None}
    if len(structured := {kind: x for kind, x in kinds.items() if x is not None}) > 1:
        raise JspecError("Give only one of --json-schema, --regex and --choice.")
    given |= {"logit_bias": bias or None, "structured_outputs": structured or None}
    SamplingParams(**given)  # before the model loads
    return given


def _parse_bias(text: str) -> tuple[int, float]:
    token, _, amount = text.partition("=")
    try:
        return int(token), float(amount)
    except ValueError:
        raise JspecError(f"--logit-bias takes ID=BIAS, such as 42=-5, not {text!r}.") from None


def load(context: Context, slots: int = 1) -> LLMEngine:
    """Return the engine that a command's options describe."""
    given = {name: value for name, value in context.params.items() if value is not None}
    drafts = given.get("num_draft_tokens", "auto")
    words = ("dtype", "verification", "kernels", "quantization", "drafter_quantization")
    llm = LLM(
        given.get("model", SMOLLM2_135M.name),
        drafter=drafter_name(given.get("drafter", "auto")),
        num_draft_tokens=int(drafts) if drafts.removeprefix("-").isdecimal() else drafts.lower(),
        max_model_len=given.get("max_model_len"),
        max_num_seqs=slots,
        tensor_parallel_size=given.get("tensor_parallel_size"),
        drafter_overrides=overrides(given.get("drafter_overrides")),
        revision=given.get("revision"),
        mm_processor_kwargs=image_options(context),
        drafter_revision=given.get("drafter_revision"),
        **{name: given[name].lower() for name in words if name in given},
        **{name: given[name] for name in CACHE if name in given},
    )
    return engine_of(llm)


def overrides(text: str | None) -> Mapping[str, Any]:
    given = _json("--drafter-overrides", text, '{"rope_theta": 500000}')
    return check_object("--drafter-overrides", given)


def image_options(context: Context) -> Any:
    given = context.params.get("mm_processor_kwargs")
    return _json("--mm-processor-kwargs", given, '{"do_image_splitting": false}')


def drafter_name(text: str) -> str | None:
    return None if text.lower() == "none" else text.lower() if text.lower() in KEYWORDS else text


def chat_options(context: Context) -> ChatOptions:
    template, variables, tools = map(
        context.params.get, ("chat_template", "chat_template_kwargs", "tools")
    )
    return ChatOptions(
        _text_or_file("--chat-template", template),
        _json("--chat-template-kwargs", variables, '{"enable_thinking": false}'),
        _json("--tools", _text_or_file("--tools", tools), '[{"type": "function", ...}]'),
        context.params.get("continue_final_message", False),
        context.params.get("tool_choice", "auto"),
    )


def _text_or_file(flag: str, given: str | None) -> str | None:
    """Jinja and JSON both hold brackets, which a file's name is unlikely to."""
    if given is None or "{" in given or given.startswith("["):
        return given
    try:
        return Path(given).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8 text")
        raise JspecError(f"Could not read {given} for {flag}: {cause}.") from None


def _json(flag: str, text: str | None, example: str) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise JspecError(
            f"{flag} takes JSON, such as '{example}', not {text!r:.80} ({error})."
        ) from None
